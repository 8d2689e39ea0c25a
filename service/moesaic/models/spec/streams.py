"""Several residual streams, which each sublayer reads and rewrites: hyper-connections (mHC)."""

from dataclasses import dataclass

STREAMS = 4
# A sublayer's shares: how much of each stream it reads, how much of its result each stream gets,
# and how much of each stream goes to each other.
SHARES = (2 + STREAMS) * STREAMS


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamsSpec:
    eps: float  # keeps the shares above zero
    sinkhorn_iterations: int
    # A checkpoint's name for what weighs the streams before the final norm. None takes their mean.
    head: str | None = None
