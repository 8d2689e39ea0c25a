"""Describes a checkpoint's tensor, and the parts of it that one rank reads."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Index = tuple[slice, ...]
ALL = slice(None)


class Stored(NamedTuple):
    """A checkpoint's tensor. One that only other ranks need has no pieces."""

    shape: tuple[int, ...]
    pieces: Sequence[tuple[Index, Tensor]] = ()  # what this rank reads, and what that fills
    offset: float = 0.0  # to add to what is read


class Cut(NamedTuple):
    """A rank's part of one dimension."""

    total: int
    part: slice

    @classmethod
    def of(cls, total: int, part: range, unit: int = 1) -> "Cut":
        return cls(total * unit, slice(part.start * unit, part.stop * unit))


Form = dict[str, Stored]  # one way to store some parameters


def whole(target: Tensor) -> Stored:
    return Stored(tuple(target.shape), [((ALL,), target)])


def rows(target: Tensor, cut: Cut) -> Stored:
    return Stored((cut.total, *target.shape[1:]), [((cut.part,), target)])


def columns(target: Tensor, cut: Cut) -> Stored:
    return Stored((len(target), cut.total), [((ALL, cut.part), target)])
