"""Sparse attention's indexer. Its launches do not depend on the lengths, so they fit a graph."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import StepInputs, require_type
from moesaic.kernels.tile_plan import Tiles, Widths
from moesaic.kernels.triton.attention import cache_indices_of
from moesaic.kernels.triton.latent import rotate_pairs
from moesaic.kernels.triton.pieces import launches, open_piece, widths_of
from moesaic.kernels.triton.tiles import choose_indexer_tilings

_PROGRAMS = 528  # that score: four an SM on Hopper
_SHORTLISTING = 132  # programs: one an SM. At 0, one program selects from a whole context.
_SELECTED_AT_ONCE = 4096
_PAGE = tl.constexpr(PAGE_SIZE)


class _Shortlist(NamedTuple):
    """The best keys of each run of a context, in their order. Both are [tokens, runs, top_k]."""

    scores: Tensor
    numbers: Tensor


@triton.jit
def _turn(
    target,
    source,
    angles,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    """Copy one token's heads, with their first columns rotated."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    target, source = target + heads * D, source + heads * D
    columns = tl.arange(0, triton.next_power_of_2(D))[None, :]
    plain = (heads < HEADS) & (columns >= 2 * PAIRS) & (columns < D)
    tl.store(target + columns, tl.load(source + columns, plain).to(tl.float32), plain)
    rotate_pairs(target, source, heads < HEADS, angles, PAIRS, INTERLEAVED)


@triton.jit
def _cache_index_keys(
    queries,
    keys,
    raw_query,
    raw_key,
    positions,
    cache_indices,
    rotary,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    angles = rotary + tl.load(positions + token) * 2 * PAIRS
    cache_index, first = tl.load(cache_indices + token), token * HEADS * D
    if tl.program_id(1) == 0:
        _turn(queries + first, raw_query + first, angles, HEADS, D, PAIRS, INTERLEAVED)
    elif cache_index >= 0:
        _turn(keys + cache_index * D, raw_key + token * D, angles, 1, D, PAIRS, INTERLEAVED)


def cache_index_keys(
    queries: Tensor,
    keys: Tensor,
    raw_query: Tensor,
    raw_key: Tensor,
    inputs: StepInputs,
    rotary: Tensor,
    interleaved: bool,
) -> None:
    tokens, heads, head_dim = queries.shape
    places = (inputs.positions, inputs.cache_indices, rotary)
    sizes = (heads, head_dim, rotary.shape[1] // 2, interleaved)
    _cache_index_keys[(tokens, 2)](queries, keys, raw_query, raw_key, *places, *sizes)


@triton.jit
def _entries_seen(key_count, ENTRIES: tl.constexpr):
    """ENTRIES is a page's. A count below 0 stays as it is."""
    count = tl.load(key_count).to(tl.int32)
    return tl.minimum(count, count // (_PAGE // ENTRIES))


@triton.jit(do_not_specialize_on_alignment=["head_weights", "token_rows", "key_counts"])
def _score_keys(
    scores,
    scores_stride,
    queries,
    head_weights,
    keys,
    page_table,
    table_stride,
    token_rows,
    key_counts,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    TOP_K: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    count = _entries_seen(key_counts + token, ENTRIES) - FIRST_KEY
    if count <= TOP_K:  # all will be chosen
        return
    heads = tl.arange(0, max(triton.next_power_of_2(HEADS), 16))[None, :]
    columns = tl.arange(0, max(triton.next_power_of_2(D), 16))
    inside = (heads < HEADS) & (columns < D)[:, None]
    q = tl.load(queries + (token * HEADS + heads) * D + columns[:, None], inside, 0.0)
    weights = tl.load(head_weights + token * HEADS + heads, heads < HEADS, 0.0).to(tl.float32)
    pages = page_table + tl.load(token_rows + token) * table_stride
    for start in range(tl.program_id(1) * BLOCK, count, tl.num_programs(1) * BLOCK):
        indices = start + tl.arange(0, BLOCK)
        seen = indices < count
        cached = cache_indices_of(indices + FIRST_KEY, pages, seen, ENTRIES).to(tl.int64)
        at = cached[:, None] * D + columns[None, :]
        k = tl.load(keys + at, seen[:, None] & (columns < D)[None, :], 0.0).to(q.dtype)
        products = tl.maximum(tl.dot(k, q, input_precision="ieee"), 0.0)
        tl.store(scores + token * scores_stride + indices, tl.sum(products * weights, 1), seen)


@triton.jit(
    do_not_specialize=["first", "last"],
    do_not_specialize_on_alignment=["head_weights", "token_rows", "key_counts"],
)
def _score_tiles(
    scores,
    scores_stride,
    queries,
    head_weights,
    keys,
    page_table,
    table_stride,
    token_rows,
    key_counts,
    table,
    first,
    last,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    TOP_K: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    ENTRIES: tl.constexpr,
    NARROW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Score pieces in turn, for the plan's tokens from `first` to `last`."""
    LANES: tl.constexpr = max(triton.next_power_of_2(HEADS), 16)
    TOKENS: tl.constexpr = QUERIES // LANES
    RATIO: tl.constexpr = _PAGE // ENTRIES
    number, pieces_end = tl.load(table + NARROW) + tl.program_id(0), tl.load(table + NARROW + 1)
    plan, members, among = (table, token_rows, key_counts), tl.arange(0, TOKENS), (first, last)
    while number < pieces_end:
        tokens, real, counts, row, span, _part = open_piece(
            plan, number, pieces_end, members, KEYS, FIRST_KEY, None, among, RATIO
        )
        begin, end = span[0], span[2]
        if tl.max(counts) - FIRST_KEY > TOP_K:  # or all will be chosen
            heads, columns = tl.arange(0, LANES), tl.arange(0, max(triton.next_power_of_2(D), 16))
            lanes = tl.reshape(tokens[:, None] * HEADS + heads[None, :], (QUERIES,))[None, :]
            used = tl.reshape(real[:, None] & (heads < HEADS)[None, :], (QUERIES,))[None, :]
            q = tl.load(queries + lanes * D + columns[:, None], used & (columns < D)[:, None], 0.0)
            weights = tl.load(head_weights + lanes, used, 0.0).to(tl.float32)
            pages, own = page_table + row * table_stride, scores + tokens * scores_stride
            positions = begin + tl.arange(0, KEYS)
            ahead = cache_indices_of(positions, pages, positions < end, ENTRIES)
            for start in range(begin, end, KEYS):
                positions = start + tl.arange(0, KEYS)
                at = ahead.to(tl.int64)[:, None] * D + columns[None, :]
                ahead = cache_indices_of(positions + KEYS, pages, positions + KEYS < end, ENTRIES)
                k = tl.load(keys + at, (positions < end)[:, None] & (columns < D)[None, :], 0.0)
                products = tl.maximum(tl.dot(k.to(q.dtype), q, input_precision="ieee"), 0.0)
                sums = tl.sum(tl.reshape(products * weights, (KEYS, TOKENS, LANES)), 2)
                seen = positions[:, None] < tl.minimum(counts, end)[None, :]
                tl.store(own[None, :] + positions[:, None] - FIRST_KEY, sums, seen)
        number += tl.num_programs(0)


@triton.jit
def _as_ordered_bits(scores, inside):
    """Return integers below 2**32 that sort as the scores do."""
    bits = tl.load(scores, inside, 0.0).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) + 2**31


@triton.jit
def _as_listed(numbers, pages, inside, ENTRIES: tl.constexpr, BY_NUMBER: tl.constexpr):
    return numbers if BY_NUMBER else cache_indices_of(numbers, pages, inside, ENTRIES)


@triton.jit
def _lowest_chosen(scores, count, wanted, BLOCK: tl.constexpr):
    """Find the lowest of the best scores a byte at a time. Return it, and how many of it count."""
    offsets, bins = tl.arange(0, BLOCK), tl.arange(0, 256)
    lowest, ties_wanted = tl.zeros((), tl.int64), tl.zeros((), tl.int32) + wanted
    for byte in range(4):
        tally = tl.zeros((256,), tl.int32)
        for start in range(0, count, BLOCK):
            seen = start + offsets < count
            leading = _as_ordered_bits(scores + start + offsets, seen) >> (24 - 8 * byte)
            tally += tl.histogram(
                (leading & 255).to(tl.int32), 256, seen & (leading >> 8 == lowest)
            )
        digit = tl.max(tl.where(tl.cumsum(tally, 0, reverse=True) >= ties_wanted, bins, 0))
        ties_wanted -= tl.sum(tl.where(bins > digit, tally, 0))
        lowest = lowest * 256 + digit
    return lowest, ties_wanted


@triton.jit
def _reaching(scores, indices, count, lowest, ties_wanted):
    """Return which of these keys are chosen, their places among those, and the number of ties."""
    ordered = _as_ordered_bits(scores + indices, indices < count)
    ties = ((indices < count) & (ordered == lowest)).to(tl.int32)
    taken = tl.where(ties == 1, tl.cumsum(ties, 0) <= ties_wanted, ordered > lowest)
    taken &= indices < count
    return taken, tl.cumsum(taken.to(tl.int32), 0) - 1, tl.sum(ties)


@triton.jit
def _run_length(count, runs, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """Return the keys of a run, so that it is about as long as the shortlist. All means none."""
    even = tl.sqrt(tl.maximum(count, 1).to(tl.float32) * TOP_K).to(tl.int32)
    run = tl.cdiv(tl.maximum(even, tl.cdiv(count, runs)), BLOCK) * BLOCK
    return tl.where(2 * run < count, run, count)


@triton.jit(do_not_specialize_on_alignment=["key_counts"])
def _shortlist_keys(
    shortlist,
    scores,
    scores_stride,
    key_counts,
    TOP_K: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """List the best of one run of a long context, since one program would be slow over it all."""
    token, part, runs = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    whole = _entries_seen(key_counts + token, ENTRIES) - FIRST_KEY
    run = _run_length(whole, runs, TOP_K, BLOCK)
    count = tl.minimum(whole - part * run, run)
    if (run == whole) | (count <= 0):
        return
    scores += token * scores_stride + part * run
    lowest, ties_wanted = _lowest_chosen(scores, count, tl.minimum(count, TOP_K), BLOCK)
    listed = (token * runs + part) * TOP_K
    for start in range(0, count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        taken, places, ties = _reaching(scores, indices, count, lowest, ties_wanted)
        tl.store(shortlist.scores + listed + places, tl.load(scores + indices, taken), taken)
        tl.store(shortlist.numbers + listed + places, part * run + indices, taken)
        ties_wanted -= ties
        listed += tl.sum(taken.to(tl.int32))


@triton.jit(do_not_specialize=["runs"], do_not_specialize_on_alignment=["token_rows", "key_counts"])
def _select_keys(
    chosen,
    shortlist,
    runs,
    scores,
    scores_stride,
    page_table,
    table_stride,
    token_rows,
    key_counts,
    TOP_K: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    ENTRIES: tl.constexpr,
    BY_NUMBER: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """List the keys that reach the lowest chosen score, from the shortlist if there is one."""
    token = tl.program_id(0).to(tl.int64)
    count = _entries_seen(key_counts + token, ENTRIES) - FIRST_KEY
    if count < -FIRST_KEY:
        return
    pages = page_table + tl.load(token_rows + token) * table_stride
    chosen, scores = chosen + token * TOP_K, scores + token * scores_stride
    offsets = tl.arange(0, BLOCK)
    if count <= TOP_K:
        for start in range(0, TOP_K, BLOCK):
            first = start + offsets
            every = _as_listed(first + FIRST_KEY, pages, first < count, ENTRIES, BY_NUMBER)
            tl.store(chosen + first, tl.where(first < count, every, -1), first < TOP_K)
        return

    run = _run_length(count, runs, TOP_K, BLOCK)
    shortlisted = run < count
    if shortlisted:
        whole = (count - 1) // run
        count = whole * TOP_K + tl.minimum(count - whole * run, TOP_K)
        scores = shortlist.scores + token * runs * TOP_K
    lowest, ties_wanted = _lowest_chosen(scores, count, TOP_K, BLOCK)
    listed = 0
    for start in range(0, count, BLOCK):
        indices = start + offsets
        taken, places, ties = _reaching(scores, indices, count, lowest, ties_wanted)
        if shortlisted:
            indices = tl.load(shortlist.numbers + token * runs * TOP_K + indices, taken, 0)
        cached = _as_listed(indices + FIRST_KEY, pages, taken, ENTRIES, BY_NUMBER)
        tl.store(chosen + listed + places, cached, taken)
        ties_wanted -= ties
        listed += tl.sum(taken.to(tl.int32))


def indexer_widths(queries: Tensor) -> Widths | None:
    tilings = choose_indexer_tilings(queries)
    widths = widths_of(tilings, tilings.narrow.queries)
    # Nothing is merged, so any round of keys is worth a piece.
    return widths and Widths._make(each._replace(least_keys=64) for each in widths)


def choose_keys(
    chosen: Tensor,
    scores: Tensor,
    queries: Tensor,
    head_weights: Tensor,
    keys: Tensor,
    page_table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    first_key: int = 0,
    by_number: bool = False,
    tiles: Tiles | None = None,
    first_token: int = 0,
) -> None:
    require_type(torch.int64, token_rows=token_rows, key_counts=key_counts)
    require_type(torch.int32, page_table=page_table, chosen=chosen)
    (tokens, heads, head_dim), top_k, block = queries.shape, chosen.shape[1], 64
    rows = (page_table, page_table.stride(0), token_rows, key_counts)
    scoring = (scores, scores.stride(0), queries, head_weights, keys, *rows)
    sizes = (heads, head_dim, top_k, first_key, keys.shape[1])
    if tiles is None:
        splits = min(triton.cdiv(_PROGRAMS, tokens), triton.cdiv(scores.shape[1], block))
        _score_keys[(tokens, splits)](*scoring, *sizes, block)
    else:
        among = (tiles.table, first_token, first_token + tokens)
        for tiling, options in launches(tiles, choose_indexer_tilings(queries), among[2]):
            _score_tiles[(tiling.programs,)](*scoring, *among, *sizes, **options)
    runs = min(_SHORTLISTING // tokens, triton.cdiv(scores.shape[1], _SELECTED_AT_ONCE))
    runs, seen = runs if runs > 2 else 1, (top_k, first_key, keys.shape[1])
    size = (tokens, runs, top_k) if runs > 1 else (1,)
    shortlist = _Shortlist(scores.new_empty(size), chosen.new_empty(size))
    if runs > 1:
        _shortlist_keys[(tokens, runs)](
            *(shortlist, scores, scores.stride(0), key_counts, *seen, _SELECTED_AT_ONCE),
            num_warps=16,
        )
    _select_keys[(tokens,)](
        *(chosen, shortlist, runs, scores, scores.stride(0), *rows),
        *(*seen, by_number, _SELECTED_AT_ONCE),
        num_warps=16,
    )
