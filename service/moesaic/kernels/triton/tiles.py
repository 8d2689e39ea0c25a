"""Tile sizes for the kernels that multiply matrices. Nothing is tuned at run time."""

import math
from functools import cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from moesaic.core.model_config import FP8_BLOCK

T = TypeVar("T")


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


class VectorTiling(NamedTuple):
    rows: int  # of the matrix
    blocks: int  # of its columns, read at once
    warps: int


class LatentTiling(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int
    programs: int  # contexts are split until there are about this many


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

# FP8.
MOST_VECTOR_PAIRS = 0.25  # an expert. Up to this, each pair multiplies alone.
_FP8_VECTORS = {"linear": VectorTiling(4, 16, 4), "experts": VectorTiling(4, 8, 4)}
_FP8_LINEAR = {  # by the most tokens
    16: Tiling(16, 64, 128, 4, 8),
    64: Tiling(32, 64, 128, 4, 4),
    256: Tiling(64, 64, 128, 4, 4),
    math.inf: Tiling(64, 128, 128, 4, 4),
}
_FP8_EXPERTS = {
    20: (Tiling(16, 64, 128, 4, 4), Tiling(16, 128, 128, 4, 3)),
    math.inf: (Tiling(64, 128, 128, 8, 4), Tiling(64, 128, 128, 8, 4)),
}
_FP8_MODEST = Tiling(32, 64, 128, 4, 3)

_LATENT = {  # by the most heads
    16: LatentTiling(16, 32, 4, 3, 264),
    32: LatentTiling(32, 64, 8, 3, 132),
    math.inf: LatentTiling(64, 64, 8, 2, 132),
}
_LATENT_MODEST = LatentTiling(16, 16, 4, 1, 264)


def choose_tilings(pairs_per_expert: float, x: Tensor) -> Tilings:
    table = _HOPPER if x.element_size() == 2 and is_hopper(x.device) else _MODEST
    return _first_within(table, pairs_per_expert)


def multiplies_alone(tokens: int, weights: int) -> bool:
    """Whether each token should pass over an FP8 matrix on its own, and save quantising it."""
    return tokens == 1 or (tokens <= 4 and tokens * weights <= 48_000_000)


def choose_fp8_tiling(tokens: int, device: torch.device) -> Tiling:
    return _first_within(_FP8_LINEAR, tokens) if is_hopper(device) else _FP8_MODEST


def choose_fp8_tilings(pairs_per_expert: float, device: torch.device) -> tuple[Tiling, Tiling]:
    table = _FP8_EXPERTS if is_hopper(device) else {math.inf: (_FP8_MODEST, _FP8_MODEST)}
    return _first_within(table, pairs_per_expert)


def choose_vector_tiling(product: str, depth: int, group: int) -> VectorTiling:
    """A program's rows share their scales, so there are at most `group`."""
    rows, blocks, warps = _FP8_VECTORS[product]
    needed = 1 << ((depth - 1) // FP8_BLOCK).bit_length()
    return VectorTiling(min(rows, group), min(blocks, needed), warps)


def choose_latent_tiling(heads: int, x: Tensor) -> LatentTiling:
    tuned = x.element_size() == 2 and is_hopper(x.device)
    return _first_within(_LATENT, heads) if tuned else _LATENT_MODEST


def _first_within(table: dict[float, T], size: float) -> T:
    return next(choice for bound, choice in table.items() if size <= bound)


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
