"""Chooses each token's experts."""

import torch
from torch import Tensor

from moesaic.core.model_config import ExpertsConfig


def route(
    expert_ids: Tensor,
    weights: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    token_rows: Tensor,
    config: ExpertsConfig,
) -> None:
    """Pick each token's likeliest experts, the lower id on a tie. Padding gets -1 and weight 0."""
    scores = logits.float()
    shares = scores.sigmoid() if config.corrected else scores.softmax(dim=-1)
    if bias is not None:
        scores = shares + bias
    if config.top_groups < config.groups:
        by_group = scores.unflatten(1, (config.groups, -1))
        leaders = by_group.topk(1 + config.corrected).values.sum(dim=2)
        open_groups = _ranked(leaders).argsort(dim=1) < config.top_groups
        scores = by_group.masked_fill(~open_groups[..., None], -torch.inf).flatten(1)
    chosen = _ranked(scores)[:, : config.top_k]
    shares = shares.gather(1, chosen)
    if config.renormalize:
        shares /= shares.sum(dim=-1, keepdim=True) + 1e-20
    real = token_rows[:, None] >= 0
    expert_ids.copy_(torch.where(real, chosen, -1))
    weights.copy_(torch.where(real, shares * config.scale, 0))


def _ranked(scores: Tensor) -> Tensor:
    return scores.sort(dim=-1, descending=True, stable=True).indices
