"""One safetensors file: where its tensors lie, and how their bytes are read without the GIL."""

import json
import math
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from moesaic.core.errors import StartupError

# A call takes the GIL back as it ends, so it must do enough work for that not to matter.
_WORTH_A_READ = 256 * 2**10
_WORTH_A_COPY = 32 * 2**10


class Box(NamedTuple):
    """The layout of a slice of a tensor. Its last dimension counts the bytes of an element."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The bytes from its first to its last, with the gaps."""
        return 1 + sum((size - 1) * stride for size, stride in zip(*self, strict=True))


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            safe_open(path, framework="numpy")  # checks the header against the file's length
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is not a whole safetensors file: {error}") from None
        self.data_start = 8 + int.from_bytes(os.pread(self._descriptor, 8, 0), "little")

    def header(self) -> dict[str, Any]:
        """Return each tensor's `dtype`, `shape` and `data_offsets`, which count from the data."""
        header: dict[str, Any] = json.loads(os.pread(self._descriptor, self.data_start - 8, 8))
        header.pop("__metadata__", None)
        return header

    def gather(self, out: NDArray[np.uint8], offsets: Sequence[int], box: Box) -> None:
        """Copy the box at each offset to `out`, whose shape is [offsets, *box.shape]."""
        try:
            if box.extent == box.size >= _WORTH_A_READ:
                for part, offset in zip(out, offsets, strict=True):
                    self._read(part.reshape(-1), offset)
            else:
                self._pick(out, offsets, box)
        except OSError as error:
            raise StartupError(f"Cannot read {self.path}: {error.strerror}") from None

    def _read(self, out: NDArray[np.uint8], offset: int) -> None:
        while len(out):
            if not (count := os.preadv(self._descriptor, [out.data], offset)):
                raise self._cut_short()
            out, offset = out[count:], offset + count

    def _pick(self, out: NDArray[np.uint8], offsets: Sequence[int], box: Box) -> None:
        """Copy through a mapping, which skips the gaps and takes many small boxes in one call.

        It lasts for this call only, or a rank would hold page tables for the whole checkpoint.
        """
        first, last = min(offsets) // mmap.PAGESIZE * mmap.PAGESIZE, max(offsets)
        try:
            mapped = mmap.mmap(
                self._descriptor, last + box.extent - first, access=mmap.ACCESS_READ, offset=first
            )
        except ValueError:
            raise self._cut_short() from None
        shape, strides = (last - first + 1, *box.shape), (1, *box.strides)
        at_every_byte = np.ndarray(shape, np.uint8, mapped, strides=strides)
        if box.size < _WORTH_A_COPY:
            out[:] = at_every_byte[np.subtract(offsets, first)]
        else:
            for part, offset in zip(out, offsets, strict=True):
                part[:] = at_every_byte[offset - first]

    def _cut_short(self) -> StartupError:
        return StartupError(f"{self.path} was cut short while it was being read.")
