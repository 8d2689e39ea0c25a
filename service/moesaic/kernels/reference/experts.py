"""Routing, and the experts' feed-forward networks."""

import torch
import torch.nn.functional as F
from torch import Tensor


def route(
    expert_ids: Tensor, weights: Tensor, logits: Tensor, token_rows: Tensor, renormalize: bool
) -> None:
    """Pick each token's likeliest experts, the lower id on a tie. Padding gets -1 and weight 0."""
    ranked = logits.float().sort(dim=-1, descending=True, stable=True).indices
    chosen = ranked[:, : expert_ids.shape[1]]
    shares = logits.float().softmax(dim=-1).gather(1, chosen)
    if renormalize:
        shares /= shares.sum(dim=-1, keepdim=True)
    real = token_rows[:, None] >= 0
    expert_ids.copy_(torch.where(real, chosen, -1))
    weights.copy_(torch.where(real, shares, 0))


def run_experts(
    out: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    spread: int = 1,
) -> None:
    """Sum each token's experts by weight. A token names an expert at most once.

    `gate_up` is [experts, 2 * inner, hidden] and `down` is [experts, hidden, inner].
    `spread` is a hint for tile sizes: about one id in that many is not -1.
    """
    total = torch.zeros_like(out, dtype=torch.float32)
    for expert in expert_ids[expert_ids >= 0].unique().tolist():
        tokens, choices = torch.where(expert_ids == expert)
        gate, up = F.linear(x[tokens], gate_up[expert]).chunk(2, dim=-1)
        result = F.linear(F.silu(gate) * up, down[expert])
        total.index_add_(0, tokens, result.float() * weights[tokens, choices, None])
    out.copy_(total)
