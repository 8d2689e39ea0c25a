"""Plans attention in tiles: tokens that see the same pages attend together, and read them once.

A sequence's drafts form a tile, and so do sequences over their common prefix. A tile's keys are
split into pieces until the card is full. Each piece leaves its tokens a partial softmax, a part,
and a last kernel merges each token's parts. The host's lengths only size the pieces: the device
cuts them by its own.
"""

from collections.abc import Callable
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.step import SHARED_LEVELS
from moesaic.kernels.inputs import HostRows, StepInputs, TokenRuns

MAX_SPLITS = 128
ENDLESS = 1 << 30  # the end of a sequence's own keys, which only the device knows
WHOLE = -1  # the part of a piece that is all its tokens' attention, and needs no merge
COLUMNS = 8  # of a plan's table
# The most tokens under prefixes, each counted once for each level. It bounds the parts' memory.
_MOST_SHARING = 1024

Integers = NDArray[np.int64]


class Width(NamedTuple):
    """The size of one launch's tiles."""

    tokens: int
    pieces: int  # that fill the card
    least_keys: int  # that are worth a piece


class Widths(NamedTuple):
    """Wide tiles are bound by arithmetic, narrow ones by memory. Tokens get the least that fits."""

    wide: Width
    narrow: Width


CPU_WIDTHS = Widths(Width(16, 1, 1), Width(1, 1, 1))


class Piece(NamedTuple):
    """A row of a plan's table: one split of a tile's keys from `begin` to `end`."""

    first: int  # its tokens are so many of the order, from here
    tokens: int
    begin: int
    end: int
    split: int
    splits: int
    part: int  # which of each token's parts it writes, or WHOLE


class Tiles(NamedTuple):
    """A step's plan, at a fixed address. Only its table changes from step to step.

    Row 0 has three row numbers, between which lie the wide pieces and the narrow ones. Row 1 + n
    has the nth token of an order in which every tile's are adjacent, and then token n's first
    part and its number of parts.
    """

    table: Tensor  # [rows, COLUMNS] int32
    widths: Widths


def most_parts(widths: Widths, tokens: int) -> int:
    of_splits = sum(width.pieces * min(width.tokens, tokens) for width in widths)
    return of_splits + min((SHARED_LEVELS + 1) * tokens, 2 * _MOST_SHARING)


class TilePlanner:
    """Owns the tiles of one kind of attention, and rewrites them for each step that has any."""

    def __init__(
        self, widths: Widths, most_tokens: int, device: torch.device, window: int | None = None
    ) -> None:
        pieces = sum(width.pieces for width in widths) + (SHARED_LEVELS + 1) * most_tokens
        shape = (1 + most_tokens + pieces, COLUMNS)
        self.tiles = Tiles(torch.zeros(shape, dtype=torch.int32, device=device), widths)
        self._window = window

    def for_decodes(self, inputs: StepInputs, host: HostRows) -> Tiles | None:
        """Plan the decode rows, if the step is one that has tiles."""
        if host.decode_runs is None:
            return None
        return self.plan(host.decode_runs, len(inputs.seq_lens))  # in a graph, with padding

    def plan(self, runs: TokenRuns, tokens: int) -> Tiles:
        """Plan a launch for so many tokens, of which those outside `runs` are left alone."""
        if self._window:  # its pages are given up, so sequences share none for long
            runs = runs._replace(lengths=runs.lengths.clip(max=self._window), prefixes=())
        table = torch.from_numpy(lay_out(runs, tokens, self.tiles.widths))
        target = self.tiles.table[: len(table)]
        # From pageable memory, the upload could wait for the step that is running.
        target.copy_(table.pin_memory() if target.is_cuda else table, non_blocking=True)
        return self.tiles


def lay_out(runs: TokenRuns, tokens: int, widths: Widths) -> NDArray[np.int32]:
    """Return the table of `Tiles`."""
    order, groups = _group(runs)
    counts = runs.counts[order]
    places = [0, *counts.cumsum().tolist()]  # of each run's first token, in the order
    # A span is some tokens with some keys: first each group's prefix, then each run's own.
    shared_begins, own_begins = _stack(groups, len(order), [each.length for each in groups], max)
    firsts = np.array([places[each.first] for each in groups] + places[:-1], np.int64)
    sizes = np.array([places[each.end] for each in groups] + places[1:], np.int64) - firsts
    begins = np.array(shared_begins + own_begins, np.int64)
    ends = np.array([each.length for each in groups] + [ENDLESS] * len(order), np.int64)
    own = slice(len(groups), None)
    keys = np.append(ends[: len(groups)], runs.lengths[order]) - begins

    narrow = sizes <= widths.narrow.tokens
    width, budget, least = np.array(widths)[narrow.astype(np.intp)].T
    tiles = -(-sizes // width)
    totals = np.bincount(narrow, tiles * keys, 2).astype(np.int64)[narrow.astype(np.intp)]
    splits = np.minimum(keys * budget // totals.clip(min=1), keys // least).clip(1, MAX_SPLITS)
    before_shared, before_own = _stack(groups, len(order), splits[: len(groups)].tolist(), add)
    parts_before = np.array(before_shared + before_own, np.int64)
    parts = parts_before[own] + splits[own]
    parts_before[own][parts == 1], parts[parts == 1] = WHOLE, 0

    # Programs take the pieces in turn, so the longest go first.
    ranked = np.lexsort((-keys // splits, narrow))
    span, number = _spread((tiles * splits)[ranked])
    span = ranked[span]
    split, tile = np.divmod(number, tiles[span])
    skipped = tile * width[span]

    table = np.zeros((1 + tokens + len(span), COLUMNS), np.int32)
    table[0, :3] = 1 + tokens, len(table) - narrow[span].sum(), len(table)
    run, offset = _spread(counts)
    ordered, by_token = runs.firsts[order][run] + offset, table[1 : 1 + tokens]
    by_token[: len(ordered), 0], by_token[ordered, 2] = ordered, parts[run]
    by_token[1:, 1] = by_token[:-1, 2].cumsum()
    table[1 + tokens :, : len(Piece._fields)].T[:] = (
        *(firsts[span] + skipped, np.minimum(sizes[span] - skipped, width[span])),
        *(begins[span], ends[span], split, splits[span], parts_before[span] + split),
    )
    return table


class _Group(NamedTuple):
    """The runs from `first` to `end` in the order, and the length of their prefix."""

    first: int
    end: int
    length: int


def _group(runs: TokenRuns) -> tuple[Integers, list[_Group]]:
    """Order the runs so that each prefix's are adjacent."""
    counts, room = runs.counts.tolist(), _MOST_SHARING
    innermost, kept = [-1] * len(counts), []
    for number, (members, length) in enumerate(runs.prefixes):
        if len(members) > 1 and (tokens := sum(map(counts.__getitem__, members))) <= room:
            room -= tokens
            kept.append((members, length))
            for member in members:
                innermost[member] = number
    order = np.argsort(innermost, kind="stable")
    places, groups = order.argsort().tolist(), []
    for members, length in kept:
        first = min(map(places.__getitem__, members))
        groups.append(_Group(first, first + len(members), length))
    return order, groups


def _stack(
    groups: list[_Group], runs: int, values: list[int], join: Callable[[int, int], int]
) -> tuple[list[int], list[int]]:
    """Return for each group, and for each run, the values of the groups around it, joined."""
    by_group, by_run = [], [0] * runs
    for (first, end, _), value in zip(groups, values, strict=True):
        by_group.append(by_run[first])
        by_run[first:end] = [join(by_run[first], value)] * (end - first)
    return by_group, by_run


def _spread(counts: Integers) -> tuple[Integers, Integers]:
    """List each (n, index) with an index below counts[n]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
