"""What a weight format implements. Every shape and address here counts weights, not bytes."""

from collections.abc import Collection, Mapping, Set
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moesaic.core.quantization import Scheme
from moesaic.kernels import ops
from moesaic.kernels.adapter_inputs import Stack
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.kernels.token_formats import TokenFormat
from moesaic.models.spec import Activation
from moesaic.parallel.dispatch import RoutedTokens

Shape = tuple[int, ...]
Index = tuple[int | slice, ...]
Params = Mapping[str, Tensor]  # the tensors that hold one matrix or one stack, by name


class Region(NamedTuple):
    """A rectangle of one matrix, or of several in a stack."""

    stack: Index  # which matrices of a stack; empty if the matrix stands alone
    rows: range
    columns: range

    @classmethod
    def of(cls, index: Index, shape: Shape) -> "Region":
        *stack, rows, columns = (*index, *[slice(None)] * len(shape))[: len(shape)]
        assert isinstance(rows, slice)
        assert isinstance(columns, slice)
        return cls(tuple(stack), range(shape[-2])[rows], range(shape[-1])[columns])

    @property
    def slices(self) -> Index:
        """The region as an index into a tensor that has an element for each weight."""
        rows, columns = self.rows, self.columns
        return (*self.stack, slice(rows.start, rows.stop), slice(columns.start, columns.stop))


def beside(weight: str, suffix: str) -> str:
    """Name a tensor that belongs to a weight. A stack of experts may have no `.weight`."""
    module = weight.removesuffix(".weight")
    return (
        f"{module.removesuffix('_blocks')}_{suffix}" if module == weight else f"{module}.{suffix}"
    )


class TensorFiles(Protocol):
    """A checkpoint's tensors as they lie in its files. Types have safetensors' names."""

    @property
    def names(self) -> Set[str]: ...

    def dtype(self, name: str) -> str | None:
        """Return a tensor's type, or None if there is no such tensor."""

    def shape(self, name: str) -> Shape: ...

    def require(self, name: str, shape: Shape, dtypes: Collection[str]) -> None:
        """Raise StartupError unless the tensor has this shape and one of these types."""

    def read(self, name: str, index: Index) -> Tensor: ...


class Source(Protocol):
    """Weights to load."""

    @property
    def shape(self) -> Shape: ...

    def read(self, index: Index, device: torch.device) -> Tensor:
        """Return floats. Only if they must be dequantised are they moved to `device`."""


class StoredTensor(Source, Protocol):
    """One of a checkpoint's weights, which a format may spread over several tensors."""

    @property
    def scheme(self) -> Scheme: ...

    @property
    def names(self) -> tuple[str, ...]:
        """All the tensors that hold it."""

    def check(self) -> None:
        """Raise StartupError if one of them is missing, or has a wrong shape or type."""


class WeightFormat(Protocol):
    """How a matrix, or a stack of experts' matrices, is held and multiplied."""

    scheme: Scheme

    def shares(self) -> Mapping[Scheme, float]:
        """Return the share of the matrix's weights that each scheme holds."""
        return {self.scheme: 1.0}

    def declare(self, shape: Shape) -> dict[str, Tensor]:
        """Return meta tensors, in which bfloat16 stands for the model's type.

        Each tensor of a stack starts with the stack's dimension, so that experts can move.
        """

    def load(self, params: Params, into: Region, source: Source, part: Region) -> None:
        """Copy a part of a source in any format to a region of the same size."""

    def linear(self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None) -> None: ...

    def activated_linear(
        self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None, activation: Activation
    ) -> None:
        """Run an MLP's first product and its activation."""
        product = x.new_empty((out.shape[0], activation.projections * out.shape[1]))
        self.linear(product, x, params, bias)
        ops.activate(out, product, activation)

    def experts(
        self,
        out: Tensor,
        tokens: RoutedTokens,
        gate_up: Params,
        down: Params,
        spread: int,
        extras: ExpertExtras,
    ) -> None:
        """Sum each token's experts. This is `gate_up`'s format, and `down`'s but for its row unit.

        No piece of `down` starts past its first row.
        """

    def stacks(self, gate_up: Params, down: Params, activation: Activation) -> tuple[Stack, Stack]:
        """Return the experts' two stacks as kernels take them."""
        return gate_up["weight"], down["weight"]

    def token_format(self, like: Tensor) -> type[TokenFormat]:
        """Return the smallest form in which `experts` takes such tokens at no further loss."""
        return TokenFormat
