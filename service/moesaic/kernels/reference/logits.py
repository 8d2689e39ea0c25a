"""The soft cap of logits, and the mending of rough ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

GROUPS = 128


def cap_logits(logits: Tensor, cap: float) -> None:
    logits.copy_(cap * (logits.float() / cap).tanh())


def rescore_best(logits: Tensor, hidden: Tensor, weight: Tensor) -> None:
    """Make the best of each group's rough logits exact. A token's group is its id modulo GROUPS.

    So the common tokens, whose ids are neighbours, do not compete for a place.
    """
    padded = F.pad(logits, (0, -logits.shape[1] % GROUPS), value=-torch.inf)
    groups = torch.arange(min(GROUPS, logits.shape[1]), device=logits.device)
    best = padded.unflatten(1, (-1, GROUPS)).argmax(1)[:, : len(groups)] * GROUPS + groups
    exact = torch.einsum("rgh,rh->rg", weight[best].float(), hidden.float())
    logits.scatter_(1, best, exact.to(logits.dtype))
