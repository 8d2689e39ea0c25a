"""Rotary embedding with the cache write, and attention that reads its lengths on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import KvCache, StepInputs

# A long context is split over programs until there are about this many: two an SM on Hopper.
_PROGRAMS = 264
_MAX_SPLITS = 32


@triton.jit
def _move_heads(target, source, angles, gain, eps, HEADS: tl.constexpr, D: tl.constexpr):
    """Copy one token's heads: normed if there is a gain, and rotated if there are angles."""
    HALF: tl.constexpr = D // 2
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    in_half = columns < HALF
    inside = (heads < HEADS) & in_half
    at = heads * D + columns
    low = tl.load(source + at, inside, 0.0).to(tl.float32)
    high = tl.load(source + at + HALF, inside, 0.0).to(tl.float32)
    if gain is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / D + eps)
        low *= inverse * tl.load(gain + columns, in_half).to(tl.float32)
        high *= inverse * tl.load(gain + HALF + columns, in_half).to(tl.float32)
    if angles is not None:
        cos = tl.load(angles + columns, in_half)
        sin = tl.load(angles + HALF + columns, in_half)
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(target + at, low, inside)
    tl.store(target + at + HALF, high, inside)


@triton.jit
def _rotate_and_cache(
    query,
    keys,
    values,
    qkv,
    positions,
    cache_slots,
    rotary,
    query_gain,
    key_gain,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    source = qkv + token * (HEADS + 2 * KV_HEADS) * D
    angles = rotary + tl.load(positions + token) * D
    at = tl.load(cache_slots + token) * KV_HEADS * D
    if tl.program_id(1) == 0:
        _move_heads(query + token * HEADS * D, source, angles, query_gain, eps, HEADS, D)
    elif at >= 0:
        _move_heads(keys + at, source + HEADS * D, angles, key_gain, eps, KV_HEADS, D)
        _move_heads(values + at, source + (HEADS + KV_HEADS) * D, None, None, eps, KV_HEADS, D)


def rotate_and_cache(
    query: Tensor,
    cache: KvCache,
    qkv: Tensor,
    inputs: StepInputs,
    rotary: Tensor,
    qk_norm: Tensor | None,
    eps: float,
) -> None:
    tokens, heads, head_dim = query.shape
    gains = (None, None) if qk_norm is None else qk_norm.unbind()
    sizes = (heads, cache.keys.shape[2], head_dim)
    _rotate_and_cache[(tokens, 2)](
        query, *cache, qkv, inputs.positions, inputs.cache_slots, rotary, *gains, eps, *sizes
    )


@triton.jit(do_not_specialize_on_alignment=["token_rows", "key_counts"])
def _attend(
    out,
    log_sums,
    query,
    keys,
    values,
    page_table,
    table_stride,
    token_rows,
    key_counts,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """One token's heads that share a KV head, over one split of its keys."""
    token, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    members, columns = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)[None, :]
    heads = (token * KV_HEADS + kv_head) * GROUP + members
    inside = (members < GROUP)[:, None] & (columns < D)
    q = tl.load(query + heads[:, None] * D + columns, inside, 0.0)
    pages = page_table + tl.load(token_rows + token) * table_stride
    count = tl.load(key_counts + token).to(tl.int32)
    share = tl.cdiv(tl.cdiv(count, splits), BLOCK_K) * BLOCK_K
    end = tl.minimum(count, (split + 1) * share)

    peak = tl.full((BLOCK_G,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_G,), tl.float32)
    weighted = tl.zeros((BLOCK_G, BLOCK_D), tl.float32)
    for start in range(split * share, end, BLOCK_K):
        positions = start + tl.arange(0, BLOCK_K)
        seen = positions < end
        slots = tl.load(pages + positions // PAGE, seen, 0).to(tl.int64) * PAGE + positions % PAGE
        at = (slots[:, None] * KV_HEADS + kv_head) * D + columns
        k = tl.load(keys + at, seen[:, None] & (columns < D), 0.0)
        v = tl.load(values + at, seen[:, None] & (columns < D), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, -1e30)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(shares, 1)
        weighted = tl.dot(shares.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # 0 if there were no keys
    parts = heads * splits + split
    tl.store(out + parts[:, None] * D + columns, weighted / total[:, None], inside)
    if log_sums is not None:
        tl.store(log_sums + parts, peak + tl.log(total), members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(out, parts, log_sums, splits, D: tl.constexpr, SPLITS: tl.constexpr):
    head = tl.program_id(0)
    indices, columns = tl.arange(0, SPLITS), tl.arange(0, triton.next_power_of_2(D))
    at, present = head * splits + indices, indices < splits
    logs = tl.load(log_sums + at, present, -1e30)
    x = tl.load(parts + at[:, None] * D + columns, present[:, None] & (columns < D), 0.0)
    shares = tl.exp(logs - tl.max(logs))
    tl.store(out + head * D + columns, tl.sum(x * shares[:, None], 0) / tl.sum(shares), columns < D)


def paged_attention(
    out: Tensor,
    query: Tensor,
    cache: KvCache,
    page_table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    scale: float,
) -> None:
    tokens, heads, head_dim = query.shape
    kv_heads = cache.keys.shape[2]
    group = heads // kv_heads
    splits = min(max(_PROGRAMS // (tokens * kv_heads), 1), _MAX_SPLITS)
    parts, log_sums = out, None
    if splits > 1:
        parts = query.new_empty((tokens, heads, splits, head_dim), dtype=torch.float32)
        log_sums = parts.new_empty((tokens, heads, splits))
    block_g, block_d = (max(16, triton.next_power_of_2(size)) for size in (group, head_dim))
    block_k = 64 if block_d * query.element_size() <= 256 else 32
    rows = (page_table, page_table.stride(0), token_rows, key_counts)
    sizes = (kv_heads, group, head_dim, PAGE_SIZE, block_g, block_d, block_k)
    _attend[(tokens, kv_heads, splits)](parts, log_sums, query, *cache, *rows, scale, *sizes)
    if splits > 1:
        _merge[(tokens * heads,)](out, parts, log_sums, splits, head_dim, _MAX_SPLITS)
