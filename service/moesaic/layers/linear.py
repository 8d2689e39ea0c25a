"""A linear layer, and parameters that are allocated but left for the loader to fill."""

import torch
from torch import Tensor, nn

from moesaic.kernels import ops


def parameter(*shape: int) -> nn.Parameter:
    """Declare a parameter. It has no memory until the model is moved to a device."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        out = x.new_empty((x.shape[0], self.weight.shape[0]))
        ops.linear(out, x, self.weight, self.bias)
        return out
