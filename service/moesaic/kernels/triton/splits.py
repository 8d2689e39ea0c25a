"""Adds up a tile whose depth several programs share. The order is fixed, so results never vary."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

MOST_SHARED_TILES = 4096  # of one launch


@cache
def arrivals(device: torch.device) -> Tensor:
    """Return the tiles' counters, which are zero between launches. Warm-up makes them."""
    return torch.zeros(MOST_SHARED_TILES, dtype=torch.int32, device=device)


@triton.jit
def arrives_last(sums, room, counter, count):
    """Leave a program's sums in `room`, and return whether all `count` have now left theirs."""
    tl.store(room, sums)
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == count - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def added_up(first, room, stride, count, AT_ONCE: tl.constexpr):
    """Return the sums at `first`, plus those at `room + n * stride` for n from 1 below `count`."""
    total = tl.load(first, cache_modifier=".cg")
    for start in range(1, count, AT_ONCE):
        for n in tl.static_range(AT_ONCE):
            at = room + (start + n) * stride
            total += tl.load(at, start + n < count, 0.0, cache_modifier=".cg")
    return total
