"""Runs a rank's copies to and from its host tier, beside the model's steps."""

import logging
from collections import deque
from collections.abc import Callable

import numpy as np
import torch

from moesaic.core.copies import Copy, Move, Progress
from moesaic.core.step import PAGE_SIZE, Capacity
from moesaic.kernels import ops
from moesaic.kernels.move_inputs import PageParts
from moesaic.layers.cache_store import CacheStore
from moesaic.runner.host_copies import upload
from moesaic.runner.host_memory import HostMemory

logger = logging.getLogger(__name__)

Outcome = Callable[[], bool | None]  # whether a copy succeeded, or None while it runs


def pools_of(caches: CacheStore, capacity: Capacity) -> list[PageParts]:
    """Return the tensors of each page group, and then those of the snapshots."""
    pools = [caches.pages_of(group) for group in range(len(capacity.page_groups))]
    if capacity.num_states:
        pools.append([layer for part in caches.snapshots for layer in part])
    return list(map(PageParts.of, pools))


class Copier:
    """A rank's host tier: its memory, and the stream on which its copies run in order."""

    def __init__(self, pools: list[PageParts], nbytes: int) -> None:
        """The host's pools share `nbytes` as the device's share their memory."""
        self.pools, self._device = pools, pools[0].pieces.device
        sizes = [(len(each.parts[0]), each.page_bytes) for each in pools]
        scale = nbytes / sum(pages * size for pages, size in sizes)
        shapes = [(max(int(pages * scale), 1), size) for pages, size in sizes]
        self.memory = HostMemory(shapes, self._device)
        self.cache_tokens = shapes[0][0] * PAGE_SIZE
        self._running: deque[Outcome] = deque()
        self._has_failed = False
        self._stream = None
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(self._device)
            self._build_kernels()

    @property
    def busy(self) -> bool:
        return bool(self._running) or self.memory.growing

    def start(self, copy: Copy) -> None:
        self._running.append(self._launch(copy))

    def progress(self) -> Progress:
        outcomes = []
        while self._running and (outcome := self._running[0]()) is not None:
            self._running.popleft()
            outcomes.append(outcome)
        return Progress(outcomes, self.memory.growing, self.memory.ready)  # read in this order

    def _launch(self, copy: Copy) -> Outcome:
        """Queue a copy behind all steps and copies so far. The CPU makes it at once."""
        if (stream := self._stream) is None:
            succeeded = all(map(self._move, copy))
            return lambda: succeeded
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            succeeded = all(map(self._move, copy))
        end = stream.record_event()
        return lambda: succeeded if end.query() else None

    @torch.inference_mode()
    def _move(self, move: Move) -> bool:
        try:
            pairs = torch.empty((2, len(move.pages)), dtype=torch.int64, device=self._device)
            upload(pairs, np.array([move.pages, move.places], np.int64))
            ops.move_pages(self.pools[move.pool], self.memory.pools[move.pool], pairs, move.to_host)
        except (MemoryError, RuntimeError) as error:  # a fault of the GPU also fails the next step
            if not self._has_failed:
                logger.warning("A copy failed, so the host tier starts empty again: %s", error)
            self._has_failed = True
            return False
        return True

    def _build_kernels(self) -> None:
        """Copy each pool's first page out and back, with the device standing in for the host."""
        pairs = torch.zeros((2, 1), dtype=torch.int64, device=self._device)
        for pool in self.pools:
            row = torch.empty((1, pool.page_bytes), dtype=torch.uint8, device=self._device)
            for to_host in (True, False):
                ops.move_pages(pool, row, pairs, to_host)
