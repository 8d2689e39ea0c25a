"""Brings bytes from mapped files to a device.

One core copies a few GB/s out of the page cache, a tenth of what a GPU's link takes. Many Python
threads would spend their time passing the GIL around. So a slice is cut into equal runs of bytes,
and one call of `index_select` gathers thousands of them on torch's own threads.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.checkpoint.weight_file import WeightFile

Place = tuple[WeightFile, int]  # a file and an offset in it
Job = Callable[[], object]

_THREADS = 2  # that run a GPU's jobs: one decodes a piece while the other's is gathered
_MOST_CORES = 16
_BUFFER_BYTES = 16 * 2**20  # each thread pins two, at about 0.6 ms a MiB
_LONGEST_RUN = 2**14  # torch shares out whole runs only if they are under 32 KiB
_MAPPED_FILES = 4  # or a rank would hold page tables for the whole checkpoint


class Runs(NamedTuple):
    """A slice of a tensor, as runs of bytes of one length."""

    starts: NDArray[np.int64]  # in the slice's order, from the tensor's first byte
    length: int

    @classmethod
    def of(cls, spans: Sequence[range], shape: Sequence[int], itemsize: int) -> "Runs":
        start, stride, length = 0, itemsize, itemsize
        repeats: list[tuple[int, int]] = []  # each a count and a stride, innermost first
        for span, size in zip(reversed(spans), reversed(shape), strict=True):
            if not repeats and span.step * stride == length:
                length *= len(span)
            elif len(span) != 1:
                repeats.append((len(span), span.step * stride))
            start, stride = start + span.start * stride, stride * size
        run = length if length <= _LONGEST_RUN else math.gcd(length, _LONGEST_RUN)
        starts = np.arange(start, start + length, max(run, 1))
        for count, step in repeats:
            starts = np.add.outer(np.arange(count) * step, starts).ravel()
        return cls(starts, run)


class Transfer:
    """Reads on the CPU."""

    def __init__(self) -> None:
        self._map = lru_cache(_MAPPED_FILES)(WeightFile.map)

    def run(self, jobs: Iterator[Job]) -> None:
        for job in jobs:
            job()

    def read(self, places: Sequence[Place], runs: Runs) -> Tensor:
        """Return the runs' bytes at each place, with a row for each run."""
        out, done = self._empty(len(places) * len(runs.starts), runs.length), 0
        for file, own in groupby(places, itemgetter(0)) if out.numel() else ():
            starts = np.add.outer([offset for _, offset in own], runs.starts).ravel()
            file.require_whole()
            at_every_byte = self._map(file).unfold(0, runs.length, 1)
            most = _BUFFER_BYTES // runs.length
            for first in range(0, len(starts), most):
                chosen = starts[first : first + most]
                target = out if len(chosen) == out.shape[0] else out[done : done + len(chosen)]
                self._gather(target, at_every_byte, torch.from_numpy(chosen))
                done += len(chosen)
        return out

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8)

    def _gather(self, out: Tensor, rows: Tensor, chosen: Tensor) -> None:
        torch.index_select(rows, 0, chosen, out=out)


class _Staging:
    """Two pinned buffers. One is filled while the device copies from the other."""

    def __init__(self) -> None:
        self._pinned = torch.empty(2 * _BUFFER_BYTES, dtype=torch.uint8, pin_memory=True)
        self._copied = [torch.cuda.Event(), torch.cuda.Event()]
        self._buffer = self._used = 0

    def take(self, rows: int, length: int) -> Tensor:
        """Return room for some runs. Queue their copy to the device before the next call."""
        if self._used + rows * length > _BUFFER_BYTES:
            self._copied[self._buffer].record()
            self._buffer, self._used = 1 - self._buffer, 0
            self._copied[self._buffer].synchronize()
        first = self._buffer * _BUFFER_BYTES + self._used
        self._used += rows * length
        return self._pinned.as_strided((rows, length), (length, 1), first)


class GpuTransfer(Transfer):
    """Reads to a GPU, for jobs that a few threads run, each on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._own = device, threading.local()
        self._next_job, self._ended = threading.Lock(), False

    def run(self, jobs: Iterator[Job]) -> None:
        """Return when the device has finished all that the jobs queued."""
        usual = torch.get_num_threads()  # a rank's share of the cores, unless it is Ray's default
        cores = usual if usual > 1 else len(os.sched_getaffinity(0))
        torch.set_num_threads(max(min(cores, _MOST_CORES) // _THREADS, 1))
        torch.cuda.synchronize(self._device)
        pool = ThreadPoolExecutor(_THREADS)
        try:
            for each in as_completed([pool.submit(self._work, jobs) for _ in range(_THREADS)]):
                each.result()
        finally:
            self._ended = True
            pool.shutdown()
            torch.set_num_threads(usual)
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # no other stream could use these streams' scratch

    def _work(self, jobs: Iterator[Job]) -> None:
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(torch.cuda.Stream(self._device))
        self._own.staging = _Staging()
        while not self._ended:
            with self._next_job:
                job = next(jobs, None)
            if job is None:
                return
            job()

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self._device)

    def _gather(self, out: Tensor, rows: Tensor, chosen: Tensor) -> None:
        staged = self._own.staging.take(*out.shape)
        super()._gather(staged, rows, chosen)
        out.copy_(staged, non_blocking=True)
