"""Compressed attention: its cache writes, and its compressors."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.compressed_inputs import IndexQueries, Paged, Pooling, index_size
from moesaic.kernels.triton.attention import cache_indices_of
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier

_PAGE = tl.constexpr(PAGE_SIZE)
_POOLED_AT_ONCE = 16  # tokens


@triton.jit
def _angles(rotary, position, D: tl.constexpr, PAIRS: tl.constexpr):
    """Return a cosine and a sine for each pair of a head. All but the last PAIRS stand still."""
    pairs = tl.arange(0, D // 2)[None, :] - (D // 2 - PAIRS)
    angles = rotary + position * 2 * PAIRS + pairs
    return tl.load(angles, pairs >= 0, 1.0), tl.load(angles + PAIRS, pairs >= 0, 0.0)


@triton.jit
def _turn(x, cos, sin):
    """Rotate the neighbours of each row, which is a whole head."""
    low, high = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    return tl.join(low * cos - high * sin, high * cos + low * sin).reshape(x.shape)


@triton.jit
def turn_in_place(ends, real, rotary, position, sign, PAIRS: tl.constexpr):
    """Rotate the last columns of some heads. `ends` is a column of pointers past each."""
    TAIL: tl.constexpr = triton.next_power_of_2(2 * PAIRS)
    tails = ends - TAIL + tl.arange(0, TAIL)[None, :]
    cos, sin = _angles(rotary, position, TAIL, PAIRS)
    tl.store(tails, _turn(tl.load(tails, real, 0.0).to(tl.float32), cos, sin * sign), real)


@triton.jit
def _write_key(target, x, gain, rotary, position, eps, D: tl.constexpr, PAIRS: tl.constexpr):
    columns = tl.arange(0, D)[None, :]
    x *= tl.rsqrt(tl.sum(x * x) / D + eps) * tl.load(gain + columns).to(tl.float32)
    cos, sin = _angles(rotary, position, D, PAIRS)
    tl.store(target + columns, _turn(x, cos, sin))


@overlapping
@triton.jit
def _cache_shared_keys(
    keys,
    key_indices,
    sources,
    source_indices,
    indexing,
    asked,
    key,
    gain,
    pooled,
    positions,
    rotary,
    eps,
    HEADS: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    SOURCES: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    INDEX_D: tl.constexpr,
):
    """A token has a program for its key, its queries, its sources and the indexer."""
    wait_for_earlier()
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, own = tl.load(positions + token), token * (SOURCES + INDEX_HEADS)
    if part == 0:
        index = tl.load(key_indices + token)
        if index >= 0:
            x = tl.load(key + token * KEY_STRIDE + tl.arange(0, D)[None, :]).to(tl.float32)
            _write_key(keys + index * D, x, gain, rotary, position, eps, D, PAIRS)
    ASKED: tl.constexpr = HEADS * D + INDEX_HEADS * INDEX_D
    if asked is not None and part == 1:
        members = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
        ends = asked + token * ASKED + (members + 1) * D
        turn_in_place(ends, members < HEADS, rotary, position, 1, PAIRS)
    if sources is not None and part == 2:
        index, columns = (
            tl.load(source_indices + token),
            tl.arange(0, triton.next_power_of_2(SOURCES)),
        )
        inside = (columns < SOURCES) & (index >= 0)
        tl.store(
            sources + index * SOURCES + columns, tl.load(pooled + own + columns, inside), inside
        )
    if indexing is not None and part == 3:
        heads = tl.arange(0, triton.next_power_of_2(INDEX_HEADS))
        real, at = heads < INDEX_HEADS, heads[:, None] * INDEX_D + tl.arange(0, INDEX_D)[None, :]
        weights = tl.load(pooled + own + SOURCES + heads, real)
        tl.store(indexing.head_weights + token * INDEX_HEADS + heads, weights, real)
        raw = tl.load(asked + token * ASKED + HEADS * D + at, real[:, None], 0.0)
        cos, sin = _angles(rotary, position, INDEX_D, PAIRS)
        queries = indexing.queries + token * INDEX_HEADS * INDEX_D
        tl.store(queries + at, _turn(raw.to(tl.float32), cos, sin), real[:, None])


def cache_shared_keys(
    keys: Paged,
    sources: Paged | None,
    indexing: IndexQueries | None,
    asked: Tensor | None,
    key: Tensor,
    gain: Tensor,
    pooled: Tensor | None,
    rotary: Tensor,
    eps: float,
) -> None:
    inputs, width = keys.inputs, sources.pages.shape[2] if sources else 0
    given = (sources.pages, sources.inputs.cache_indices) if sources else (None, None)
    heads = 0 if asked is None else (asked.shape[1] - index_size(indexing)) // len(gain)
    index_shape = indexing.queries.shape[1:] if indexing else (0, 0)
    _cache_shared_keys[(len(key), 1 + bool(heads) + bool(width) + bool(indexing))](
        *(keys.pages, inputs.cache_indices, *given, indexing, asked, key, gain, pooled),
        *(inputs.positions, rotary, eps, heads, key.stride(0), len(gain)),
        *(rotary.shape[1] // 2, width, *index_shape),
    )


@overlapping
@triton.jit
def _compress(
    entries,
    cache_indices,
    sources,
    page_table,
    table_stride,
    token_rows,
    key_counts,
    bias,
    gain,
    rotary,
    eps,
    SOURCES: tl.constexpr,
    FIRST: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    wait_for_earlier()
    token, columns = tl.program_id(0), tl.arange(0, D)[None, :]
    count = tl.load(key_counts + token).to(tl.int32)
    if (count == 0) | (count % RATIO != 0):
        return
    SPAN: tl.constexpr = RATIO * WIDTH // D
    pages = page_table + tl.load(token_rows + token) * table_stride
    peak = tl.full((D,), -1e30, tl.float32)
    total, weighted = tl.zeros((D,), tl.float32), tl.zeros((D,), tl.float32)
    for start in range(0, SPAN, BLOCK):
        ages = start + tl.arange(0, BLOCK)
        places, own = count - SPAN + ages, (ages // RATIO * D)[:, None] + columns
        indices = cache_indices_of(places, pages, places >= 0).to(tl.int64)
        at, exists = sources + indices[:, None] * SOURCES + FIRST + own, (places >= 0)[:, None]
        values, gates = tl.load(at, exists, 0.0), tl.load(at + WIDTH, exists, -float("inf"))
        gates = gates.to(tl.float32) + tl.load(bias + (ages % RATIO)[:, None] * WIDTH + own)
        new_peak = tl.maximum(peak, tl.max(gates, 0))
        weights, decay = tl.exp(gates - new_peak[None, :]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 0)
        weighted = weighted * decay + tl.sum(weights * values.to(tl.float32), 0)
        peak = new_peak
    target = entries + tl.load(cache_indices + token) // (_PAGE // ENTRIES) * D
    _write_key(target, (weighted / total)[None, :], gain, rotary, count - RATIO, eps, D, PAIRS)


def compress(entries: Paged, sources: Paged, pooling: Pooling, rotary: Tensor, eps: float) -> None:
    (ratio, width), size = pooling.bias.shape, len(pooling.gain)
    inputs, table = entries.inputs, sources.inputs.page_table
    _compress[(len(inputs.key_counts),)](
        *(entries.pages, inputs.cache_indices, sources.pages, table, table.stride(0)),
        *(inputs.token_rows, inputs.key_counts, pooling.bias, pooling.gain, rotary, eps),
        *(sources.pages.shape[2], pooling.first, ratio, width, size, rotary.shape[1] // 2),
        *(entries.pages.shape[1], min(ratio * width // size, _POOLED_AT_ONCE)),
        num_warps=8 if ratio > _POOLED_AT_ONCE else 4,
    )


@overlapping
@triton.jit(do_not_specialize=["delay"])
def _shelve(
    entries,
    cache_indices,
    newest,
    page_table,
    table_stride,
    token_rows,
    key_counts,
    delay,
    RATIO: tl.constexpr,
    D: tl.constexpr,
):
    wait_for_earlier()
    token, columns = tl.program_id(0), tl.arange(0, D)
    count = tl.load(key_counts + token).to(tl.int32) - delay
    if (count > 0) & (count % RATIO == 0):
        pages = page_table + tl.load(token_rows + token) * table_stride
        entry = tl.load(newest + tl.load(pages + count // _PAGE - 1).to(tl.int64) * D + columns)
        tl.store(entries + tl.load(cache_indices + token) // _PAGE * D + columns, entry)


def shelve_entries(entries: Paged, newest: Paged, ratio: int, turn: int) -> None:
    inputs, table = entries.inputs, newest.inputs.page_table
    _shelve[(len(inputs.key_counts),)](
        *(entries.pages, inputs.cache_indices, newest.pages, table, table.stride(0)),
        *(inputs.token_rows, inputs.key_counts, turn * PAGE_SIZE, ratio, newest.pages.shape[2]),
        num_warps=1,
    )
