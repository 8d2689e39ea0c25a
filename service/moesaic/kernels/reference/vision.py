"""Rotary embedding and attention for the patches of images."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rotate_patches(qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Rotate the queries and keys of [patches, 3, heads, head_dim], in place."""
    low, high = qkv[:, :2].float().chunk(2, dim=-1)
    cos, sin = cos[:, None, None], sin[:, None, None]
    qkv[:, :2] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def span_attention(out: Tensor, qkv: Tensor, spans: Tensor) -> None:
    """Let the patches of each span see each other. Padding has an empty one, and gets zeros."""
    out.zero_()
    for start, end in spans.unique_consecutive(dim=0).tolist():
        if start < end:
            q, k, v = qkv[None, start:end].float().permute(2, 0, 3, 1, 4)
            out[start:end] = F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)
