"""The soft cap of logits."""

from torch import Tensor


def cap_logits(logits: Tensor, cap: float) -> None:
    logits.copy_(cap * (logits.float() / cap).tanh())
