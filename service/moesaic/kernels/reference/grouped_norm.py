"""Mamba-2's norm, which gates first, and then norms each group of heads."""

import torch.nn.functional as F
from torch import Tensor


def gate_and_norm(out: Tensor, x: Tensor, gate: Tensor, gains: Tensor, eps: float) -> None:
    """`x`, `gate` and `out` are [tokens, groups * width], and `gains` is [groups, width]."""
    gated = (x.float() * F.silu(gate.float())).unflatten(1, gains.shape)
    out.copy_((F.rms_norm(gated, gains.shape[1:], eps=eps) * gains).flatten(1))
