"""Attention of a drafter's blocks. All of a block's tokens share one read of the context."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.inputs import BlockMask, KvCache
from moesaic.kernels.triton.attention import cache_indices_of
from moesaic.kernels.triton.softmax import LOG2_E, start_softmax, update_softmax

_QUERIES = 64  # in a program: tokens times the heads that share a KV head
_TILE_BYTES = 16 << 10  # of keys
_PROGRAMS = 256  # the context is split until there are about so many
_MAX_SPLITS = 32


@triton.jit
def _take_in(state, q, keys, values, at, inside, visible, scale):
    softmax, weighted = state
    k = tl.load(keys + at, inside, 0.0).to(q.dtype)
    v = tl.load(values + at, inside, 0.0).to(q.dtype)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
    softmax, weights, decay = update_softmax(softmax, tl.where(visible, scores, -float("inf")))
    return softmax, tl.dot(weights.to(v.dtype), v, weighted * decay, input_precision="ieee")


@triton.jit
def _attend_blocks(
    out,
    log_sums,
    query,
    keys,
    values,
    own_keys,
    own_values,
    page_table,
    table_stride,
    key_counts,
    scale,
    SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_OWN: tl.constexpr,
    CAUSAL: tl.constexpr,
    CONTEXT: tl.constexpr,
    WINDOW: tl.constexpr,
):
    """Attend for a tile of one block's queries, over one split. The first has the block's keys."""
    TILES: tl.constexpr = (SIZE * GROUP + BLOCK_Q - 1) // BLOCK_Q
    row, kv_head, split = tl.program_id(0) // TILES, tl.program_id(1), tl.program_id(2)
    row, splits = row.to(tl.int64), tl.num_programs(2)
    members = tl.program_id(0) % TILES * BLOCK_Q + tl.arange(0, BLOCK_Q)
    places, columns = members // GROUP, tl.arange(0, BLOCK_D)[None, :]
    heads = ((row * SIZE + places) * KV_HEADS + kv_head) * GROUP + members % GROUP
    asked = (places < SIZE)[:, None] & (columns < D)
    q = tl.load(query + heads[:, None] * D + columns, asked, 0.0)

    state = start_softmax(BLOCK_Q), tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    # First, since after the loop this product makes ptxas wait for every other.
    own = tl.arange(0, BLOCK_OWN)
    mine = (own < SIZE) & (split == 0)
    own_at = ((row * SIZE + own[:, None]) * KV_HEADS + kv_head) * D + columns
    shown = mine[None, :]
    if CAUSAL:
        shown = shown & (own[None, :] <= places[:, None])
    if WINDOW is not None:
        shown = shown & (own[None, :] > places[:, None] - WINDOW)
    inside = mine[:, None] & (columns < D)
    state = _take_in(state, q, own_keys, own_values, own_at, inside, shown, scale)

    length = tl.maximum(tl.load(key_counts + row).to(tl.int32) - 1, 0)
    first = 0
    if CONTEXT is not None:
        first = tl.maximum(length - CONTEXT, 0)
    share = tl.cdiv(tl.cdiv(length - first, splits), BLOCK_K) * BLOCK_K
    end = tl.minimum(first + (split + 1) * share, length)
    for start in range(first + split * share, end, BLOCK_K):
        positions = start + tl.arange(0, BLOCK_K)
        seen = positions < end
        indices = cache_indices_of(positions, page_table + row * table_stride, seen)
        at = (indices.to(tl.int64)[:, None] * KV_HEADS + kv_head) * D + columns
        visible = seen[None, :]
        if WINDOW is not None:
            visible = visible & (positions[None, :] > length + places[:, None] - WINDOW)
        state = _take_in(state, q, keys, values, at, seen[:, None] & (columns < D), visible, scale)

    softmax, weighted = state
    peak, total = softmax
    total = tl.maximum(total, 1.0)  # 0 if there were no keys
    parts = heads * splits + split
    tl.store(out + parts[:, None] * D + columns, weighted / total[:, None], asked)
    if log_sums is not None:
        tl.store(log_sums + parts, peak + tl.log2(total), places < SIZE)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(out, parts, log_sums, splits, D: tl.constexpr, SPLITS: tl.constexpr):
    head, indices = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)
    at, columns = head * splits + indices, tl.arange(0, triton.next_power_of_2(D))
    logs = tl.load(log_sums + at, indices < splits, -1e30)
    x = tl.load(parts + at[:, None] * D + columns, (indices < splits)[:, None] & (columns < D), 0.0)
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(out + head * D + columns, tl.sum(x * shares[:, None], 0) / tl.sum(shares), columns < D)


def block_attention(
    out: Tensor,
    query: Tensor,
    cache: KvCache,
    own: KvCache,
    page_table: Tensor,
    key_counts: Tensor,
    scale: float,
    mask: BlockMask,
) -> None:
    (tokens, heads, head_dim), rows, kv_heads = query.shape, len(key_counts), cache.keys.shape[2]
    size, group = tokens // rows, heads // kv_heads
    block_q, block_d, block_own = (
        max(16, triton.next_power_of_2(each))
        for each in (min(size * group, _QUERIES), head_dim, size)
    )
    block_k = min(max(_TILE_BYTES // (block_d * query.element_size()), 16), 64)
    tiles = rows * triton.cdiv(size * group, block_q)
    splits = min(max(_PROGRAMS // (tiles * kv_heads), 1), _MAX_SPLITS)
    parts, log_sums = out, None
    if splits > 1:
        parts = query.new_empty((tokens, heads, splits, head_dim), dtype=torch.float32)
        log_sums = parts.new_empty((tokens, heads, splits))
    _attend_blocks[(tiles, kv_heads, splits)](
        *(parts, log_sums, query, *cache[:2], *own[:2], page_table, page_table.stride(0)),
        *(key_counts, scale * LOG2_E, size, kv_heads, group, head_dim),
        *(block_q, block_d, block_k, block_own, *mask),
        num_warps=4 if block_d <= 128 else 8,
        num_stages=2,
    )
    if splits > 1:
        _merge_splits[(tokens * heads,)](out, parts, log_sums, splits, head_dim, _MAX_SPLITS)
