"""Which bytes of a whole page each rank holds, so that shards of any two sizes can swap pages."""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.models.spec import AttentionSpec, ModelSpec, Part, RecurrentSpec
from moesaic.runner.copier import Copier
from moesaic.runner.model_drafters import BlockDrafter, EagleDrafter
from moesaic.runner.runner import Runner

Indices = NDArray[np.int64]


class Heads(NamedTuple):
    """A run of heads, which ranks divide. What every rank holds whole counts as one head."""

    total: int
    nbytes: int  # of each


class Piece(NamedTuple):
    """One tensor's part of a page: so many rows, such as tokens, that each have these runs."""

    rows: int
    runs: tuple[Heads, ...]


class Gather(NamedTuple):
    """How to make a rank's page from the joined pages of some ranks of another shard."""

    ranks: Sequence[int]
    page_bytes: int  # on each of those
    unit: int  # bytes
    units: Indices | None  # None if the one rank's page is the same


def pieces_of(runner: Runner, copier: Copier) -> list[list[Piece]]:
    """Describe each pool's pages, in a way that is the same for every layout."""
    split = {tensor.data_ptr(): piece for tensor, piece in _split_tensors(runner)}
    pieces = [
        [split.get(part.data_ptr(), Piece(1, (Heads(1, part.shape[1]),))) for part in pool.parts]
        for pool in copier.pools
    ]
    for own, pool in zip(pieces, copier.pools, strict=True):
        for (rows, runs), part in zip(own, pool.parts, strict=True):
            row = sum(len(runner.model.part.key_heads(total)) * nbytes for total, nbytes in runs)
            if rows * row != part.shape[1]:  # others would read it at the wrong places
                raise StartupError("With prefill groups, a shard's ranks must split heads evenly.")
    return pieces


def _split_tensors(runner: Runner) -> Iterator[tuple[Tensor, Piece]]:
    spec: ModelSpec = runner.model.spec

    def by_head(pages: Tensor, op: AttentionSpec) -> tuple[Tensor, Piece]:
        return pages, Piece(pages.shape[1], (Heads(op.kv_heads, pages[0, 0, 0].nbytes),))

    for each in spec.running_sublayers:
        if isinstance(op := each.op, AttentionSpec) and op.reads_layer is None:
            stored = runner.caches.keys_and_values[each.layer].stored(each.layer)
            yield from (by_head(pages, op) for pages in stored)
        elif isinstance(op, RecurrentSpec):
            matrices, recent, *_ = runner.caches.recurrent[each.layer].of_layer[each.layer]
            yield matrices, Piece(1, (Heads(op.value_heads, matrices[0, 0].nbytes),))
            keys = Heads(op.key_heads, op.key_dim * recent.itemsize)
            values = Heads(op.value_heads, op.value_dim * recent.itemsize)
            yield recent, Piece(recent.shape[1], (keys, keys, values))
    if spec.drafter and isinstance(runner.drafter, EagleDrafter | BlockDrafter):
        yield from (by_head(pages, spec.drafter.attentions[0]) for pages in runner.drafter.pages)


def gather(pieces: Sequence[Piece], own: Part, their_tp: int) -> Gather:
    """Plan to read few ranks. Where several hold the same, different readers take turns."""
    unit = gcd(*(run.nbytes for piece in pieces for run in piece.runs))
    wanted = _units(pieces, own, unit)
    held = [_units(pieces, Part(layout=Layout(their_tp), rank=n), unit) for n in range(their_tp)]
    size, units = len(held[0]), np.full(len(wanted), -1, np.int64)
    ranks: list[int] = []
    places = [np.searchsorted(each, wanted).clip(max=size - 1) for each in held]
    has = [each[at] == wanted for each, at in zip(held, places, strict=True)]
    turns = [(own.rank + n) % their_tp for n in range(their_tp)]
    while (missing := units < 0).any():
        rank = max(turns, key=lambda n: np.count_nonzero(has[n] & missing))
        units[has[rank]] = len(ranks) * size + places[rank][has[rank]]
        ranks.append(rank)
    same = len(ranks) == 1 and len(wanted) == size
    return Gather(ranks, size * unit, unit, None if same else units)


def _units(pieces: Sequence[Piece], part: Part, unit: int) -> Indices:
    """Return where each unit of a rank's page lies in the whole page. They ascend."""
    found, start = [], 0
    for rows, runs in pieces:
        row, width = [], 0
        for total, nbytes in runs:
            heads, size = part.key_heads(total), nbytes // unit
            row.append(np.arange(width + heads.start * size, width + heads.stop * size))
            width += total * size
        found.append((start + width * np.arange(rows)[:, None] + np.concatenate(row)).ravel())
        start += rows * width
    return np.concatenate(found)
