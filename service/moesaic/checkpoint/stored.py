"""Addresses: a checkpoint's tensor, the pieces of it that one rank reads, and what they fill."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from moesaic.layers.linear import Matrix
from moesaic.quant.interface import Region, Shape

Index = tuple[slice, ...]
ALL = slice(None)


@dataclass(frozen=True, slots=True)
class Submatrix:
    """A part of a matrix or of a stack. It is sliced like a tensor, whatever the format packs."""

    matrix: Matrix
    spans: tuple[range, ...]  # one for each dimension

    @classmethod
    def of(cls, matrix: Matrix) -> "Submatrix":
        return cls(matrix, tuple(map(range, matrix.shape)))

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.spans))

    @property
    def quantized(self) -> bool:
        return self.matrix.format.scheme.quantized

    def __len__(self) -> int:
        return len(self.spans[0])

    def __getitem__(self, index: slice | Index) -> "Submatrix":
        return Submatrix(self.matrix, _sliced(self.spans, index))

    def split(self, sizes: Sequence[int]) -> list["Submatrix"]:
        return [self[first:end] for first, end in pairwise(accumulate(sizes, initial=0))]

    def chunk(self, count: int) -> list["Submatrix"]:
        return self.split([len(self) // count] * count)

    def view(self, weights: Tensor) -> Tensor:
        """Return this part of a tensor that has an element for each of the matrix's weights."""
        return weights[tuple(slice(span.start, span.stop) for span in self.spans)]


Target = Submatrix | Tensor  # a tensor is a view of a parameter that has no weight format
Piece = tuple[Index, Target]  # what a rank reads of a checkpoint's tensor, and what that fills


class Stored(NamedTuple):
    """A checkpoint's tensor. One that only other ranks need has no pieces."""

    shape: Shape
    pieces: Sequence[Piece] = ()
    offset: float = 0.0  # to add to what is read
    indices_below: int | None = None  # if it holds integers, which choose among so many
    # How a stack of experts is published. The shape and the pieces are as if it were not.
    transposed: bool = False
    interleaved: bool = False


class Cut(NamedTuple):
    """A rank's part of one dimension."""

    total: int
    part: slice

    @classmethod
    def of(cls, total: int, part: range, unit: int = 1) -> "Cut":
        return cls(total * unit, slice(part.start * unit, part.stop * unit))


Form = dict[str, Stored]  # one way to store some parameters


def whole(target: Target) -> Stored:
    return Stored(tuple(target.shape), [((ALL,), target)])


def rows(target: Target, cut: Cut) -> Stored:
    return Stored((cut.total, *target.shape[1:]), [((cut.part,), target)])


def columns(target: Target, cut: Cut) -> Stored:
    return Stored((len(target), cut.total), [((ALL, cut.part), target)])


def spans(index: Index, shape: Shape) -> tuple[range, ...]:
    """Return what an index covers of each dimension."""
    return _sliced(tuple(map(range, shape)), index)


def region(covered: Sequence[range]) -> Region:
    *stack, rows, columns = covered
    return Region(tuple(slice(span.start, span.stop) for span in stack), rows, columns)


def _sliced(covered: tuple[range, ...], index: slice | Index) -> tuple[range, ...]:
    index = index if isinstance(index, tuple) else (index,)
    cut = (span[part] for span, part in zip(covered, index, strict=False))
    return (*cut, *covered[len(index) :])
