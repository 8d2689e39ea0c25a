"""The experts' feed-forward networks."""

import torch
import torch.nn.functional as F
from torch import Tensor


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
