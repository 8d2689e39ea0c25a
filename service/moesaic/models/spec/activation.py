"""What stands between the two products of an MLP or an expert."""

from typing import Literal, NamedTuple


class Activation(NamedTuple):
    """`function(gate) * (up + up_shift)`, or without a gate, `function(up)`.

    Kernels take it as a constant. It is a tuple, since each launch hashes it.
    """

    function: Literal["silu", "gelu_tanh", "relu2"]
    gated: bool = True
    slope: float = 1.0  # SiLU is x * sigmoid(slope * x)
    limit: float | None = None  # the most that gate may be, and up on either side of zero
    up_shift: float = 0.0

    @property
    def projections(self) -> int:
        """How many the first matrix holds: gate and then up, or up alone."""
        return 2 if self.gated else 1


SWIGLU = Activation("silu")
GEGLU = Activation("gelu_tanh")
RELU2 = Activation("relu2", gated=False)
