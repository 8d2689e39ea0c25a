"""Attention over a window and compressed entries, in one loop. A token's heads share each read."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.compressed_inputs import CompressedCache
from moesaic.kernels.inputs import require_type
from moesaic.kernels.triton.compressed import turn_in_place
from moesaic.kernels.triton.latent import MAX_SPLITS, merge_splits
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.softmax import LOG2_E, softmax_of_sinks, update_softmax
from moesaic.kernels.triton.tiles import choose_latent_tiling
from moesaic.models.spec import CompressedSpec

_PAGE = tl.constexpr(PAGE_SIZE)
_LEAST_SHARE = 64  # keys that are worth a split


class _Source(NamedTuple):
    pages: Tensor
    table: Tensor  # a page table, or each token's list of cache indices


@triton.jit
def _locate(keys, end, seen, row, window, entries, newest, RATIO: tl.constexpr):
    """Return the cache indices of some of a token's keys: the window's, and then the entries."""
    first, recent, count, listed, shift = seen
    places, is_recent = first + keys, keys < recent
    cell = window.table + row + places // _PAGE
    if newest is not None:
        ends = (keys - recent + 1) * (RATIO // _PAGE) - 1
        older = tl.where(keys == count - 1, newest.table + ends, entries.table + ends + shift)
        cell = tl.where(is_recent, cell, older + row)
    elif entries is not None:
        cell = tl.where(is_recent, cell, entries.table + listed + keys - recent)
    found = tl.load(cell, keys < end, 0)
    return tl.multiple_of(tl.where(is_recent, found * _PAGE + places % _PAGE, found), 1)


@triton.jit
def _write(target, result, members, rotary, position, HEADS: tl.constexpr, PAIRS: tl.constexpr):
    """Turn a result back once it is stored. In registers, ptxas would serialise the products."""
    D: tl.constexpr = result.shape[1]
    heads, real = target + members[:, None] * D, members[:, None] < HEADS
    tl.store(heads + tl.arange(0, D)[None, :], result, real)
    tl.debug_barrier()
    turn_in_place(heads + D, real, rotary, position, -1, PAIRS)


@overlapping
@triton.jit(do_not_specialize=["splits", "shift"])
def _attend_compressed(
    out,
    parts,
    log_sums,
    spans,
    asked,
    window,
    entries,
    newest,
    table_stride,
    token_rows,
    key_counts,
    sinks,
    rotary,
    scale,
    eps,
    splits,
    shift,
    ASKED: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    LEAST_SHARE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Attend for some of one token's heads, over one split of its keys."""
    wait_for_earlier()
    GROUPS: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    part = tl.program_id(0) // GROUPS
    token, split = (part // splits).to(tl.int64), part % splits
    length = tl.load(key_counts + token).to(tl.int32)
    first = tl.maximum(length - WINDOW, FIRST_KEY)
    recent = tl.maximum(length - first, 0)
    count = recent
    if entries is not None:
        count += tl.minimum(length // RATIO, TOP_K or 2**30)
    share = tl.cdiv(tl.maximum(tl.cdiv(count, splits), LEAST_SHARE), BLOCK_K) * BLOCK_K
    used = tl.maximum(tl.cdiv(count, share), 1)
    if split >= used:
        return
    if (split == 0) & (tl.program_id(0) % GROUPS == 0):
        tl.store(spans + 2 * token, part)
        tl.store(spans + 2 * token + 1, used)
    members = tl.program_id(0) % GROUPS * BLOCK_H + tl.arange(0, BLOCK_H)
    real, columns = members < HEADS, tl.arange(0, D)[None, :]
    seen = first, recent, count, token * TOP_K, shift
    row, end = tl.load(token_rows + token) * table_stride, tl.minimum(count, (split + 1) * share)
    # Cache indices are read a round ahead. A wait for them would also wait for keys in flight.
    keys = split * share + tl.arange(0, BLOCK_K)
    ahead = _locate(keys, end, seen, row, window, entries, newest, RATIO)

    # The norm scales the scores. Only a query that is as it was loaded stays in shared memory.
    q = tl.load(asked + token * ASKED + members[:, None] * D + columns, real[:, None], 0.0)
    scales = scale * tl.rsqrt(tl.sum(q.to(tl.float32) * q.to(tl.float32), 1) / D + eps)
    softmax = softmax_of_sinks(sinks, members, real & (split == 0))
    weighted = tl.zeros(q.shape, tl.float32)
    for start in range(split * share, end, BLOCK_K):
        keys, indices = start + tl.arange(0, BLOCK_K), ahead
        ahead = _locate(keys + BLOCK_K, end, seen, row, window, entries, newest, RATIO)
        offsets = indices.to(tl.int64) * D
        cached = window.pages + offsets
        if entries is not None:
            cached = tl.where(keys < recent, cached, entries.pages + offsets)
        if newest is not None:
            is_newest = (keys == count - 1) & (keys >= recent)
            cached = tl.where(is_newest, newest.pages + offsets, cached)
        k = tl.load(cached[:, None] + columns, (keys < end)[:, None], 0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scales[:, None]
        # If one product fed another directly, Triton would repeat it in both halves of the warps.
        if start + BLOCK_K > end:
            scores = tl.where((keys < end)[None, :], scores, -float("inf"))
        softmax, weights, decay = update_softmax(softmax, scores)
        weighted = tl.dot(weights.to(q.dtype), k, weighted * decay, input_precision="ieee")

    peak, total = softmax
    total = tl.maximum(total, 1.0)  # 0 for the heads that pad a tile
    result, position = weighted / total[:, None], tl.maximum(length - 1, 0)
    if used == 1:
        _write(out + token * HEADS * D, result, members, rotary, position, HEADS, PAIRS)
    else:
        _write(parts + part * HEADS * D, result, members, rotary, position, HEADS, PAIRS)
        tl.store(log_sums + part * HEADS + members, peak + tl.log2(total), real)


def compressed_attention(
    out: Tensor,
    asked: Tensor,
    cache: CompressedCache,
    chosen: Tensor | None,
    sinks: Tensor,
    rotary: Tensor,
    spec: CompressedSpec,
    eps: float,
    first_key: int = 0,
) -> None:
    (tokens, heads, size), inputs = out.shape, cache.keys.inputs
    require_type(torch.int64, token_rows=inputs.token_rows, key_counts=inputs.key_counts)
    window, entries, newest = (
        each and _Source(each.pages, each.inputs.page_table)
        for each in (cache.keys, cache.entries, cache.newest)
    )
    top_k, most_keys = 0 if chosen is None else chosen.shape[1], spec.window
    if entries is not None:
        most_keys += top_k or entries.table.shape[1] * PAGE_SIZE // spec.ratio
        entries = entries if chosen is None else entries._replace(table=chosen)
    tiling = choose_latent_tiling(heads, out)
    groups = triton.cdiv(heads, tiling.heads)
    splits = min(tiling.programs // (groups * tokens), triton.cdiv(most_keys, _LEAST_SHARE))
    splits = min(max(splits, 1), MAX_SPLITS)
    parts = out.new_empty((tokens * splits if splits > 1 else 1, heads, size), dtype=torch.float32)
    results = out, parts, parts.new_empty(parts.shape[:2]), inputs.page_table.new_empty((tokens, 2))
    _attend_compressed[(tokens * splits * groups,)](
        *(*results, asked, window, entries, newest, inputs.page_table.stride(0)),
        *(inputs.token_rows, inputs.key_counts, sinks, rotary, size**-0.5 * LOG2_E, eps, splits),
        *(spec.turn, asked.shape[1], heads, size, rotary.shape[1] // 2, spec.window, spec.ratio),
        *(top_k, first_key, _LEAST_SHARE, tiling.heads, tiling.keys),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if splits > 1:
        merge_splits(*results)
