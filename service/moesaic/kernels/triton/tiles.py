"""Tile sizes for the experts' matrix products. Nothing is tuned at run time."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


class Tilings(NamedTuple):
    grouped: bool  # if not, each pair is a tile of its own, which saves the launch that groups them
    gate_up: Tiling
    down: Tiling


# By the most pairs an expert, on average. Each bound is at least twice the last, so that warm-up,
# which doubles its sizes, meets every variant.
_HOPPER = {
    0.25: Tilings(False, Tiling(16, 32, 256, 4, 3), Tiling(16, 64, 128, 4, 4)),
    8: Tilings(True, Tiling(16, 64, 128, 4, 3), Tiling(16, 128, 128, 4, 3)),
    20: Tilings(True, Tiling(32, 64, 128, 4, 3), Tiling(32, 128, 128, 4, 3)),
    48: Tilings(True, Tiling(64, 64, 64, 4, 4), Tiling(64, 128, 64, 4, 4)),
    math.inf: Tilings(True, Tiling(128, 128, 64, 8, 4), Tiling(128, 256, 64, 8, 4)),
}
# These fit the shared memory of any card, in float32 too.
_MODEST = {
    0.25: Tilings(False, Tiling(16, 32, 64, 4, 3), Tiling(16, 64, 64, 4, 3)),
    16: Tilings(True, Tiling(16, 32, 64, 4, 3), Tiling(16, 64, 64, 4, 3)),
    math.inf: Tilings(True, Tiling(64, 64, 32, 4, 3), Tiling(64, 128, 32, 4, 3)),
}


def choose_tilings(pairs_per_expert: float, x: Tensor) -> Tilings:
    table = _HOPPER if x.element_size() == 2 and is_hopper(x.device) else _MODEST
    return next(tilings for bound, tilings in table.items() if pairs_per_expert <= bound)


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
