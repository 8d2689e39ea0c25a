"""A model's shape, the same however its config.json spells it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_positions: int


@dataclass(frozen=True, slots=True)
class YarnScaling:
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    amplitude: float
    truncate: bool


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling


@dataclass(frozen=True, slots=True)
class ExpertsConfig:
    count: int
    top_k: int
    intermediate_size: int
    renormalize: bool  # whether the chosen experts' weights are scaled to sum to 1
    layers: frozenset[int]  # the other layers are dense


@dataclass(frozen=True, slots=True)
class ModelConfig:
    architecture: str
    dtype: str
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    max_positions: int
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None
    tied_embeddings: bool
    attention_scale: float
    experts: ExpertsConfig | None = None
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def qkv_size(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_dim
