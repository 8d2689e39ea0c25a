"""The constants of a 4-bit product, and the rules that choose its tiles."""

from functools import cache
from math import ceil, inf
from typing import NamedTuple

import torch

from moesaic.kernels.triton import tiles as rules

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


# By the most tokens: tiles, each with the programs that a processor's registers hold at once.
_DENSE = {
    8: {Tiles(8, 64, 256, 4, 1, registers=128): 4, Tiles(8, 64, 256, 5, 1): 3},
    16: {Tiles(16, 64, 256, 3, 2, registers=128): 4, Tiles(16, 64, 256, 4, 2): 3},
    32: {
        Tiles(32, 128, 256, 3, 2): 2,
        Tiles(32, 64, 256, 3, 2, registers=168): 3,
        Tiles(32, 64, 256, 2, 4, registers=128): 4,
    },
    64: {Tiles(64, 128, 256, 2, 4): 2, Tiles(64, 64, 256, 2, 4): 2},
    inf: {Tiles(128, 128, 64, 4, 2, drains=False): 2},
}
# By the most pairs an expert, on average. Each bound is at least twice the last, for warm-up.
_GROUPED = {
    4: Tiles(8, 128, 256, 2, 4),
    12: Tiles(16, 128, 256, 2, 4),
    24: Tiles(32, 128, 256, 2, 4, registers=168),
    100: Tiles(64, 128, 64, 4, 2, drains=False, registers=168),
    inf: Tiles(128, 128, 64, 4, 2, drains=False),
}
_NARROW = Tiles(32, 128, 128, 3, 2)  # takes 0.4 of the time of the widest
_DEEP_AND_FEW = Tiles(8, 64, 256, 3, 4)
_MODEST = {  # for any other card
    8: Tiles(8, 64, 256, 3, 4, hopper=False),
    32: Tiles(32, 128, 128, 3, 2, hopper=False),
    inf: Tiles(64, 128, 64, 4, 2, hopper=False),
}
_SHARED_BYTES = 228 << 10  # of a Hopper's processor. Each program takes 1 KiB more than it asks.
_MOST_SPLITS = 16
# What a program's start and end cost, in columns of depth; and what sharing a tile adds.
_START, _SHARING = 300, 450


@cache
def choose_dense(problem: Problem, tokens: int, device: torch.device) -> tuple[Tiles, int]:
    """Return the tiles, and how many programs share the depth of each.

    Programs should just fill the card. Overlapped launches place fewer unevenly, and a few more
    take a whole further round.
    """
    if rules.is_hopper(device):
        choices = rules.first_within(_DENSE, tokens)
    else:
        choices = {rules.first_within(_MODEST, tokens): 2}

    def time(choice: tuple[Tiles, int]) -> float:
        tiles, splits = choice
        resident = min(choices[tiles], _SHARED_BYTES // (1024 + _shared_bytes(problem, tiles)))
        count = ceil(tokens / tiles.tokens) * ceil(problem.height / tiles.rows)
        if splits > 1 and count > 2 * resident * rules.processors(device):
            return inf  # nothing is idle for long, and the shared sums would take much room
        rounds, rest = divmod(count * splits / (resident * rules.processors(device)), 1)
        rounds = max(rounds + (0.75 + rest / 4 if rest else 0), 1)
        depth = problem.depth / splits + _START + _SHARING * (splits > 1)
        # Each program reads the tokens again, which costs about a row for every four.
        return rounds * resident * (tiles.rows + tiles.tokens / 4) * depth

    steps = [min(ceil(problem.depth / each.depth), _MOST_SPLITS) for each in choices]
    all_splits = zip(choices, steps, strict=True)
    return min(((each, n + 1) for each, most in all_splits for n in range(most)), key=time)


def choose_paired(problem: Problem, pairs: int, device: torch.device) -> tuple[Tiles, int]:
    return choose_dense(problem._replace(height=problem.height * pairs), 1, device)


def choose_grouped(problem: Problem, pairs_per_expert: float, device: torch.device) -> Tiles:
    if not rules.is_hopper(device):
        return rules.first_within(_MODEST, 2 * pairs_per_expert)
    tiles = rules.first_within(_GROUPED, pairs_per_expert)
    return _DEEP_AND_FEW if tiles.tokens == 8 and problem.depth > 2048 else tiles


def narrower(tiles: Tiles) -> Tiles | None:
    """Return the tiles for an expert's last few pairs, where padding them would cost much."""
    return _NARROW if tiles.tokens >= 4 * _NARROW.tokens else None


def _shared_bytes(problem: Problem, tiles: Tiles) -> int:
    group_bytes = 1 if problem.e2m1 else 2 if problem.symmetric else 3
    row = tiles.depth // 2 + max(tiles.depth // problem.group, 1) * group_bytes
    return tiles.stages * (2 * tiles.tokens * tiles.depth + tiles.rows * row)
