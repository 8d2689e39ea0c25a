"""A linear layer, and parameters that are allocated but left for the loader to fill."""

import torch
from torch import Tensor, nn

from moesaic.core.model_config import FP8_BLOCK, ModelConfig
from moesaic.kernels import ops
from moesaic.kernels.inputs import FP8, Fp8Matrix


def parameter(*shape: int, float32: bool = False) -> nn.Parameter:
    """Declare a parameter. It has no memory until the model is allocated, and then its type."""
    dtype = torch.float32 if float32 else torch.bfloat16
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def gains(config: ModelConfig, *shape: int) -> nn.Parameter:
    """Declare a norm's gains. In 16 bits, adding an offset would round the stored digits away."""
    return parameter(*shape, float32=bool(config.norm_offset))


class Matrix(nn.Module):
    """A weight, or a stack of them. It has the model's type unless it is declared as FP8."""

    scales: Tensor | None

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = parameter(*shape)
        self.register_parameter("scales", None)
        self._group = FP8_BLOCK

    def declare_fp8(self, group: int) -> None:
        """`group` rows share their scales."""
        *stack, rows, columns = self.weight.shape
        self.weight = nn.Parameter(self.weight.to(FP8), requires_grad=False)
        self.scales = parameter(*stack, -(-rows // group), -(-columns // FP8_BLOCK), float32=True)
        self._group = group

    @property
    def fp8(self) -> Fp8Matrix | None:
        return None if self.scales is None else Fp8Matrix(self.weight, self.scales, self._group)


class Linear(Matrix):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(outputs, inputs)
        self.bias = parameter(outputs) if bias else None

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        out = x.new_empty((x.shape[0], self.weight.shape[0])) if out is None else out
        if (fp8 := self.fp8) is None:
            ops.linear(out, x, self.weight, self.bias)
        else:
            ops.fp8_linear(out, x, fp8, self.bias)
        return out


class ExactLinear(Linear):
    """Small, and sensitive to rounding, so it is never quantised."""
