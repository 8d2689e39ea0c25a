"""Rotary embedding, cache writes and attention over pages."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.core.step import PAGE_SIZE, pages_for
from moesaic.kernels.inputs import KvCache, Rotary, StepInputs


def rotate_and_cache(
    query: Tensor,
    cache: KvCache,
    qkv: Tensor,
    inputs: StepInputs,
    rotary: Rotary,
    qk_norm: Tensor | None,
    eps: float,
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
    angles = rotary.table[inputs.positions[0]].view(tokens, 2, half)
    ends = {1: half - rotary.width_pairs, 2: half}
    for axis, count in ((1, rotary.height_pairs), (2, rotary.width_pairs)):
        if count:
            end = ends[axis]
            pairs = slice(axis, 3 * count, 3) if rotary.interleaved else slice(end - count, end)
            angles[..., pairs] = rotary.table[inputs.positions[axis]].view_as(angles)[..., pairs]
    cos, sin = angles.split(1, dim=1)

    def rotate(x: Tensor, which: int) -> Tensor:
        x = x.float()
        if qk_norm is not None:
            x = F.rms_norm(x, (head_dim,), qk_norm[which].float(), eps)
        low, high, rest = x.tensor_split([half, 2 * half], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(qkv.dtype)

    query.copy_(rotate(q, 0))
    real = inputs.cache_slots >= 0
    slots = inputs.cache_slots[real]
    cache.keys.flatten(0, 1)[slots] = rotate(k, 1)[real]
    cache.values.flatten(0, 1)[slots] = v[real]


def paged_attention(
    out: Tensor,
    query: Tensor,
    cache: KvCache,
    page_table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    scale: float,
    first_key: int = 0,
) -> None:
    """Let each token see its row's keys from `first_key` to `key_counts`. Padding gets zeros."""
    rows, sizes = (part.tolist() for part in token_rows.unique_consecutive(return_counts=True))
    parts = zip(rows, out.split(sizes), query.split(sizes), key_counts.split(sizes), strict=True)
    for row, row_out, row_query, counts in parts:
        if row < 0:
            row_out.zero_()
            continue
        length = int(counts.max())
        seen = slice(first_key, length)
        pages = page_table[row, : pages_for(length)]
        keys, values = (
            part.index_select(0, pages).view(len(pages) * PAGE_SIZE, *part.shape[2:])[seen]
            for part in cache
        )
        q, k, v = (part.float().transpose(0, 1)[None] for part in (row_query, keys, values))
        visible = torch.arange(length, device=query.device)[seen] < counts[:, None]
        attended = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        row_out.copy_(attended[0].transpose(0, 1))
