"""Chooses each token's experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.models.spec import RoutingSpec


def route(
    expert_ids: Tensor,
    weights: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    token_rows: Tensor,
    spec: RoutingSpec,
    expert_scales: Tensor | None = None,
) -> None:
    """Pick each token's likeliest experts, the lower id on a tie. Padding gets -1 and weight 0."""
    scores = logits.float() * spec.logit_scale
    shares = _own_scores(scores, spec) if spec.corrected else scores.softmax(dim=-1)
    if bias is not None:
        scores = shares + bias
    if spec.top_groups < spec.groups:
        by_group = scores.unflatten(1, (spec.groups, -1))
        leaders = by_group.topk(1 + spec.corrected).values.sum(dim=2)
        open_groups = _ranked(leaders).argsort(dim=1) < spec.top_groups
        scores = by_group.masked_fill(~open_groups[..., None], -torch.inf).flatten(1)
    chosen = _ranked(scores)[:, : spec.top_k]
    shares = shares.gather(1, chosen)
    if spec.renormalize:
        shares /= shares.sum(dim=-1, keepdim=True) + 1e-20
    if expert_scales is not None:
        shares *= expert_scales[chosen]
    real = token_rows[:, None] >= 0
    expert_ids.copy_(torch.where(real, chosen, -1))
    weights.copy_(torch.where(real, shares * spec.scale, 0))


def route_by_token(
    expert_ids: Tensor,
    weights: Tensor,
    logits: Tensor,
    table: Tensor,
    token_ids: Tensor,
    token_rows: Tensor,
    spec: RoutingSpec,
) -> None:
    """Look up each token's experts, and weigh them by their shares of their scores.

    An expert that is listed again gets all its weight at first, and later -1, as padding does.
    """
    chosen = table[token_ids.clamp(min=0)].long()
    scores = _own_scores(logits.float().gather(1, chosen), spec)
    shares = scores / (scores.sum(dim=1, keepdim=True) + 1e-20)
    same = chosen[:, :, None] == chosen[:, None]
    real = (token_rows[:, None] >= 0) & ~same.tril(-1).any(dim=2)
    expert_ids.copy_(torch.where(real, chosen, -1))
    weights.copy_(torch.where(real, shares * same.sum(dim=2) * spec.scale, 0))


def _own_scores(logits: Tensor, spec: RoutingSpec) -> Tensor:
    return F.softplus(logits).sqrt() if spec.root_softplus else logits.sigmoid()


def _ranked(scores: Tensor) -> Tensor:
    return scores.sort(dim=-1, descending=True, stable=True).indices
