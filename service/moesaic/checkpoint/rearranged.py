"""Views of a checkpoint in which stacks of experts have the usual order: [expert, output, input].

So a weight format reads them like any other, and the device does the rearranging.
"""

from collections.abc import Collection, Set

import torch
from torch import Tensor

from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.checkpoint.stored import ALL, Form
from moesaic.core.errors import StartupError
from moesaic.quant.interface import Index, Shape, TensorFiles
from moesaic.quant.plain import FLOAT_TYPES

_UNPACKED = FLOAT_TYPES | {"F8_E4M3"}  # a format that packs its weights has one order of its own


def in_usual_order(checkpoint: Checkpoint, tensors: Form) -> dict[str, TensorFiles]:
    """Return the view to read each tensor through.

    transformers saves some families' stacks the other way round than they were published. The
    shapes tell, and a square stack goes with the others.
    """
    shapes = {
        name: stored.shape
        for name, stored in tensors.items()
        if stored.transposed and checkpoint.dtype(name) in _UNPACKED
    }
    upright = any(checkpoint.shape(n) == shape != _swapped(shape) for n, shape in shapes.items())
    views: dict[str, TensorFiles] = {}
    for name, stored in tensors.items():
        view = _Transposed(checkpoint) if name in shapes and not upright else checkpoint
        views[name] = _Interleaved(view, stored.shape[1]) if stored.interleaved else view
    return views


class _View:
    def __init__(self, files: "Checkpoint | _View") -> None:
        self._files = files

    @property
    def names(self) -> Set[str]:
        return self._files.names

    def dtype(self, name: str) -> str | None:
        return self._files.dtype(name)

    def shape(self, name: str) -> Shape:
        return self._files.shape(name)

    def require(self, name: str, shape: Shape, dtypes: Collection[str]) -> None:
        self._files.require(name, shape, dtypes)

    def read(self, name: str, index: Index) -> Tensor:
        return self._files.read(name, index)


class _Transposed(_View):
    """The files have [expert, input, output], and so have their blocks' scales."""

    def shape(self, name: str) -> Shape:
        return _swapped(super().shape(name))

    def require(self, name: str, shape: Shape, dtypes: Collection[str]) -> None:
        super().require(name, _swapped(shape), dtypes)

    def read(self, name: str, index: Index) -> Tensor:
        if len(self.shape(name)) != 3:
            return super().read(name, index)
        experts, rows, columns = (*index, ALL, ALL, ALL)[:3]
        read = super().read(name, (experts, columns, rows))
        return read if int in (type(rows), type(columns)) else read.mT.contiguous()


class _Interleaved(_View):
    """In the files the gate's rows and the up's take turns. Here all the gate's come first."""

    def __init__(self, files: Checkpoint | _View, rows: int) -> None:
        super().__init__(files)
        self._rows = rows

    def require(self, name: str, shape: Shape, dtypes: Collection[str]) -> None:
        super().require(name, shape, dtypes)
        if shape[1:] and shape[1] not in (1, self._rows):
            raise StartupError(
                f"The tensor {name} has scales for blocks of rows, in which gate and up take "
                "turns. That is not supported."
            )

    def read(self, name: str, index: Index) -> Tensor:
        if self.shape(name)[1:2] != (self._rows,):
            return super().read(name, index)
        experts, rows, *columns = (*index, ALL, ALL)[: max(len(index), 2)]
        assert isinstance(rows, slice)
        half, wanted = self._rows // 2, range(self._rows)[rows]
        gates = range(wanted.start, min(wanted.stop, half))
        ups = range(max(wanted.start, half) - half, wanted.stop - half)
        # Whole pairs are read, since a file is quickest to read without gaps.
        first = min((each.start for each in (gates, ups) if each), default=0)
        end = max((each.stop for each in (gates, ups) if each), default=0)
        pairs = super().read(name, (experts, slice(2 * first, 2 * end), *columns))
        dim = int(isinstance(experts, slice))
        halves = pairs.unflatten(dim, (end - first, 2)).unbind(dim + 1)
        parts = [
            whole.narrow(dim, each.start - first if each else 0, len(each))
            for whole, each in zip(halves, (gates, ups), strict=True)
        ]
        return torch.cat(parts, dim)


def _swapped(shape: Shape) -> Shape:
    return (shape[0], shape[2], shape[1]) if len(shape) == 3 else shape
