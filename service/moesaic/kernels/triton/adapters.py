"""Low-rank updates in two launches: one shrinks a tile's rows by A, and one expands them by B.

A tile reads its adapter once for all its rows, and only as much of it as its rank. A dense layer's
tiles stand before the step begins, so both kernels fetch their factors while the product runs.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.adapters import NO_ADAPTER
from moesaic.kernels import adapter_inputs
from moesaic.kernels.adapter_inputs import LARGE_TILE, NO_ROW, SMALL_TILE, Factors
from moesaic.kernels.triton.activation import activated
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.models.spec import Activation

_A_OFFSET, _B_OFFSET = tl.constexpr(adapter_inputs.A_OFFSET), tl.constexpr(adapter_inputs.B_OFFSET)
_STRIDE, _A_ROWS = tl.constexpr(adapter_inputs.EXPERT_STRIDE), tl.constexpr(adapter_inputs.A_ROWS)
_SEGMENTS = tl.constexpr(adapter_inputs.SEGMENTS)
_ALIGNMENT = tl.constexpr(adapter_inputs.ALIGNMENT)
_NO_ADAPTER, _NO_ROW = tl.constexpr(NO_ADAPTER), tl.constexpr(NO_ROW)
_RANKS = tl.constexpr(16)  # that are expanded at once
_PROGRAMS = 512  # the depth is split until there are this many


class Blocks(NamedTuple):
    rows: int
    ranks: int
    depth: int
    columns: int
    splits: int  # at most


_FEW, _MANY = Blocks(SMALL_TILE, 16, 256, 256, 16), Blocks(LARGE_TILE, 64, 64, 128, 4)


class Problem(NamedTuple):
    inputs: int
    outputs: int
    most_rows: int
    experts: int
    sharing: int  # adjacent rows with the same input
    tile_size: int
    table_stride: int
    late: bool  # the tiles are made within the step


@triton.jit
def _find(tiles, table, P: tl.constexpr, B: tl.constexpr):
    """Return this program's rows, whether they have an adapter, its entry, and their expert."""
    tiles += tl.program_id(0) * (1 + P.tile_size)
    places = tl.arange(0, B.rows)
    group, rows = tl.load(tiles), tl.load(tiles + 1 + places, places < P.tile_size, -1)
    own = tl.maximum(group, 0)
    return rows.to(tl.int64), group >= 0, table + own // P.experts * P.table_stride, own % P.experts


@triton.jit
def _start_of(entry, expert, FACTOR: tl.constexpr):
    return tl.multiple_of(tl.load(entry + FACTOR) + expert * tl.load(entry + _STRIDE), _ALIGNMENT)


@overlapping
@triton.jit(do_not_specialize=["count"])
def _shrink(
    low, x, values, table, tiles, count, X_STRIDE: tl.constexpr, P: tl.constexpr, B: tl.constexpr
):
    if P.late:
        wait_for_earlier()
    rows, adapted, entry, expert = _find(tiles, table, P, B)
    height, split = tl.load(entry + _A_ROWS, adapted, 0), tl.program_id(1)
    ranks, depth = tl.program_id(2) * B.ranks + tl.arange(0, B.ranks), tl.arange(0, B.depth)
    a = values + _start_of(entry, expert, _A_OFFSET) + ranks[None, :] * P.inputs + depth[:, None]
    wanted, real, first = (ranks < height)[None, :], (rows >= 0)[:, None], split * B.depth
    ahead = tl.load(a + first, wanted & (first + depth < P.inputs)[:, None], 0.0)
    if not P.late:
        wait_for_earlier()
    if tl.program_id(2) * B.ranks < height:
        own = x + (rows // P.sharing)[:, None] * X_STRIDE + depth[None, :]
        inputs = tl.load(own + first, real & (first + depth < P.inputs)[None, :], 0.0)
        sums = tl.dot(inputs, ahead, input_precision="ieee")
        splits = tl.num_programs(1)
        for block in range(split + splits, (P.inputs + B.depth - 1) // B.depth, splits):
            inside = block * B.depth + depth < P.inputs
            left = tl.load(own + block * B.depth, real & inside[None, :], 0.0)
            right = tl.load(a + block * B.depth, wanted & inside[:, None], 0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        at = (split * count + rows)[:, None] * P.most_rows + ranks[None, :]
        tl.store(low + at, sums, real & wanted)


@triton.jit
def _fetch(b, start, rank, inside, P: tl.constexpr):
    ranks = start + tl.arange(0, _RANKS)[:, None]
    return tl.load(b + ranks * P.outputs, (ranks < rank) & inside, 0.0)


@triton.jit
def _open(b, entry, segment, adapted, inside, P: tl.constexpr):
    """Return what `_update` needs of a segment, with the first rows of its B on their way."""
    entry += _SEGMENTS + 2 * segment
    first, rank = tl.load(entry).to(tl.int32), tl.load(entry + 1, adapted, 0).to(tl.int32)
    return b, first, rank, _fetch(b, 0, rank, inside, P)


@triton.jit
def _shrunk(source, first, left, B: tl.constexpr):
    """Add up the splits' sums, always in the same order."""
    low, real, splits, split_stride = source
    ranks = tl.arange(0, _RANKS)[None, :]
    ROWS: tl.constexpr = B.rows
    SPLITS: tl.constexpr = B.splits
    total = tl.zeros((ROWS, _RANKS), tl.float32)
    for split in tl.static_range(SPLITS):
        wanted = real & (ranks < left) & (split < splits)
        total += tl.load(low + split * split_stride + first + ranks, wanted, 0.0)
    return total


@triton.jit
def _update(segment, source, inside, P: tl.constexpr, B: tl.constexpr):
    b, first, rank, ahead = segment
    sums = tl.dot(_shrunk(source, first, rank, B).to(ahead.dtype), ahead, input_precision="ieee")
    for start in tl.range(_RANKS, rank, _RANKS, num_stages=1):
        low = _shrunk(source, first + start, rank - start, B).to(ahead.dtype)
        sums = tl.dot(low, _fetch(b, start, rank, inside, P), sums, input_precision="ieee")
    return sums


@triton.jit
def _locate(EDGES: tl.constexpr, B: tl.constexpr):
    """Return this program's segment, its first column, and the segment's end."""
    left, segment, first, end = tl.program_id(1), 0, 0, 0
    for n in tl.static_range(len(EDGES) - 1):
        segment = tl.where(left >= 0, n, segment)
        first = tl.where(left >= 0, EDGES[n] + left * B.columns, first)
        end = tl.where(left >= 0, EDGES[n + 1], end)
        left -= (EDGES[n + 1] - EDGES[n] + B.columns - 1) // B.columns
    return segment, first, end


@overlapping
@triton.jit(do_not_specialize=["count", "splits"])
def _expand(
    out,
    product,
    low,
    shares,
    values,
    table,
    tiles,
    count,
    splits,
    OUT_STRIDE: tl.constexpr,
    PRODUCT_STRIDE: tl.constexpr,
    EDGES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    P: tl.constexpr,
    B: tl.constexpr,
):
    if P.late:
        wait_for_earlier()
    rows, adapted, entry, expert = _find(tiles, table, P, B)
    index, first, end = _locate(EDGES, B)
    columns = first + tl.arange(0, B.columns)[None, :]
    inside, real = columns < end, (rows >= 0)[:, None]
    b = values + _start_of(entry, expert, _B_OFFSET) + columns
    segment = _open(b, entry, index, adapted, inside, P)
    if GATED:
        of_up = _open(b + P.outputs // 2, entry, 1, adapted, inside, P)
    if not P.late:
        wait_for_earlier()
    if (segment[2] > 0) if ACTIVATION is None else (tl.max(rows) >= 0):
        own = product + rows[:, None] * PRODUCT_STRIDE + columns
        result = tl.load(own, real & inside, 0.0).to(tl.float32)
        up = result
        if GATED:
            up = tl.load(own + P.outputs // 2, real & inside, 0.0).to(tl.float32)
        source = (low + rows[:, None] * P.most_rows, real, splits, count * P.most_rows)
        update = _update(segment, source, inside, P, B)
        if shares is not None:
            update *= tl.load(shares + rows[:, None], real, 0.0)
        result += update
        if GATED:
            up += _update(of_up, source, inside, P, B)
        if ACTIVATION is not None:
            result = activated(result, up, ACTIVATION)
        tl.store(out + rows[:, None] * OUT_STRIDE + columns, result, real & inside)


def add_updates(
    out: Tensor,
    product: Tensor,
    x: Tensor,
    tiles: Tensor,
    factors: Factors,
    activation: Activation | None = None,
    shares: Tensor | None = None,
) -> None:
    (values, table, edges, most_rows, experts), count = factors, len(out)
    size, inputs, gated = tiles.shape[1] - 1, x.shape[1], bool(activation and activation.gated)
    blocks = _FEW if size <= _FEW.rows else _MANY
    blocks = blocks._replace(ranks=min(blocks.ranks, max(triton.next_power_of_2(most_rows), 16)))
    sizes = inputs, edges[-1], most_rows, experts or 1, count // len(x), size, table.stride(0)
    problem = Problem(*sizes, late=experts is not None)
    splits = min(triton.cdiv(_PROGRAMS, len(tiles)), triton.cdiv(inputs, blocks.depth))
    splits = min(splits, blocks.splits)
    low = x.new_empty((splits, count, most_rows), dtype=torch.float32)
    _shrink[len(tiles), splits, triton.cdiv(most_rows, blocks.ranks)](
        low, x, values, table, tiles, count, x.stride(0), problem, blocks
    )
    edges = edges[:2] if gated else edges
    blocks = blocks._replace(columns=blocks.columns // (1 + gated))
    column_tiles = sum(triton.cdiv(end - start, blocks.columns) for start, end in pairwise(edges))
    _expand[len(tiles), column_tiles](
        *(out, product, low, shares, values, table, tiles, count, splits),
        *(out.stride(0), product.stride(0), edges, activation, gated, problem, blocks),
    )


@overlapping
@triton.jit(do_not_specialize=["tokens"])
def _mark(bits, slots, tokens, TOP_K: tl.constexpr, MASK: tl.constexpr, BLOCK: tl.constexpr):
    wait_for_earlier()
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    high = tl.load(bits + token * TOP_K, token < tokens, 0) & (-1 - MASK)
    marks = tl.load(slots + token, token < tokens, 0) + 1
    tl.store(bits + token * TOP_K, high | marks, token < tokens)


def mark_routes(weights: Tensor, slots: Tensor, mask: int) -> None:
    tokens, top_k = weights.shape
    _mark[(triton.cdiv(tokens, 256),)](weights.view(torch.int32), slots, tokens, top_k, mask, 256)


@overlapping
@triton.jit(do_not_specialize=["pairs"])
def _tile_pairs(
    tiles,
    expert_ids,
    bits,
    held,
    pairs,
    TOP_K: tl.constexpr,
    MASK: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    wait_for_earlier()
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(expert_ids + pair, pair < pairs, -1)
    slot = (tl.load(bits + pair // TOP_K * TOP_K, expert >= 0, 0) & MASK) - 1
    own = expert if held is None else tl.load(held + expert, expert >= 0, 0)
    group = tl.where(slot < 0, _NO_ADAPTER, slot * EXPERTS + own)
    tl.store(tiles + 2 * pair, tl.where(expert < 0, _NO_ROW, group), pair < pairs)
    tl.store(tiles + 2 * pair + 1, tl.where(expert < 0, -1, pair), pair < pairs)


def tile_pairs(
    tiles: Tensor, expert_ids: Tensor, weights: Tensor, held: Tensor | None, mask: int, experts: int
) -> None:
    bits, pairs = weights.view(torch.int32), len(tiles)
    _tile_pairs[(triton.cdiv(pairs, 256),)](
        tiles, expert_ids, bits, held, pairs, weights.shape[1], mask, experts, 256
    )
