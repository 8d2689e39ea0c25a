"""The one reader of config.json. It refuses the options that the model does not implement."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    PositiveFloat,
    PositiveInt,
)
from tokenizers import Tokenizer

from moesaic.core.errors import StartupError
from moesaic.core.json_files import read_json, read_optional_json
from moesaic.core.model_config import (
    DeltaNetConfig,
    ExpertsConfig,
    LinearScaling,
    Llama3Scaling,
    ModelConfig,
    RopeScaling,
    YarnScaling,
)
from moesaic.core.settings import Settings
from moesaic.weights.overrides import overridden
from moesaic.weights.schema import architecture_of, validate
from moesaic.weights.vision_config import read_vision

T = TypeVar("T")


class _Rope(BaseModel):
    rope_type: Literal["default", "mrope", "linear", "llama3", "yarn"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: float | None = Field(default=None, gt=0, le=1)
    mrope_section: tuple[int, int, int] | None = None
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    attention_factor: PositiveFloat | None = None
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True


class _Eos(BaseModel):
    eos_token_id: int | list[int] = []

    @property
    def eos_ids(self) -> set[int]:
        ids = self.eos_token_id
        return {ids} if isinstance(ids, int) else set(ids)


class _AddedTokens(BaseModel):
    added_tokens_decoder: dict[int, Any] = {}


class _Raw(_Eos):
    """The keys that we read. A default here is the one that transformers has."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt = Field(
        validation_alias=AliasChoices("shared_expert_intermediate_size", "intermediate_size")
    )
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = Field(
        validation_alias=AliasChoices("max_position_embeddings", "max_sequence_length")
    )
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    dtype: str = Field(default="float32", validation_alias=AliasChoices("dtype", "torch_dtype"))
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: PositiveFloat = 10_000
    rope_parameters: _Rope = _Rope()
    rope_scaling: _Rope | None = None  # the older name, which model cards tell users to add
    num_experts: PositiveInt | None = Field(
        default=None, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] = []
    use_sliding_window: bool = False
    max_window_layers: int = 0  # the layers from here on slide
    attention_multiplier: PositiveFloat = 1
    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1
    partial_rotary_factor: float | None = Field(default=None, gt=0, le=1)
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_conv_kernel_dim: int = Field(default=4, ge=2, le=16)
    mtp_num_hidden_layers: int = 0
    # Any other value of these would change the answer in a way that we do not implement.
    hidden_act: Literal["silu", "swish"] = "silu"
    layer_types: list[Literal["full_attention", "linear_attention"]] = []
    linear_key_head_dim: Literal[16, 32, 64, 128] = 128
    linear_value_head_dim: Literal[16, 32, 64, 128] = 128
    output_gate_type: Literal["silu", "swish"] = "silu"
    attn_output_gate: Literal[True] = True
    mtp_use_dedicated_embeddings: Literal[False] = False

    @property
    def rope(self) -> _Rope:
        return self.rope_scaling or self.rope_parameters

    @property
    def mrope_section(self) -> tuple[int, int, int] | None:
        return self.rope.mrope_section or self.rope_parameters.mrope_section

    @property
    def rotary_share(self) -> float | None:
        places = (self.rope, self.rope_parameters, self)
        return next(filter(None, (place.partial_rotary_factor for place in places)), None)


def _llama(raw: _Raw, config: ModelConfig) -> ModelConfig:
    return replace(config, mlp_bias=raw.mlp_bias)


def _qwen2(raw: _Raw, config: ModelConfig) -> ModelConfig:
    return replace(config, qkv_bias=True, attention_out_bias=False)


def _qwen2_5_vl(raw: _Raw, config: ModelConfig) -> ModelConfig:
    section = raw.mrope_section or (16, 24, 24)
    if 2 * sum(section) != config.head_dim or min(section) < 0:
        raise StartupError("config.json: mrope_section must sum to half of a head's size")
    return replace(_qwen2(raw, config), spatial_pairs=section[1:], spatial_interleaved=False)


def _qwen3(raw: _Raw, config: ModelConfig) -> ModelConfig:
    head_dim = raw.head_dim or 128
    return replace(config, qk_norm=True, head_dim=head_dim, attention_scale=head_dim**-0.5)


def _qwen3_moe(raw: _Raw, config: ModelConfig) -> ModelConfig:
    step = raw.decoder_sparse_step
    layers = set(range(step - 1, config.num_layers, step)) - set(raw.mlp_only_layers)
    size = _required(raw.moe_intermediate_size, "moe_intermediate_size")
    return replace(config, qk_norm=True, experts=_experts(raw, size, raw.norm_topk_prob, layers))


def _granite_moe(raw: _Raw, config: ModelConfig) -> ModelConfig:
    return replace(
        config,
        experts=_experts(raw, raw.intermediate_size, True, set(range(config.num_layers))),
        attention_scale=raw.attention_multiplier,
        embedding_scale=raw.embedding_multiplier,
        residual_scale=raw.residual_multiplier,
        logit_scale=1 / raw.logits_scaling,
    )


def _qwen3_5(raw: _Raw, config: ModelConfig) -> ModelConfig:
    every = range(config.num_layers)
    recurrent = {n for n in every if (n + 1) % raw.full_attention_interval}
    if raw.layer_types:
        if len(raw.layer_types) != config.num_layers:
            raise StartupError("config.json: layer_types must have num_hidden_layers entries")
        recurrent = {n for n in every if raw.layer_types[n] == "linear_attention"}
    if not 0 < len(recurrent) < config.num_layers:
        raise StartupError("config.json: layer_types must hold both kinds of layer")
    if raw.linear_num_value_heads % raw.linear_num_key_heads:
        raise StartupError("config.json: linear_num_key_heads must divide linear_num_value_heads")
    head_dim = raw.head_dim or 256
    return replace(
        config,
        head_dim=head_dim,
        attention_scale=head_dim**-0.5,
        qk_norm=True,
        attention_gate=True,
        rotary_share=raw.rotary_share or 0.25,
        spatial_pairs=(raw.mrope_section or (11, 11, 10))[1:],
        norm_offset=1.0,
        has_draft_head=raw.mtp_num_hidden_layers == 1,
        delta_net=DeltaNetConfig(
            key_heads=raw.linear_num_key_heads,
            value_heads=raw.linear_num_value_heads,
            key_dim=raw.linear_key_head_dim,
            value_dim=raw.linear_value_head_dim,
            conv_width=raw.linear_conv_kernel_dim,
            layers=frozenset(recurrent),
        ),
    )


def _qwen3_5_moe(raw: _Raw, config: ModelConfig) -> ModelConfig:
    size = _required(raw.moe_intermediate_size, "moe_intermediate_size")
    experts = _experts(raw, size, True, set(range(config.num_layers)))
    return replace(_qwen3_5(raw, config), experts=replace(experts, shared=True))


_FAMILIES: dict[str, Callable[[_Raw, ModelConfig], ModelConfig]] = {
    "LlamaForCausalLM": _llama,
    "Qwen2ForCausalLM": _qwen2,
    "Qwen2_5_VLForConditionalGeneration": _qwen2_5_vl,
    "Idefics3ForConditionalGeneration": _llama,
    "Qwen3ForCausalLM": _qwen3,
    "Qwen3MoeForCausalLM": _qwen3_moe,
    "GraniteMoeForCausalLM": _granite_moe,
    "Qwen3_5ForConditionalGeneration": _qwen3_5,
    "Qwen3_5ForCausalLM": _qwen3_5,
    "Qwen3_5MoeForConditionalGeneration": _qwen3_5_moe,
    "Qwen3_5MoeForCausalLM": _qwen3_5_moe,
}

# A nested config is saved without the values that equal these.
_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def config_for(settings: Settings, folder: Path) -> ModelConfig:
    """Return the model as these settings run it."""
    only_text, overrides = settings.language_model_only, settings.hf_overrides
    return settings.model_to_run(read_config(folder, overrides, language_model_only=only_text))


def read_config(
    folder: Path, overrides: Mapping[str, Any] | None = None, *, language_model_only: bool = False
) -> ModelConfig:
    overrides = overrides or {}
    values = overridden(read_json(folder / "config.json"), overrides)
    if (architecture := architecture_of(values)) not in _FAMILIES:
        raise StartupError(
            f"The architecture {architecture} in config.json is not supported. "
            f"Supported: {', '.join(_FAMILIES)}."
        )
    if values.get("quantization_config"):
        raise StartupError("config.json: quantization_config: quantised weights are not supported")
    if isinstance(nested := values.get("text_config"), dict):
        if architecture.startswith("Idefics3"):
            nested = _LLAMA_DEFAULTS | nested
        # The head belongs to the outer model, and so does the choice to tie it.
        values |= nested | {key: values[key] for key in ("tie_word_embeddings",) if key in values}
        values = overridden(values, overrides)  # or the nested value would silently win
    if not architecture.startswith("Qwen3_5Moe"):
        values.pop("shared_expert_intermediate_size", None)
    raw = validate(_Raw, values, "config.json")
    every_layer = architecture == "Qwen3MoeForCausalLM"  # it ignores max_window_layers
    if raw.use_sliding_window and (every_layer or raw.max_window_layers < raw.num_hidden_layers):
        raise StartupError("config.json: use_sliding_window: sliding windows are not supported")
    path = folder / "generation_config.json"
    eos_ids = raw.eos_ids | validate(_Eos, read_optional_json(path), path.name).eos_ids

    head_dim = raw.head_dim or raw.hidden_size // raw.num_attention_heads
    rope = raw.rope
    scaling = _rope_scaling(rope, raw.max_position_embeddings)
    max_positions = raw.max_position_embeddings
    if isinstance(scaling, YarnScaling):
        # Qwen's instructions add the factor and leave max_position_embeddings as it was.
        max_positions = max(max_positions, int(scaling.original_positions * scaling.factor))
    common = ModelConfig(
        architecture=architecture,
        dtype=raw.dtype,
        vocab_size=raw.vocab_size,
        eos_token_ids=tuple(sorted(id_ for id_ in eos_ids if 0 <= id_ < raw.vocab_size)),
        max_positions=max_positions,
        num_layers=raw.num_hidden_layers,
        hidden_size=raw.hidden_size,
        intermediate_size=raw.intermediate_size,
        num_heads=raw.num_attention_heads,
        num_kv_heads=raw.num_key_value_heads or raw.num_attention_heads,
        head_dim=head_dim,
        norm_eps=raw.rms_norm_eps,
        rope_theta=rope.rope_theta or raw.rope_parameters.rope_theta or raw.rope_theta,
        rope_scaling=scaling,
        tied_embeddings=raw.tie_word_embeddings,
        attention_scale=max(head_dim, 1) ** -0.5,
        qkv_bias=raw.attention_bias,
        attention_out_bias=raw.attention_bias,
        vision=None if language_model_only else read_vision(folder, overrides),
    )
    config = _FAMILIES[architecture](raw, common)
    if config.num_heads % config.num_kv_heads:
        raise StartupError("config.json: num_key_value_heads must divide num_attention_heads")
    if config.head_dim % 2 or not config.head_dim:
        raise StartupError(f"config.json: head_dim must be even and above 0, got {config.head_dim}")
    if config.rotary_share != (raw.rotary_share or config.rotary_share) or config.rotary_dim % 2:
        raise StartupError(
            f"config.json: partial_rotary_factor is {raw.rotary_share}, which is not supported."
        )
    if "linear_attention" in raw.layer_types and not config.delta_net:
        raise StartupError(f"config.json: layer_types: {architecture} has no linear_attention")
    return config


def count_real_tokens(folder: Path, config: ModelConfig) -> int:
    """Return how many ids may be sampled. Many heads have spare rows that no token maps to."""
    if not (path := folder / "tokenizer.json").exists():
        return config.vocab_size
    try:
        ids = [*Tokenizer.from_str(path.read_text("utf-8-sig")).get_vocab().values()]
    except Exception as error:  # tokenizers raises nothing more specific
        raise StartupError(f"{path} is not a valid tokenizer: {error}") from None
    path = folder / "tokenizer_config.json"
    ids += validate(_AddedTokens, read_optional_json(path), path.name).added_tokens_decoder
    return min(config.vocab_size, int(max([*ids, *config.eos_token_ids], default=0)) + 1)


def _required(value: T | None, key: str) -> T:
    if value is None:
        raise StartupError(f"config.json: {key} is missing")
    return value


def _experts(raw: _Raw, size: int, renormalize: bool, layers: set[int]) -> ExpertsConfig:
    count = _required(raw.num_experts, "num_experts")
    top_k = _required(raw.num_experts_per_tok, "num_experts_per_tok")
    if top_k > count:
        raise StartupError(f"config.json: num_experts_per_tok is {top_k}, of {count} experts")
    return ExpertsConfig(count, top_k, size, renormalize, frozenset(layers))


def _rope_scaling(rope: _Rope, max_positions: int) -> RopeScaling | None:
    if rope.rope_type in ("default", "mrope"):
        return None
    factor = _required(rope.factor, "the rotary scaling's factor")
    original = rope.original_max_position_embeddings or max_positions
    if rope.rope_type == "linear":
        return LinearScaling(factor)
    if rope.rope_type == "llama3":
        low = _required(rope.low_freq_factor, "the rotary scaling's low_freq_factor")
        high = _required(rope.high_freq_factor, "the rotary scaling's high_freq_factor")
        return Llama3Scaling(factor, low, high, original)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weighted = rope.mscale and rope.mscale_all_dim
    default = gain(rope.mscale) / gain(rope.mscale_all_dim) if weighted else gain(1)
    amplitude = rope.attention_factor or default
    return YarnScaling(factor, original, rope.beta_fast, rope.beta_slow, amplitude, rope.truncate)
