"""Brings bytes from files to a device, a chunk on each of many threads.

One thread copies a few GB/s out of the page cache, which is a tenth of what a GPU's link takes.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.checkpoint.weight_file import Box, WeightFile

Place = tuple[WeightFile, int]  # a file and an offset in it

_READERS = 12
_CHUNK_BYTES = 4 * 2**20  # each thread pins this much, which takes 2 ms


class _Chunk(NamedTuple):
    places: Sequence[Place]
    box: Box

    @property
    def size(self) -> int:
        return len(self.places) * self.box.size

    def gather(self, out: NDArray[np.uint8]) -> None:
        boxes = out.reshape(-1, *self.box.shape)
        for file, places in groupby(self.places, itemgetter(0)):
            offsets = [offset for _, offset in places]
            file.gather(boxes[: len(offsets)], offsets, self.box)
            boxes = boxes[len(offsets) :]


class _Staging(threading.local):
    """A thread's own pinned buffer and stream. They are made when it first asks for them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffer: Tensor | None = None

    def send(self, out: Tensor, chunk: _Chunk) -> None:
        if self.buffer is None:
            torch.cuda.set_device(self.device)  # or a new thread would open a context on card 0
            self.buffer = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)
            self.stream = torch.cuda.Stream(self.device)
        staged = self.buffer[: chunk.size]
        chunk.gather(staged.numpy())
        with self.stream:
            out.copy_(staged)  # waits, so the buffer is free again


class Transfer:
    """Reads to one device. Any number of threads may call it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._readers = ThreadPoolExecutor(_READERS)
        self._staging = _Staging(device)

    def read(self, places: Sequence[Place], box: Box) -> Tensor:
        """Return the bytes of the box at each place, one after the other."""
        out = torch.empty(len(places) * box.size, dtype=torch.uint8, device=self._device)
        if not len(out):
            return out
        if out.is_cuda:  # queued kernels may still use this memory, and the copies would not wait
            torch.cuda.current_stream(self._device).synchronize()
        if len(out) <= _CHUNK_BYTES:
            self._move(out, _Chunk(places, box))
        else:
            chunks = list(_chunks(places, box))
            list(self._readers.map(self._move, out.split([each.size for each in chunks]), chunks))
        return out

    def close(self) -> None:
        """End the threads, which frees their buffers."""
        self._readers.shutdown(cancel_futures=True)

    def _move(self, out: Tensor, chunk: _Chunk) -> None:
        if out.is_cuda:
            self._staging.send(out, chunk)
        else:
            chunk.gather(out.numpy())


def _chunks(places: Sequence[Place], box: Box) -> Iterator[_Chunk]:
    """Join small boxes and split large ones, so that each chunk fits a buffer."""
    if count := _CHUNK_BYTES // box.size:
        for first in range(0, len(places), count):
            yield _Chunk(places[first : first + count], box)
        return
    (rows, *row_shape), (stride, *row_strides) = box
    row = Box(tuple(row_shape), tuple(row_strides))
    for file, offset in places:
        if count := _CHUNK_BYTES // row.size:
            for first in range(0, rows, count):
                part = Box((min(count, rows - first), *row_shape), box.strides)
                yield _Chunk([(file, offset + first * stride)], part)
        else:
            yield from _chunks([(file, offset + n * stride) for n in range(rows)], row)
