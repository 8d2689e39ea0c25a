"""Rotary embedding and attention for the patches of images."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rotate_patches(qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Rotate the queries and keys of [patches, 3, heads, head_dim], in place."""
    low, high = qkv[:, :2].float().chunk(2, dim=-1)
    cos, sin = cos[:, None, None], sin[:, None, None]
    qkv[:, :2] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def norm_and_rotate_patches(
    qkv: Tensor, gains: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> None:
    """Norm every head of [patches, 3, heads, head_dim], and rotate queries and keys, in place.

    Only those two have `gains`. Each half of a head rotates by itself: the first by the angles of
    the patch's column, which come last in `cos` and `sin`, and the second by its row's.
    """
    x = F.rms_norm(qkv.float(), qkv.shape[-1:], eps=eps)
    low, high = (x[:, :2] * gains[:, None]).unflatten(3, (2, 2, -1)).unbind(4)
    cos, sin = (each.view(len(x), 1, 1, 2, -1).flip(3) for each in (cos, sin))
    x[:, :2] = torch.stack([low * cos - high * sin, high * cos + low * sin], 4).flatten(3)
    qkv.copy_(x)


def span_attention(out: Tensor, qkv: Tensor, spans: Tensor, scale: float | None = None) -> None:
    """Let the patches of each span see each other. Padding has an empty one, and gets zeros."""
    out.zero_()
    for start, end in spans.unique_consecutive(dim=0).tolist():
        if start < end:
            q, k, v = qkv[None, start:end].float().permute(2, 0, 3, 1, 4)
            out[start:end] = F.scaled_dot_product_attention(q, k, v, scale=scale)[0].transpose(0, 1)
