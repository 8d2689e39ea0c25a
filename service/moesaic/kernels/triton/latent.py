"""Latent attention: the cache write, and attention that reads its lengths on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.inputs import StepInputs, require_type
from moesaic.kernels.reference.latent import MOST_TOKENS
from moesaic.kernels.triton.attention import cache_indices_of
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.softmax import LOG2_E, start_softmax, update_softmax
from moesaic.kernels.triton.tiles import choose_latent_tiling, choose_prompt_tiling
from moesaic.models.spec import CacheScales

MAX_SPLITS = 128
_LEAST_SHARE = tl.constexpr(64)  # keys that are worth a split
_MERGED_AT_ONCE = tl.constexpr(16)  # splits. All of them would not fit in registers.
_MOST_TOKENS = tl.constexpr(MOST_TOKENS)
_LOG2_E = tl.constexpr(LOG2_E)
_HEADS_AT_ONCE = 16


@triton.jit
def rotate_pairs(
    target, source, real, angles, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, divisor=None
):
    pairs = tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
    inside = real & (pairs < PAIRS)
    cos = tl.load(angles + pairs, pairs < PAIRS)
    sin = tl.load(angles + PAIRS + pairs, pairs < PAIRS)
    lows = source + (2 * pairs if INTERLEAVED else pairs)
    low = tl.load(lows, inside).to(tl.float32)
    high = tl.load(lows + (1 if INTERLEAVED else PAIRS), inside).to(tl.float32)
    if divisor is not None:
        low, high = low / divisor, high / divisor
    tl.store(target + pairs, low * cos - high * sin, inside)
    tl.store(target + PAIRS + pairs, high * cos + low * sin, inside)


@overlapping
@triton.jit
def _cache_latents(
    query,
    cache,
    raw_query,
    raw_latent,
    gain,
    positions,
    cache_indices,
    rotary,
    eps,
    cache_scale,
    QUERY_STRIDE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    RANK: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_H: tl.constexpr,
):
    """Cache a token's latent in its first program, and rotate some query heads in each other."""
    wait_for_earlier()
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    angles = rotary + tl.load(positions + token) * 2 * PAIRS
    cache_index = tl.load(cache_indices + token)
    if part > 0:
        heads = (part - 1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        raw = raw_query + token * QUERY_STRIDE + heads * (PLAIN + 2 * PAIRS)
        done = query + (token * HEADS + heads) * (PLAIN + 2 * PAIRS)
        plain = tl.arange(0, triton.next_power_of_2(PLAIN))[None, :]
        copied = (heads < HEADS) & (plain < PLAIN)
        tl.store(done + plain, tl.load(raw + plain, copied), copied)
        if PAIRS > 0:
            rotate_pairs(done + PLAIN, raw + PLAIN, heads < HEADS, angles, PAIRS, INTERLEAVED)
    elif cache_index >= 0:
        source = raw_latent + token * LATENT_STRIDE
        target = cache + cache_index * (RANK + 2 * PAIRS)
        columns = tl.arange(0, triton.next_power_of_2(RANK))
        x = tl.load(source + columns, columns < RANK, 0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x) / RANK + eps) * tl.load(gain + columns, columns < RANK)
        tl.store(target + columns, x if cache_scale is None else x / cache_scale, columns < RANK)
        if PAIRS > 0:
            real, turning = tl.full((1, 1), 1, tl.int1), source + RANK
            rotate_pairs(target + RANK, turning, real, angles, PAIRS, INTERLEAVED, cache_scale)


def cache_latents(
    query: Tensor,
    cache: Tensor,
    raw_query: Tensor,
    raw_latent: Tensor,
    gain: Tensor,
    inputs: StepInputs,
    rotary: Tensor,
    interleaved: bool,
    eps: float,
    scales: CacheScales | None = None,
) -> None:
    (tokens, heads, head_dim), rotary_dim = query.shape, rotary.shape[1]
    places = inputs.positions, inputs.cache_indices, rotary
    _cache_latents[(tokens, 1 + triton.cdiv(heads, _HEADS_AT_ONCE))](
        *(query, cache, raw_query, raw_latent, gain, *places, eps, scales and scales.keys),
        *(raw_query.stride(0), raw_latent.stride(0), heads, head_dim - rotary_dim, len(gain)),
        *(rotary_dim // 2, interleaved, _HEADS_AT_ONCE),
    )


@triton.jit
def _indices_read(keys, end, pages, chosen, FIRST_KEY: tl.constexpr):
    if chosen is None:
        indices = cache_indices_of(keys + FIRST_KEY, pages, keys < end)
    else:
        indices = tl.load(chosen + keys, keys < end, 0)
    return indices


@triton.jit
def fold_latents(
    q,
    q_rotated,
    source,
    chosen,
    span,
    limits,
    scale,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Return the softmax and the weighted sum of a span of keys. A query's end at its limit."""
    cache, pages = source
    begin, seen_by_all, end = span
    columns = tl.arange(0, q.shape[1])[None, :]
    turning = tl.arange(0, max(triton.next_power_of_2(ROTARY), 16))[None, :]
    softmax = start_softmax(q.shape[0])
    weighted = tl.zeros(q.shape, tl.float32)
    # Cache indices are read a round ahead. A wait for them would also wait for latents in flight.
    keys = begin + tl.arange(0, BLOCK_K)
    ahead = _indices_read(keys, end, pages, chosen, FIRST_KEY)
    for start in range(begin, end, BLOCK_K):
        keys = start + tl.arange(0, BLOCK_K)
        seen, indices = keys < end, ahead
        ahead = _indices_read(keys + BLOCK_K, end, pages, chosen, FIRST_KEY)
        cached = cache + indices.to(tl.int64)[:, None] * (RANK + ROTARY)
        latents = tl.load(cached + columns, seen[:, None] & (columns < RANK), 0.0).to(q.dtype)
        if ROTARY > 0:
            turned = tl.load(cached + RANK + turning, seen[:, None] & (turning < ROTARY), 0.0)
        scores = tl.dot(q, tl.trans(latents), input_precision="ieee")
        if ROTARY > 0:
            # If one product fed another directly, both halves of the warps would repeat it.
            turned = tl.dot(q_rotated, tl.trans(turned.to(q.dtype)), input_precision="ieee")
            scores = scores * scale + turned * scale
        else:
            scores *= scale
        if start + BLOCK_K > seen_by_all:
            scores = tl.where(keys[None, :] < limits, scores, -float("inf"))
        softmax, weights, decay = update_softmax(softmax, scores)
        weighted = tl.dot(weights.to(q.dtype), latents, weighted * decay, input_precision="ieee")
    return softmax, weighted


@triton.jit
def _share_out(
    part, key_counts, tokens, budget, most_keys, FIRST_KEY: tl.constexpr, SPLITS: tl.constexpr
):
    """Split the tokens into about `budget` parts, by their keys, so that a long one holds none up.

    Return a part's token, that token's keys, its first part and its number of parts.
    """
    every = tl.arange(0, _MOST_TOKENS)
    counts = tl.load(key_counts + every, every < tokens, 0) - FIRST_KEY
    counts = tl.minimum(tl.maximum(counts, 0), most_keys).to(tl.int32)
    fair = (counts.to(tl.int64) * budget // tl.maximum(tl.sum(counts), 1)).to(tl.int32)
    fair = tl.minimum(fair, tl.cdiv(counts, _LEAST_SHARE))
    splits = tl.where(every < tokens, tl.minimum(tl.maximum(fair, 1), SPLITS), 0)
    earlier = tl.cumsum(splits, 0) <= part
    token = tl.sum(earlier.to(tl.int32))
    count = tl.sum(tl.where(every == token, counts, 0))
    own = tl.sum(tl.where(every == token, splits, 0))
    return token, count, tl.sum(tl.where(earlier, splits, 0)), own


@overlapping
@triton.jit(
    do_not_specialize=["tokens", "budget"],
    do_not_specialize_on_alignment=["token_rows", "key_counts"],
)
def _attend_latents(
    out,
    parts,
    log_sums,
    spans,
    absorbed,
    rotated,
    cache,
    page_table,
    table_stride,
    token_rows,
    key_counts,
    chosen,
    scale,
    tokens,
    budget,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTATED_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Attend for some of one token's heads, over one split of its keys."""
    wait_for_earlier()
    GROUPS: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    part, most_keys = tl.program_id(0) // GROUPS, 2**30 if chosen is None else TOP_K
    token, count, first, splits = _share_out(
        part, key_counts, tokens, budget, most_keys, FIRST_KEY, SPLITS
    )
    if token >= tokens:
        return
    if tl.program_id(0) == first * GROUPS:
        tl.store(spans + 2 * token, first)
        tl.store(spans + 2 * token + 1, splits)
    token, split = token.to(tl.int64), part - first
    members = tl.program_id(0) % GROUPS * BLOCK_H + tl.arange(0, BLOCK_H)
    heads, real = token * HEADS + members, members < HEADS
    columns = tl.arange(0, max(triton.next_power_of_2(RANK), 16))[None, :]
    turning = tl.arange(0, max(triton.next_power_of_2(ROTARY), 16))[None, :]
    inside = real[:, None] & (columns < RANK)
    q = tl.load(absorbed + heads[:, None] * RANK + columns, inside, 0.0)
    q_rotated = None
    if ROTARY > 0:
        rotated += heads[:, None] * ROTATED_STRIDE + turning
        q_rotated = tl.load(rotated, real[:, None] & (turning < ROTARY), 0.0)
    pages = page_table + tl.load(token_rows + token) * table_stride
    if chosen is not None:
        chosen += token * TOP_K
    share = tl.cdiv(tl.cdiv(count, splits), BLOCK_K) * BLOCK_K
    end = tl.minimum(count, (split + 1) * share)
    source, span = (cache, pages), (split * share, end, end)
    softmax, weighted = fold_latents(
        q, q_rotated, source, chosen, span, end, scale, RANK, ROTARY, FIRST_KEY, BLOCK_K
    )
    peak, total = softmax
    total = tl.maximum(total, 1.0)  # 0 if there were no keys
    weighted /= total[:, None]
    if splits == 1:
        tl.store(out + heads[:, None] * RANK + columns, weighted, inside)
    else:
        tl.store(parts + (part * HEADS + members)[:, None] * RANK + columns, weighted, inside)
        tl.store(log_sums + part * HEADS + members, peak + tl.log2(total), real)


@overlapping
@triton.jit
def _merge(out, parts, log_sums, spans, RANK: tl.constexpr, SPLITS: tl.constexpr):
    wait_for_earlier()
    head, token, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    first, splits = tl.load(spans + 2 * token), tl.load(spans + 2 * token + 1)
    if splits > 1:
        every, columns = tl.arange(0, SPLITS), tl.arange(0, triton.next_power_of_2(RANK))
        logs = tl.load(log_sums + (first + every) * heads + head, every < splits, -1e30)
        peak, merged = tl.max(logs), tl.zeros(columns.shape, tl.float32)
        for start in range(0, splits, _MERGED_AT_ONCE):
            some = start + tl.arange(0, _MERGED_AT_ONCE)[:, None]
            at, present = (first + some) * heads + head, some < splits
            x = tl.load(parts + at * RANK + columns, present & (columns < RANK), 0.0)
            merged += tl.sum(x * tl.exp2(tl.load(log_sums + at, present, -1e30) - peak), 0)
        merged /= tl.sum(tl.exp2(logs - peak))
        tl.store(out + (token * heads + head) * RANK + columns, merged, columns < RANK)


def latent_attention(
    out: Tensor,
    absorbed: Tensor,
    rotated: Tensor,
    cache: Tensor,
    page_table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    chosen: Tensor | None,
    scale: float,
    first_key: int = 0,
) -> None:
    require_type(torch.int64, token_rows=token_rows, key_counts=key_counts)
    require_type(torch.int32, page_table=page_table, chosen=chosen)
    tokens, heads, rank = out.shape
    assert tokens <= MOST_TOKENS
    tiling = choose_latent_tiling(heads, out)
    groups = triton.cdiv(heads, tiling.heads)
    budget = max(tiling.programs // groups, 1)
    most_parts = min(budget + tokens, tokens * MAX_SPLITS)
    parts = out.new_empty((most_parts, heads, rank), dtype=torch.float32)
    results = (out, parts, parts.new_empty((most_parts, heads)), page_table.new_empty((tokens, 2)))
    rows = (page_table, page_table.stride(0), token_rows, key_counts)
    top_k = 0 if chosen is None else chosen.shape[1]
    _attend_latents[(most_parts * groups,)](
        *(*results, absorbed, rotated, cache, *rows, chosen, scale * LOG2_E, tokens, budget),
        *(heads, rank, rotated.shape[2], rotated.stride(1), top_k),
        *(first_key, tiling.heads, tiling.keys, MAX_SPLITS),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    merge_splits(*results)


def merge_splits(out: Tensor, parts: Tensor, log_sums: Tensor, spans: Tensor) -> None:
    """Join the parts of each token that has several. `spans` has its first, and their number."""
    tokens, heads, rank = out.shape
    _merge[(heads, tokens)](out, parts, log_sums, spans, rank, MAX_SPLITS)


@triton.jit
def _fold_expanded(sums, q, keys, values, strides, span, limits, scale, KEYS: tl.constexpr):
    """Add a span of keys to the running sums. Without `limits`, every query sees them all."""
    softmax, weighted = sums
    begin, end = span
    for start in range(begin, end, KEYS):
        positions = start + tl.arange(0, KEYS)
        rows = positions if limits is None else tl.minimum(positions, end - 1)
        k = tl.load(keys + rows[:, None] * strides[0])
        v = tl.load(values + rows[:, None] * strides[1])
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if limits is not None:
            scores = tl.where(positions[None, :] < limits[:, None], scores, -float("inf"))
        softmax, weights, decay = update_softmax(softmax, scores, scale)
        weighted = tl.dot(weights.to(q.dtype), v, weighted * decay, input_precision="ieee")
    return softmax, weighted


@triton.jit(do_not_specialize=["tokens", "length", "before"])
def _attend_expanded(
    out,
    log_sums,
    query,
    keys,
    values,
    tokens,
    length,
    before,
    scale,
    query_stride,
    value_head_stride,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Attend for some queries of one head. The first sees `before` keys and one more, or all."""
    head = tl.program_id(0) % HEADS
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS * QUERIES  # late ones go first
    places = first + tl.arange(0, QUERIES)
    rows, real = places.to(tl.int64)[:, None], (places < tokens)[:, None]
    columns = tl.arange(0, max(triton.next_power_of_2(D), 16))[None, :]
    results = tl.arange(0, max(triton.next_power_of_2(DV), 16))[None, :]
    q = tl.load(query + rows * query_stride + head * D + columns, real & (columns < D), 0.0)
    keys += head * D + columns % D  # spare columns meet zeros, or are not stored
    values += head * value_head_stride + results % DV
    strides = HEADS * D, HEADS * value_head_stride
    sums = start_softmax(QUERIES), tl.zeros((QUERIES, results.shape[1]), tl.float32)
    plain = tl.minimum(before + first, length) // KEYS * KEYS
    end, limits = (
        tl.minimum(before + first + QUERIES, length),
        tl.minimum(before + places + 1, length),
    )
    sums = _fold_expanded(sums, q, keys, values, strides, (0, plain), None, scale, KEYS)
    sums = _fold_expanded(sums, q, keys, values, strides, (plain, end), limits, scale, KEYS)
    softmax, weighted = sums
    peak, total = softmax
    at = rows * HEADS + head
    tl.store(out + at * DV + results, weighted / total[:, None], real & (results < DV))
    tl.store(log_sums + at, ((peak + tl.log2(total)) / _LOG2_E)[:, None], real)


def expanded_attention(
    out: Tensor,
    log_sums: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    causal: bool,
) -> None:
    (tokens, heads, head_dim), length, value_dim = query.shape, len(keys), out.shape[2]
    tiling = choose_prompt_tiling(query if head_dim >= value_dim else out)
    _attend_expanded[(triton.cdiv(tokens, tiling.queries) * heads,)](
        *(
            out,
            log_sums,
            query,
            keys,
            values,
            tokens,
            length,
            length - tokens if causal else length,
        ),
        *(scale * LOG2_E, query.stride(0), values.stride(1)),
        *(heads, head_dim, value_dim, tiling.queries, tiling.keys),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
