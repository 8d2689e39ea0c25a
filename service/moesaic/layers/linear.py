"""A linear layer, and parameters that are allocated but left for the loader to fill."""

from typing import cast

import torch
from torch import Tensor, nn

from moesaic.layers.updates import LinearUpdates
from moesaic.models.spec import Activation, NormSpec
from moesaic.quant.interface import Params, WeightFormat
from moesaic.quant.plain import Plain


def parameter(*shape: int, float32: bool = False) -> nn.Parameter:
    """Declare a parameter. It has no memory until the model is allocated, and then its type."""
    dtype = torch.float32 if float32 else torch.bfloat16
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def gains(norm: NormSpec, *shape: int) -> nn.Parameter:
    """Declare a norm's gains. In 16 bits, adding an offset would round the stored digits away."""
    return parameter(*shape, float32=bool(norm.offset))


class Matrix(nn.Module):
    """A matrix of weights, or a stack of them. Its format decides which tensors hold it."""

    quantizable = True
    weight: Tensor  # only a matrix that is never quantised may be read through this

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.shape = shape
        self.params = cast(Params, self._parameters)  # the same dict, so it follows allocation
        self._held: tuple[str, ...] = ()
        self.declare(Plain())

    def declare(self, format: WeightFormat) -> None:
        """Take another format, before the model is allocated."""
        tensors = format.declare(self.shape)
        for name in set(self._held) - tensors.keys():
            delattr(self, name)
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        self.format, self._held = format, tuple(tensors)


class Linear(Matrix):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(outputs, inputs)
        self.bias = parameter(outputs) if bias else None
        self.updates: LinearUpdates | None = None  # if adapters may change it

    @property
    def running_updates(self) -> LinearUpdates | None:
        return self.updates if self.updates and self.updates.step.tiles else None

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        out = x.new_empty((x.shape[0], self.shape[0])) if out is None else out
        self.format.linear(out, x, self.params, self.bias)
        if updates := self.running_updates:
            updates.add(out, out, x, None)
        return out

    def activated(self, x: Tensor, activation: Activation) -> Tensor:
        out = x.new_empty((x.shape[0], self.shape[0] // activation.projections))
        if updates := self.running_updates:
            product = x.new_empty((len(x), self.shape[0]))
            self.format.linear(product, x, self.params, self.bias)
            updates.add(out, product, x, activation)
        else:
            self.format.activated_linear(out, x, self.params, self.bias, activation)
        return out


class ExactLinear(Linear):
    """A linear layer that is small and sensitive to rounding, so it is never quantised."""

    quantizable = False
