"""Latent attention: the cache write, and attention in the space of the latents."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.kernels.inputs import StepInputs, require_type
from moesaic.kernels.reference.attention import read_pages, rotate_pairs, write_to_pages
from moesaic.models.spec import CacheScales

MOST_TOKENS = 256  # in one call of `latent_attention`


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
    """Rotate the last columns of each query and latent, and norm the latent's others.

    `query` is [tokens, heads, head_dim]. The raw ones are matrices, whose rows may have gaps.
    """
    angles, rank = rotary[inputs.positions[0]], len(gain)
    heads = raw_query.unflatten(1, query.shape[1:])
    plain, turning = heads.tensor_split([query.shape[2] - rotary.shape[1]], dim=2)
    query.copy_(torch.cat([plain, rotate_pairs(turning, angles, interleaved=interleaved)], dim=2))
    latent = F.rms_norm(raw_latent[:, :rank].float(), (rank,), gain.float(), eps)
    key = rotate_pairs(raw_latent[:, None, rank:], angles, interleaved=interleaved)[:, 0]
    write_to_pages(cache, torch.cat([latent, key], dim=1), inputs, scales.keys if scales else 1.0)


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
    """As `paged_attention`, where a latent is all heads' key and, bar its rotary columns, value.

    A query comes in its two parts. With `chosen`, a token sees only the keys listed there.
    """
    require_type(torch.int64, token_rows=token_rows, key_counts=key_counts)
    require_type(torch.int32, page_table=page_table, chosen=chosen)
    rows, sizes = (part.tolist() for part in token_rows.unique_consecutive(return_counts=True))
    queries = torch.cat([absorbed, rotated], dim=2).float()
    for row, tokens in zip(
        rows, torch.arange(len(out), device=out.device).split(sizes), strict=True
    ):
        counts = key_counts[tokens, None]
        if row < 0 or (length := int(counts.max())) <= first_key:
            out[tokens] = 0
            continue
        if chosen is None:
            keys = read_pages(cache, page_table[row], length)[None, first_key:]
        else:
            keys = cache.flatten(0, 1)[chosen[tokens].clamp(min=0)]
        visible = torch.arange(keys.shape[1], device=out.device) < counts - first_key
        keys = keys.float() if chosen is None else keys.float().where(visible[..., None], 0)
        scores = (scale * queries[tokens] @ keys.mT).masked_fill(~visible[:, None], -torch.inf)
        out[tokens] = (scores.softmax(dim=2) @ keys[..., : out.shape[2]]).to(out.dtype)


def expanded_attention(
    out: Tensor,
    log_sums: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    causal: bool,
) -> None:
    """Attend with each head's own keys and values, and write the log of each softmax's sum.

    All are [tokens, heads, ...], of one sequence. If `causal`, the queries are the last keys'.
    """
    scores = scale * torch.einsum("qhd,khd->qhk", query.float(), keys.float())
    if causal:
        later = torch.ones_like(scores[:, 0], dtype=torch.bool).triu(len(keys) - len(query) + 1)
        scores.masked_fill_(later[:, None], -torch.inf)
    out.copy_(torch.einsum("qhk,khd->qhd", scores.softmax(2), values.float()))
    log_sums.copy_(scores.logsumexp(2))
