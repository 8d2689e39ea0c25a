"""Rotary position embedding (RoPE)."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_positions: int


@dataclass(frozen=True, slots=True, kw_only=True)
class YarnScaling:
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    amplitude: float
    truncate: bool


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling


@dataclass(frozen=True, slots=True, kw_only=True)
class MropeSections:
    """Multimodal RoPE: how many pairs follow an image's height and width. The rest follow time."""

    height: int
    width: int
    interleaved: bool  # if not, time's pairs come first, then the height's


@dataclass(frozen=True, slots=True, kw_only=True)
class RopeSpec:
    dim: int  # the columns of a head that rotate
    theta: float
    scaling: RopeScaling | None = None
    mrope: MropeSections | None = None
    # Proportional RoPE: the pairs and frequencies are those of a whole head of this size, and only
    # the first `dim / 2` pairs turn.
    whole_dim: int | None = None
