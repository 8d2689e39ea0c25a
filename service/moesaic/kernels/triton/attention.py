"""Rotary embedding with the cache write, and attention that reads its lengths on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import PLAIN_VALUES, KvCache, Rotary, StepInputs, ValueOptions
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.softmax import LOG2_E, softmax_of_sinks, start_softmax, update_softmax
from moesaic.kernels.triton.tiles import choose_attention_tiling

_PAGE = tl.constexpr(PAGE_SIZE)
MAX_SPLITS = 128
_MERGED_COLUMNS = 32  # by one program
# Up to this, a token's queries, keys and values each get a program. More take too long to start.
_FEW_TOKENS = 512
_UNSCALED = None, None


@triton.jit
def move_heads(
    target,
    source,
    cos,
    sin,
    gain,
    eps,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    NORMED: tl.constexpr = False,
    divisor=None,
):
    """Copy one token's heads: normed if NORMED or by a gain, and with PAIRS pairs rotated."""
    HALF: tl.constexpr = D // 2
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    in_half = columns < HALF
    inside = (heads < HEADS) & in_half
    lows, highs = columns, columns + HALF
    if PAIRS < HALF:  # the columns that do not turn are paired too, with an angle of 0
        lows = tl.where(columns < PAIRS, columns, columns + PAIRS)
        highs = tl.where(columns < PAIRS, columns + PAIRS, highs)
    low = tl.load(source + heads * D + lows, inside, 0.0).to(tl.float32)
    high = tl.load(source + heads * D + highs, inside, 0.0).to(tl.float32)
    if gain is not None or NORMED:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / D + eps)
        low *= inverse if gain is None else inverse * tl.load(gain + lows, in_half).to(tl.float32)
        high *= inverse if gain is None else inverse * tl.load(gain + highs, in_half).to(tl.float32)
    if cos is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    if divisor is not None:
        low, high = low / divisor, high / divisor
    tl.store(target + heads * D + lows, low, inside)
    tl.store(target + heads * D + highs, high, inside)


@overlapping
@triton.jit
def _rotate_and_cache(
    query,
    keys,
    values,
    qkv,
    positions,
    cache_indices,
    rotary,
    query_gain,
    key_gain,
    eps,
    key_scale,
    value_scale,
    axis_stride,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT_PAIRS: tl.constexpr,
    WIDTH_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PROPORTIONAL: tl.constexpr,
    NORM_VALUES: tl.constexpr,
    KEYS_AS_VALUES: tl.constexpr,
    ONLY_QUERIES: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    source = qkv + token * WIDTH
    pairs = tl.arange(0, triton.next_power_of_2(D // 2))[None, :]
    if HEIGHT_PAIRS + WIDTH_PAIRS > 0:  # M-RoPE
        if INTERLEAVED:  # the height's are pairs 1, 4, 7, … and the width's 2, 5, 8, …
            spatial = pairs < 3 * tl.where(pairs % 3 == 1, HEIGHT_PAIRS, WIDTH_PAIRS)
            axis = tl.where(spatial, pairs % 3, 0)
        else:
            spatial = pairs >= PAIRS - WIDTH_PAIRS - HEIGHT_PAIRS
            axis = tl.where(pairs >= PAIRS - WIDTH_PAIRS, 2, spatial.to(tl.int32))
        position = tl.load(positions + axis * axis_stride + token)
    else:
        position = tl.load(positions + token)
    angles = rotary + position * 2 * PAIRS + pairs
    cos, sin = tl.load(angles, pairs < PAIRS, 1.0), tl.load(angles + PAIRS, pairs < PAIRS, 0.0)
    at = tl.load(cache_indices + token) * KV_HEADS * D
    TURNED: tl.constexpr = D // 2 if PROPORTIONAL else PAIRS  # if so, the rest by an angle of 0
    wait_for_earlier()
    part, parts = tl.program_id(1), tl.num_programs(1)  # a lone program does all three
    if part == 0:
        move_heads(query + token * HEADS * D, source, cos, sin, query_gain, eps, HEADS, D, TURNED)
    if ONLY_QUERIES:
        return
    if (at >= 0) & (part == 1 % parts):
        key = source + HEADS * D
        move_heads(keys + at, key, cos, sin, key_gain, eps, KV_HEADS, D, TURNED, False, key_scale)
    if (at >= 0) & (part == 2 % parts):
        value = source + (HEADS if KEYS_AS_VALUES else HEADS + KV_HEADS) * D
        move_heads(
            values + at, value, None, None, None, eps, KV_HEADS, D, D // 2, NORM_VALUES, value_scale
        )


def rotate_and_cache(
    query: Tensor,
    cache: KvCache,
    qkv: Tensor,
    inputs: StepInputs,
    rotary: Rotary,
    qk_norm: Tensor | None,
    eps: float,
    values: ValueOptions = PLAIN_VALUES,
) -> None:
    tokens, heads, head_dim = query.shape
    gains = (None, None) if qk_norm is None else qk_norm.unbind()
    places = (inputs.positions, inputs.cache_indices, rotary.table)
    sizes = (inputs.positions.stride(0), qkv.shape[1], heads, cache.keys.shape[2], head_dim)
    mrope = rotary.mrope
    sections = (mrope.height, mrope.width, mrope.interleaved) if mrope else (0, 0, True)
    pairs = (rotary.table.shape[1] // 2, *sections, rotary.proportional, *values)
    parts = 3 if tokens <= _FEW_TOKENS and not values.cached else 1
    _rotate_and_cache[(tokens, parts)](
        query,
        *cache[:2],
        qkv,
        *places,
        gains[0],
        gains[-1],
        eps,
        *(cache.scales or _UNSCALED),
        *sizes,
        *pairs,
    )


@triton.jit
def cache_indices_of(positions, pages, inside, ENTRIES: tl.constexpr = _PAGE):
    indices = tl.load(pages + positions // ENTRIES, inside, 0) * ENTRIES + positions % ENTRIES
    return tl.multiple_of(indices, 1)  # or Triton 3.6 takes each for a page's first, and aligned


@triton.jit
def _keys_seen(count, WINDOW: tl.constexpr):
    """Return the position of the first key that a token sees, and how many it sees."""
    first = 0
    if WINDOW is not None:
        first = tl.maximum(count - WINDOW, 0)
    return first, count - first


@triton.jit
def _cut(count, splits, BLOCK_K: tl.constexpr):
    """Return the keys of each split, and how many splits have any. The first always counts."""
    share = tl.maximum(tl.cdiv(tl.cdiv(count, splits), BLOCK_K), 1) * BLOCK_K
    return share, tl.maximum(tl.cdiv(count, share), 1)


@overlapping
@triton.jit(do_not_specialize_on_alignment=["token_rows", "key_counts"])
def _attend(
    out,
    log_sums,
    query,
    keys,
    values,
    sinks,
    page_table,
    table_stride,
    token_rows,
    key_counts,
    scale,
    value_scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    WINDOW: tl.constexpr,
):
    """Attend for one token's heads that share a KV head, over one split of its keys."""
    token, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    members, columns = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)[None, :]
    heads = (token * KV_HEADS + kv_head) * GROUP + members
    inside = (members < GROUP)[:, None] & (columns < D)
    pages = page_table + tl.load(token_rows + token) * table_stride
    first, count = _keys_seen(tl.load(key_counts + token).to(tl.int32), WINDOW)
    share, used = _cut(count, splits, BLOCK_K)
    end = first + tl.minimum(count, (split + 1) * share)
    begin = first + split * share
    # Cache indices are read a round ahead. A wait for them would also wait for keys in flight.
    positions = begin + tl.arange(0, BLOCK_K)
    ahead = cache_indices_of(positions, pages, positions < end)
    softmax = start_softmax(BLOCK_G)
    if sinks is not None:  # they count in the first split
        softmax = softmax_of_sinks(
            sinks, kv_head * GROUP + members, (members < GROUP) & (split == 0)
        )
    wait_for_earlier()
    if split >= used:
        return

    q = tl.load(query + heads[:, None] * D + columns, inside, 0.0)
    weighted = tl.zeros((BLOCK_G, BLOCK_D), tl.float32)
    for start in range(begin, end, BLOCK_K):
        positions = start + tl.arange(0, BLOCK_K)
        seen = positions < end
        if FIRST_KEY > 0:
            seen &= positions >= FIRST_KEY
        at = (ahead.to(tl.int64)[:, None] * KV_HEADS + kv_head) * D + columns
        ahead = cache_indices_of(positions + BLOCK_K, pages, positions + BLOCK_K < end)
        k = tl.load(keys + at, seen[:, None] & (columns < D), 0.0).to(q.dtype)
        v = tl.load(values + at, seen[:, None] & (columns < D), 0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        softmax, weights, decay = update_softmax(softmax, tl.where(seen[None, :], scores, -1e30))
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay, input_precision="ieee")

    peak, total = softmax
    total = tl.maximum(total, 1.0)  # 0 if there were no keys
    parts = heads * splits + split
    if value_scale is not None:
        weighted *= value_scale
    tl.store(out + parts[:, None] * D + columns, weighted / total[:, None], inside)
    if log_sums is not None:
        tl.store(log_sums + parts, peak + tl.log2(total), members < GROUP)


@overlapping
@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["key_counts"])
def _merge(
    out,
    parts,
    log_sums,
    key_counts,
    splits,
    D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WINDOW: tl.constexpr,
):
    token, indices = tl.program_id(2), tl.arange(0, SPLITS)
    head = token * tl.num_programs(1) + tl.program_id(1)
    _, count = _keys_seen(tl.load(key_counts + token).to(tl.int32), WINDOW)
    _, used = _cut(count, splits, BLOCK_K)
    at, columns = head * splits + indices, tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    wait_for_earlier()
    present = indices < used
    logs = tl.load(log_sums + at, present, -1e30)
    x = tl.load(parts + at[:, None] * D + columns, present[:, None] & (columns < D), 0.0)
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(out + head * D + columns, tl.sum(x * shares[:, None], 0) / tl.sum(shares), columns < D)


def factors(cache: KvCache, scale: float) -> tuple[float, float | None]:
    """Return what multiplies the scores, as powers of two, and what multiplies the results."""
    if cache.scales is None:
        return scale * LOG2_E, None
    return scale * LOG2_E * cache.scales.keys, cache.scales.values


def paged_attention(
    out: Tensor,
    query: Tensor,
    cache: KvCache,
    page_table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    scale: float,
    first_key: int = 0,
    window: int | None = None,
) -> None:
    tokens, heads, head_dim = query.shape
    kv_heads = cache.keys.shape[2]
    group = heads // kv_heads
    block_g, block_d = (max(16, triton.next_power_of_2(size)) for size in (group, head_dim))
    head_bytes = block_d * query.element_size()
    block_k, warps, stages, programs = choose_attention_tiling(head_bytes, window, query.device)
    most_blocks = triton.cdiv(window or page_table.shape[1] * PAGE_SIZE, block_k)
    splits = min(max(programs // (tokens * kv_heads), 1), most_blocks, MAX_SPLITS)
    parts, log_sums = out, None
    if splits > 1:
        parts = query.new_empty((tokens, heads, splits, head_dim), dtype=torch.float32)
        log_sums = parts.new_empty((tokens, heads, splits))
    _attend[(tokens, kv_heads, splits)](
        *(parts, log_sums, query, *cache[:3], page_table, page_table.stride(0)),
        *(token_rows, key_counts, *factors(cache, scale)),
        *(kv_heads, group, head_dim, block_g, block_d, block_k, first_key, window),
        num_warps=warps,
        num_stages=stages,
    )
    if splits > 1:
        most, columns = (8, block_d) if splits <= 8 else (MAX_SPLITS, _MERGED_COLUMNS)
        _merge[(triton.cdiv(head_dim, columns), heads, tokens)](
            *(out, parts, log_sums, key_counts, splits, head_dim, block_k, most, columns, window),
            num_warps=2,
        )
