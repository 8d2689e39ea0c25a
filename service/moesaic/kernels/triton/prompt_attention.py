"""Causal attention for the prefill rows, in tiles of many tokens. It needs no plan."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import KvCache, StepInputs
from moesaic.kernels.triton.attention import cache_indices_of, factors
from moesaic.kernels.triton.softmax import softmax_of_sinks, start_softmax, update_softmax
from moesaic.kernels.triton.tiles import choose_prompt_tiling

_ROWS_AT_ONCE = tl.constexpr(256)


@triton.jit
def _row_of(tile, query_ends, query_lens, first, rows, TOKENS: tl.constexpr):
    """Return a tile's row. Row n's tiles start at n + its first token // TOKENS, gaps allowed."""
    found = 0
    for start in range(0, rows, _ROWS_AT_ONCE):
        n = start + tl.arange(0, _ROWS_AT_ONCE)
        ends, lens = tl.load(query_ends + n, n < rows), tl.load(query_lens + n, n < rows)
        begun = n + (ends - lens - first).to(tl.int32) // TOKENS <= tile
        found += tl.sum(((n < rows) & begun).to(tl.int32))
    return found - 1


@triton.jit
def fold_keys(
    sums,
    q,
    cache,
    pages,
    span,
    limits,
    scale,
    STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
):
    """Add a span of keys to the running sums. `limits` has each query's own key, and its end."""
    softmax, weighted = sums
    keys, values = cache
    begin, end = span
    # Cache indices are read a round ahead. A wait for them would also wait for keys in flight.
    ahead = cache_indices_of(begin + tl.arange(0, KEYS), pages, begin + tl.arange(0, KEYS) < end)
    for start in range(begin, end, KEYS):
        positions = start + tl.arange(0, KEYS)
        at = ahead.to(tl.int64)[:, None] * STRIDE
        ahead = cache_indices_of(positions + KEYS, pages, positions + KEYS < end)
        if limits is None:
            k, v = tl.load(keys + at), tl.load(values + at)
        else:
            there = (positions < end)[:, None]
            k, v = tl.load(keys + at, there, 0.0), tl.load(values + at, there, 0.0)
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        if limits is not None:
            seen = positions[None, :] < limits[1][:, None]
            if WINDOW is not None:
                seen &= positions[None, :] > limits[0][:, None] - WINDOW
            scores = tl.where(seen, scores, -float("inf"))
        softmax, weights, decay = update_softmax(softmax, scores, scale)
        weighted *= decay
        weighted = tl.dot(weights.to(q.dtype), v.to(q.dtype), weighted, input_precision="ieee")
    return softmax, weighted


@triton.jit(do_not_specialize=["first", "rows"])
def _attend_prompts(
    out,
    query,
    keys,
    values,
    sinks,
    page_table,
    table_stride,
    query_ends,
    query_lens,
    seq_lens,
    image_ends,
    first,
    rows,
    scale,
    value_scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
):
    """Attend for some tokens of a row, in all heads that share a KV head. Late tokens go first."""
    TOKENS: tl.constexpr = QUERIES // GROUP
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    number = _row_of(tile, query_ends + first, query_lens + first, first, rows, TOKENS)
    row = first + number
    length = tl.load(query_lens + row).to(tl.int32)
    first_token = tl.load(query_ends + row).to(tl.int32) - length - first
    skipped = (tile - number - first_token // TOKENS) * TOKENS
    if skipped >= length:
        return

    count = tl.minimum(length - skipped, TOKENS)
    before = tl.load(seq_lens + row).to(tl.int32) - length + skipped
    lanes, columns = tl.arange(0, QUERIES), tl.arange(0, max(triton.next_power_of_2(D), 16))
    tokens = (first_token + skipped + lanes // GROUP).to(tl.int64)
    at = ((tokens * KV_HEADS + kv_head) * GROUP + lanes % GROUP)[:, None] * D + columns[None, :]
    inside = (lanes // GROUP < count)[:, None] & (columns < D)[None, :]
    q = tl.load(query + at, inside, 0.0)
    own = kv_head * D + (columns % D)[None, :]  # spare columns meet zeros, and are not stored
    cache, pages = (keys + own, values + own), page_table + row.to(tl.int64) * table_stride
    softmax = start_softmax(QUERIES)
    if sinks is not None:
        softmax = softmax_of_sinks(sinks, kv_head * GROUP + lanes % GROUP, lanes >= 0)
    sums = softmax, tl.zeros(q.shape, tl.float32)
    STRIDE: tl.constexpr = KV_HEADS * D
    places, text_end = before + lanes // GROUP, before + count
    limits, end = (places, places + 1), text_end
    if image_ends is not None:
        ahead = tl.load(image_ends + first + tokens, lanes // GROUP < count, 0).to(tl.int32)
        limits, end = (places, tl.maximum(places + 1, ahead)), tl.maximum(end, tl.max(ahead))
    # All these queries see the whole rounds of keys from `plain` to `rest`, which need no mask.
    plain, rest = 0, before // KEYS * KEYS
    if WINDOW is not None and WINDOW <= 2 * KEYS:  # so few rounds do best in one loop, all masked
        rest = tl.maximum(before + 1 - WINDOW, 0)
    elif WINDOW is not None:
        begin = tl.maximum(before + 1 - WINDOW, 0)
        last_begin = tl.maximum(text_end - WINDOW, 0)
        plain = tl.minimum(begin + tl.cdiv(last_begin - begin, KEYS) * KEYS, end)
        rest = plain + tl.maximum(before - plain, 0) // KEYS * KEYS
        sums = fold_keys(sums, q, cache, pages, (begin, plain), limits, scale, STRIDE, KEYS, WINDOW)
    if WINDOW is None or WINDOW > 2 * KEYS:
        sums = fold_keys(sums, q, cache, pages, (plain, rest), None, scale, STRIDE, KEYS, WINDOW)
    sums = fold_keys(sums, q, cache, pages, (rest, end), limits, scale, STRIDE, KEYS, WINDOW)
    softmax, weighted = sums
    if value_scale is not None:
        weighted *= value_scale
    tl.store(out + at, weighted / softmax[1][:, None], inside)


def prompt_attention(
    out: Tensor,
    query: Tensor,
    cache: KvCache,
    inputs: StepInputs,
    first: int,
    scale: float,
    window: int | None = None,
    whole_images: bool = False,
) -> None:
    (tokens, heads, head_dim), kv_heads = query.shape, cache.keys.shape[2]
    group, rows, table = heads // kv_heads, inputs.seq_lens.shape[0] - first, inputs.page_table
    tiling = choose_prompt_tiling(query)
    queries = max(tiling.queries, 1 << (group - 1).bit_length())
    _attend_prompts[((tokens // (queries // group) + rows) * kv_heads,)](
        *(out, query, *cache[:3], table, table.stride(0)),
        *(inputs.query_ends, inputs.query_lens, inputs.seq_lens),
        *(inputs.image_ends if whole_images else None, first, rows, *factors(cache, scale)),
        *(kv_heads, group, head_dim, queries, tiling.keys, window),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@triton.jit
def _gather(
    out_keys,
    out_values,
    keys,
    values,
    moves,
    key_scale,
    value_scale,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    move = moves + 3 * tl.program_id(0)
    source = tl.load(move).to(tl.int64) * PAGE * WIDTH
    target = tl.load(move + 1).to(tl.int64) * WIDTH
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tl.load(move + 2) * WIDTH
    k, v = tl.load(keys + source + at, inside), tl.load(values + source + at, inside)
    tl.store(out_keys + target + at, k.to(tl.float32) * key_scale, inside)
    tl.store(out_values + target + at, v.to(tl.float32) * value_scale, inside)


def gather_pages(out: Tensor, cache: KvCache, moves: Tensor) -> None:
    width, block = out.shape[2] * out.shape[3], 4096
    _gather[(len(moves), triton.cdiv(PAGE_SIZE * width, block))](
        *out, *cache[:2], moves, *(cache.scales or (1.0, 1.0)), width, PAGE_SIZE, block
    )
