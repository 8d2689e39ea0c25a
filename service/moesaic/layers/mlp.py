"""A dense MLP."""

from torch import Tensor, nn

from moesaic.layers.context import StepContext
from moesaic.layers.linear import Linear
from moesaic.models.spec import MlpSpec
from moesaic.parallel.collectives import Unsummed


class Mlp(nn.Module):
    def __init__(self, spec: MlpSpec, hidden: int) -> None:
        """`spec` has this rank's sizes."""
        super().__init__()
        self.activation = spec.activation
        self.gate_up = Linear(
            hidden, spec.activation.projections * spec.width, bias=spec.gate_up_bias
        )
        self.down = Linear(spec.width, hidden, bias=spec.down_bias)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor | Unsummed:
        return ctx.shard.to_sum(self.addend(x))

    def addend(self, x: Tensor) -> Tensor:
        """Return what this rank's columns add to the result."""
        out: Tensor = self.down(self.gate_up.activated(x, self.activation))
        return out
