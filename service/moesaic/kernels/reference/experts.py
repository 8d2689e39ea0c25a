"""The experts' feed-forward networks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.kernels.expert_inputs import SWIGLU_ONLY, ExpertExtras
from moesaic.kernels.reference.activation import activated


def run_experts(
    out: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    spread: int = 1,
    extras: ExpertExtras = SWIGLU_ONLY,
) -> None:
    """Sum each token's experts by weight. A token names an expert at most once.

    `gate_up` is [experts, projections * inner, hidden] and `down` is [experts, hidden, inner].
    `spread` is a hint for tile sizes: about one id in that many is not -1. Above 1, a token
    that names no expert may keep what `out` held.
    """
    total = torch.zeros_like(out, dtype=torch.float32)
    for expert in expert_ids[expert_ids >= 0].unique().tolist():
        tokens, choices = torch.where(expert_ids == expert)
        _, gate_up_bias, down_bias = biases_of(extras, expert)
        product = F.linear(x[tokens], gate_up[expert], gate_up_bias)
        result = F.linear(activated(product, extras.activation), down[expert], down_bias)
        total.index_add_(0, tokens, result.float() * weights[tokens, choices, None])
    out.copy_(total if spread == 1 else torch.where((expert_ids >= 0).any(1, True), total, out))


def biases_of(extras: ExpertExtras, experts: int | Tensor) -> ExpertExtras:
    """Keep the biases of these experts alone."""
    biases = (None if each is None else each[experts] for each in extras[1:])
    return ExpertExtras(extras.activation, *biases)
