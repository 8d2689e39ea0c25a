"""An `Activation`, for the kernels that apply one."""

import math

import triton
import triton.language as tl

_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def activated(first, up, ACTIVATION: tl.constexpr):
    """Apply it in float32. `first` is the gate, or if ungated, all that it reads."""
    if ACTIVATION.limit is not None:
        first = tl.minimum(first, ACTIVATION.limit)
        up = tl.minimum(tl.maximum(up, -ACTIVATION.limit), ACTIVATION.limit)
    if ACTIVATION.function == "relu2":
        first = tl.maximum(first, 0.0)
        first *= first
    elif ACTIVATION.function == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2 * x)
        first *= tl.sigmoid(_GELU_SLOPE * first * (1 + 0.044715 * first * first))
    elif ACTIVATION.slope == 1:
        first *= tl.sigmoid(first)
    else:
        first *= tl.sigmoid(ACTIVATION.slope * first)
    if ACTIVATION.up_shift != 0:
        up += ACTIVATION.up_shift
    if ACTIVATION.gated:
        first *= up
    return first
