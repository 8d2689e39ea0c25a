"""What the experts' kernels take besides their tokens and matrices."""

from typing import NamedTuple

from torch import Tensor

from moesaic.models.spec import SWIGLU, Activation


class ExpertExtras(NamedTuple):
    """A layer's activation, and its biases, which are in the model's type."""

    activation: Activation
    gate_up_bias: Tensor | None = None  # [experts, projections * inner]
    down_bias: Tensor | None = None  # [experts, hidden], added before the routing weight applies


SWIGLU_ONLY = ExpertExtras(SWIGLU)
