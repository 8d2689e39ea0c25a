"""Runs an exchange beside the work that does not need it."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class SideStream:
    """A second CUDA stream, which a graph captures as a branch. The CPU takes turns."""

    def __init__(self, device: torch.device) -> None:
        # Ahead of the other work, since peers wait for it.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def overlap(self, exchange: Callable[[], T], work: Callable[[], object]) -> T:
        """Run both, and return the first's result. Neither may break a graph.

        The work keeps the current stream, since products share counters and workspaces there.
        Each stream waits for the other at both ends, so neither frees what the other still reads.
        """
        if self._stream is None:
            result = exchange()
            work()
            return result
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            result = exchange()
        work()
        current.wait_stream(self._stream)
        return result
