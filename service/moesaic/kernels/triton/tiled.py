"""Attention by a plan of tiles, which `tile_plan.py` describes. Its launches fit a graph."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels import tile_plan
from moesaic.kernels.inputs import KvCache, require_type
from moesaic.kernels.tile_plan import Tiles, Widths, most_parts
from moesaic.kernels.triton.attention import factors
from moesaic.kernels.triton.latent import fold_latents
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.pieces import COLUMNS, launches, open_piece, widths_of
from moesaic.kernels.triton.prompt_attention import fold_keys
from moesaic.kernels.triton.softmax import LOG2_E, softmax_of_sinks, start_softmax
from moesaic.kernels.triton.tiles import choose_tiled_latent_tilings, choose_tiled_tilings

_WHOLE = tl.constexpr(tile_plan.WHOLE)
_FEW_TOKENS = 16  # these may each have a hundred parts, so many programs merge one token


@triton.jit
def _close_piece(results, table, sums, part, lanes, HEADS: tl.constexpr, D: tl.constexpr):
    """Store each lane's result, or its part. A token that sees no key gets zeros."""
    out, parts, log_sums = results
    softmax, weighted = sums
    peak, total = softmax
    tokens, heads, real, counts = lanes
    total = tl.maximum(total, 1.0)  # 0 if there were no keys
    weighted = tl.where(counts[:, None] > 0, weighted / total[:, None], 0.0)
    columns = tl.arange(0, weighted.shape[1])[None, :]
    inside = real[:, None] & (columns < D)
    if part == _WHOLE:
        tl.store(out + (tokens * HEADS + heads)[:, None] * D + columns, weighted, inside)
    else:
        at = (tl.load(table + (1 + tokens) * COLUMNS + 1) + part) * HEADS + heads
        tl.store(parts + at[:, None] * D + columns, weighted, inside)
        tl.store(log_sums + at, peak + tl.log2(total), real)


@overlapping
@triton.jit(do_not_specialize_on_alignment=["token_rows", "key_counts"])
def _attend_tiles(
    out,
    parts,
    log_sums,
    query,
    keys,
    values,
    sinks,
    page_table,
    table_stride,
    token_rows,
    key_counts,
    table,
    scale,
    value_scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    WINDOW: tl.constexpr,
    NARROW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Attend for pieces in turn, in the heads that share one KV head."""
    STRIDE: tl.constexpr = KV_HEADS * D
    kv_head = tl.program_id(0)
    number, last = tl.load(table + NARROW) + tl.program_id(1), tl.load(table + NARROW + 1)
    plan, lanes = (table, token_rows, key_counts), tl.arange(0, QUERIES)
    members, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    piece = open_piece(plan, number, last, members, KEYS, FIRST_KEY, WINDOW)
    wait_for_earlier()
    while number < last:
        tokens, real, counts, row, span, part = piece
        begin, seen_by_all, end = span
        softmax = start_softmax(QUERIES)
        if sinks is not None:  # they count in the first part
            softmax = softmax_of_sinks(sinks, heads, real & (part <= 0))
        columns = tl.arange(0, max(triton.next_power_of_2(D), 16))[None, :]
        at = (tokens * KV_HEADS * GROUP + heads)[:, None] * D + columns
        q = tl.load(query + at, (counts > 0)[:, None] & (columns < D), 0.0)
        own = kv_head * D + columns % D  # spare columns meet zeros, and are not stored
        cache, pages = (keys + own, values + own), page_table + row * table_stride
        sums = softmax, tl.zeros(q.shape, tl.float32)
        if not NARROW and WINDOW is None:  # where arithmetic counts, whole rounds need no mask
            plain = begin + tl.maximum(seen_by_all - begin, 0) // KEYS * KEYS
            sums = fold_keys(sums, q, cache, pages, (begin, plain), None, scale, STRIDE, KEYS, None)
            begin = plain
        limits = counts - 1, tl.minimum(counts, end)
        sums = fold_keys(sums, q, cache, pages, (begin, end), limits, scale, STRIDE, KEYS, WINDOW)
        if value_scale is not None:
            sums = sums[0], sums[1] * value_scale
        who = tokens, heads, real, counts
        _close_piece((out, parts, log_sums), table, sums, part, who, KV_HEADS * GROUP, D)
        number += tl.num_programs(1)
        piece = open_piece(plan, number, last, members, KEYS, FIRST_KEY, WINDOW)


@overlapping
@triton.jit(do_not_specialize_on_alignment=["token_rows", "key_counts"])
def _attend_latent_tiles(
    out,
    parts,
    log_sums,
    absorbed,
    rotated,
    cache,
    page_table,
    table_stride,
    token_rows,
    key_counts,
    table,
    scale,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTATED_STRIDE: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    NARROW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Attend for pieces in turn, in all heads."""
    first, last = tl.load(table + NARROW) + tl.program_id(0), tl.load(table + NARROW + 1)
    wait_for_earlier()
    # What is kept from piece to piece would spill from the registers.
    for number in tl.range(first, last, tl.num_programs(0), disable_licm=True):
        plan, lanes = (table, token_rows, key_counts), tl.arange(0, QUERIES)
        tokens, real, counts, row, span, part = open_piece(
            plan, number, last, lanes // HEADS, KEYS, FIRST_KEY, None
        )
        at, asks = (tokens * HEADS + lanes % HEADS)[:, None], (counts > 0)[:, None]
        columns = tl.arange(0, max(triton.next_power_of_2(RANK), 16))[None, :]
        turning = tl.arange(0, max(triton.next_power_of_2(ROTARY), 16))[None, :]
        q = tl.load(absorbed + at * RANK + columns, asks & (columns < RANK), 0.0)
        q_rotated = None
        if ROTARY > 0:
            turned = rotated + at * ROTATED_STRIDE + turning
            q_rotated = tl.load(turned, asks & (turning < ROTARY), 0.0)
        source = cache, page_table + row * table_stride
        limits = tl.minimum(counts, span[2])[:, None]
        sums = fold_latents(q, q_rotated, source, None, span, limits, scale, RANK, ROTARY, 0, KEYS)
        who = tokens, lanes % HEADS, real, counts
        _close_piece((out, parts, log_sums), table, sums, part, who, HEADS, RANK)


@overlapping
@triton.jit(do_not_specialize_on_alignment=["key_counts"])
def _merge_parts(
    out,
    parts,
    log_sums,
    table,
    key_counts,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Merge a token's parts, in some columns of some heads. Padding gets zeros."""
    token = tl.program_id(0).to(tl.int64)
    entry = table + (1 + token) * COLUMNS
    first, count = tl.load(entry + 1), tl.load(entry + 2)
    real = tl.load(key_counts + token) > 0
    wait_for_earlier()
    if real & (count == 0):
        return
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    columns = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    peak, total = tl.full((BLOCK_H, 1), -1e30, tl.float32), tl.zeros((BLOCK_H, 1), tl.float32)
    merged = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    for start in range(0, count, BLOCK_P):
        some = start + tl.arange(0, BLOCK_P)[:, None, None]
        at, present = (first + some) * HEADS + heads[None], (some < count) & (heads < HEADS)[None]
        logs = tl.load(log_sums + at, present, -float("inf"))
        x = tl.load(parts + at * D + columns[None], present & (columns < D)[None], 0.0)
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        shares, decay = tl.exp2(logs - new_peak[None]), tl.exp2(peak - new_peak)
        merged, total = merged * decay + tl.sum(x * shares, 0), total * decay + tl.sum(shares, 0)
        peak = new_peak
    target = out + (token * HEADS + heads) * D + columns
    tl.store(target, merged / tl.maximum(total, 1.0), (heads < HEADS) & (columns < D))


@contextmanager
def _merging(out: Tensor, key_counts: Tensor, tiles: Tiles) -> Iterator[tuple[Tensor, ...]]:
    """Yield the tensors that pieces write, and then merge the parts."""
    tokens, heads, width = out.shape
    parts = out.new_empty((most_parts(tiles.widths, tokens), heads, width), dtype=torch.float32)
    yield (results := (out, parts, parts.new_empty(parts.shape[:2])))
    few = tokens <= _FEW_TOKENS
    block = (128, 1, 32) if few else (8, 4, min(triton.next_power_of_2(width), 128))
    grid = tokens, triton.cdiv(heads, block[1]), triton.cdiv(width, block[2])
    _merge_parts[grid](*results, tiles.table, key_counts, heads, width, *block)


def attention_widths(query: Tensor, kv_heads: int) -> Widths | None:
    group = query.shape[1] // kv_heads
    return widths_of(choose_tiled_tilings(group, query), group, kv_heads)


def latent_widths(absorbed: Tensor) -> Widths | None:
    return widths_of(choose_tiled_latent_tilings(absorbed), absorbed.shape[1])


def tiled_attention(
    out: Tensor,
    query: Tensor,
    cache: KvCache,
    page_table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    tiles: Tiles,
    scale: float,
    first_key: int = 0,
    window: int | None = None,
) -> None:
    (tokens, heads, head_dim), kv_heads = query.shape, cache.keys.shape[2]
    rows = (page_table, page_table.stride(0), token_rows, key_counts, tiles.table)
    sizes = (kv_heads, heads // kv_heads, head_dim, first_key, window)
    tilings = choose_tiled_tilings(heads // kv_heads, query)
    with _merging(out, key_counts, tiles) as results:
        for tiling, options in launches(tiles, tilings, tokens):
            _attend_tiles[(kv_heads, max(tiling.programs // kv_heads, 1))](
                *results, query, *cache[:3], *rows, *factors(cache, scale), *sizes, **options
            )


def tiled_latent_attention(
    out: Tensor,
    absorbed: Tensor,
    rotated: Tensor,
    cache: Tensor,
    page_table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    tiles: Tiles,
    scale: float,
    first_key: int = 0,
) -> None:
    require_type(torch.int64, token_rows=token_rows, key_counts=key_counts)
    tokens, heads, rank = out.shape
    rows = (page_table, page_table.stride(0), token_rows, key_counts, tiles.table)
    sizes = (heads, rank, rotated.shape[2], rotated.stride(1), first_key)
    with _merging(out, key_counts, tiles) as results:
        for tiling, options in launches(tiles, choose_tiled_latent_tilings(out), tokens):
            _attend_latent_tiles[(tiling.programs,)](
                *results, absorbed, rotated, cache, *rows, scale * LOG2_E, *sizes, **options
            )
