"""A linear layer, and parameters that are allocated but left for the loader to fill."""

import torch
from torch import Tensor, nn

from moesaic.core.model_config import ModelConfig
from moesaic.kernels import ops


def parameter(*shape: int, float32: bool = False) -> nn.Parameter:
    """Declare a parameter. It has no memory until the model is allocated, and then its type."""
    dtype = torch.float32 if float32 else torch.bfloat16
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def gains(config: ModelConfig, *shape: int) -> nn.Parameter:
    """Declare a norm's gains. In 16 bits, adding an offset would round the stored digits away."""
    return parameter(*shape, float32=bool(config.norm_offset))


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        out = x.new_empty((x.shape[0], self.weight.shape[0]))
        ops.linear(out, x, self.weight, self.bias)
        return out
