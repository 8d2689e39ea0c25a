"""Rotary embedding, cache writes and attention over pages."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.core.step import PAGE_SIZE, pages_for
from moesaic.kernels.inputs import (
    FP8,
    FP8_MAX,
    PLAIN_VALUES,
    KvCache,
    Rotary,
    StepInputs,
    ValueOptions,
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
    """Norm and rotate queries and keys; write the queries out, and the keys and values to pages.

    `query` is [tokens, heads, head_dim], and `qk_norm` is [2, head_dim]. Columns of `qkv` after
    the values are ignored. Padding tokens write nothing to the cache.
    """
    tokens, heads, head_dim = query.shape
    kv_heads, half = cache.keys.shape[2], rotary.table.shape[1] // 2
    q, k, v, _ = qkv.view(tokens, -1, head_dim).tensor_split(
        [heads, heads + kv_heads, heads + 2 * kv_heads], dim=1
    )
    v = k if values.from_keys else v
    v = F.rms_norm(v.float(), (head_dim,), eps=eps).to(v.dtype) if values.normed else v
    angles = rotary.table[inputs.positions[0]].view(tokens, 2, half)
    if mrope := rotary.mrope:
        for axis, count, end in ((1, mrope.height, half - mrope.width), (2, mrope.width, half)):
            pairs = slice(axis, 3 * count, 3) if mrope.interleaved else slice(end - count, end)
            angles[..., pairs] = rotary.table[inputs.positions[axis]].view_as(angles)[..., pairs]

    def rotate(x: Tensor, which: int) -> Tensor:
        x = x.float()
        if qk_norm is not None:
            x = F.rms_norm(x, (head_dim,), qk_norm[which].float(), eps)
        lows = torch.arange(half, device=x.device)
        turning = torch.cat([lows, lows + (head_dim // 2 if rotary.proportional else half)])
        turned = rotate_pairs(x[..., turning], angles.flatten(1), interleaved=False)
        return x.index_copy(2, turning, turned).to(qkv.dtype)

    query.copy_(rotate(q, 0))
    if values.cached:
        return
    key_scale, value_scale = cache.scales or (1.0, 1.0)
    write_to_pages(cache.keys, rotate(k, 1), inputs, key_scale)
    write_to_pages(cache.values, v, inputs, value_scale)


def rotate_pairs(x: Tensor, angles: Tensor, *, interleaved: bool) -> Tensor:
    """Return the pairs' first members, then their second. `x` is [tokens, heads, rotary_dim]."""
    cos, sin = angles[:, None].chunk(2, dim=2)
    low, high = x.unflatten(2, (-1, 2)).unbind(3) if interleaved else x.chunk(2, dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)


def write_to_pages(pages: Tensor, x: Tensor, inputs: StepInputs, scale: float = 1.0) -> None:
    """Write the real tokens to their pages. An FP8 cache clips what its scale leaves too large."""
    real = inputs.cache_indices >= 0
    x = x.float() / scale
    x = x.clamp(-FP8_MAX, FP8_MAX) if pages.dtype == FP8 else x
    pages.flatten(0, 1)[inputs.cache_indices[real]] = x[real].to(pages.dtype)


def read_pages(pages: Tensor, row_of_table: Tensor, length: int) -> Tensor:
    """Return what a sequence has cached for its first positions."""
    return pages.index_select(0, row_of_table[: pages_for(length)]).flatten(0, 1)[:length]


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
    """Let each token see its row's keys from `first_key` to `key_counts`. Padding gets zeros.

    With a window it sees only the last so many, and pages before those are not read.
    """
    starts = window_starts(key_counts, window, first_key)
    attend_between(out, query, cache, page_table, token_rows, starts, key_counts, scale)


def window_starts(key_counts: Tensor, window: int | None, first_key: int = 0) -> Tensor:
    return (key_counts - (window or key_counts)).clamp(min=first_key)


def attend_between(
    out: Tensor,
    query: Tensor,
    cache: KvCache,
    page_table: Tensor,
    token_rows: Tensor,
    firsts: Tensor,
    ends: Tensor,
    scale: float,
) -> None:
    rows, sizes = (part.tolist() for part in token_rows.unique_consecutive(return_counts=True))
    parts = (each.split(sizes) for each in (out, query, firsts, ends))
    for row, row_out, row_query, starts, stops in zip(rows, *parts, strict=True):
        if row < 0:
            row_out.zero_()
            continue
        first, length = int(starts.min()), int(stops.max())
        skipped = first // PAGE_SIZE
        pages, offset = page_table[row, skipped:], skipped * PAGE_SIZE
        keys, values = (
            read_pages(part, pages, length - offset)[first - offset :] for part in cache[:2]
        )
        q, k, v = (part.float().transpose(0, 1)[None] for part in (row_query, keys, values))
        if cache.scales is not None:
            k, v = k * cache.scales.keys, v * cache.scales.values
        positions = torch.arange(first, length, device=query.device)
        visible = (positions >= starts[:, None]) & (positions < stops[:, None])
        if cache.sinks is not None:  # one more key and value of zeros, with the sink in its mask
            k, v = (F.pad(part, (0, 0, 0, 1)) for part in (k, v))
            masks = torch.where(visible, 0.0, -torch.inf).expand(len(cache.sinks), -1, -1)
            visible = torch.cat([masks, cache.sinks[:, None, None].expand(-1, len(stops), 1)], 2)
        attended = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        row_out.copy_(attended[0].transpose(0, 1))
