"""The constants of a 4-bit product, and the rules that choose its tiles."""

from functools import cache
from math import ceil, inf
from typing import NamedTuple

import torch

from moesaic.kernels.triton import tiles as cards

MOST_LONE_PAIRS = 32  # that are multiplied one by one, without grouping


class Problem(NamedTuple):
    columns: int  # of the output
    height: int  # of the matrix
    depth: int
    words: int  # of a row
    group: int
    e2m1: bool
    symmetric: bool
    gated: bool


class Tiles(NamedTuple):
    tokens: int
    rows: int  # of the matrix
    depth: int
    stages: int
    parts: int  # of a step. While Hopper multiplies one, the next is decoded.
    drains: bool = True  # whether a step's products end before the next step starts
    warps: int = 4
    registers: int | None = None  # a thread's at most
    hopper: bool = True


_MODEST = {
    8: Tiles(8, 64, 256, 3, 4, hopper=False),
    32: Tiles(32, 128, 128, 3, 2, hopper=False),
    inf: Tiles(64, 128, 64, 4, 2, hopper=False),
}
_GROUPED = {
    4: Tiles(8, 128, 256, 2, 4),
    12: Tiles(16, 128, 256, 2, 4),
    32: Tiles(32, 128, 128, 3, 2),
    64: Tiles(64, 128, 128, 2, 2),
    inf: Tiles(128, 128, 64, 4, 2, drains=False),
}
_DENSE = {
    8: {4: Tiles(8, 64, 256, 4, 1)},
    16: {4: Tiles(16, 64, 256, 3, 2)},
    32: {4: Tiles(32, 64, 256, 2, 4)},
    64: {2: Tiles(64, 128, 256, 2, 4, warps=8, registers=128)},
    inf: {2: Tiles(128, 128, 64, 5, 2, drains=False)},
}


@cache
def choose_dense(problem: Problem, tokens: int, device: torch.device) -> tuple[Tiles, int]:
    [(resident, tiles)] = cards._first_within(_DENSE, tokens).items()
    count = ceil(tokens / tiles.tokens) * ceil(problem.height / tiles.rows)
    return tiles, max(min(resident * 132 // count, problem.depth // tiles.depth // 2, 16), 1)


@cache
def choose_paired(problem: Problem, pairs: int, device: torch.device) -> tuple[Tiles, int]:
    return choose_dense(problem._replace(height=problem.height * pairs), 1, device)


def choose_grouped(problem: Problem, pairs_per_expert: float, device: torch.device) -> Tiles:
    return cards._first_within(_GROUPED if cards.is_hopper(device) else _MODEST, pairs_per_expert)
