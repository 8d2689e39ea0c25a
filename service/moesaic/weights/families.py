"""What sets each family's config apart from the common one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from moesaic.core.errors import StartupError
from moesaic.core.model_config import (
    DeltaNetConfig,
    ExpertsConfig,
    IndexerConfig,
    LatentConfig,
    ModelConfig,
)
from moesaic.weights.config_keys import Keys, required


def _llama(keys: Keys, config: ModelConfig) -> ModelConfig:
    return replace(config, mlp_bias=keys.mlp_bias)


def _qwen2(keys: Keys, config: ModelConfig) -> ModelConfig:
    return replace(config, qkv_bias=True, attention_out_bias=False)


def _qwen2_5_vl(keys: Keys, config: ModelConfig) -> ModelConfig:
    section = keys.mrope_section or (16, 24, 24)
    if 2 * sum(section) != config.head_dim or min(section) < 0:
        raise StartupError("config.json: mrope_section must sum to half of a head's size")
    return replace(_qwen2(keys, config), spatial_pairs=section[1:], spatial_interleaved=False)


def _qwen3(keys: Keys, config: ModelConfig) -> ModelConfig:
    head_dim = keys.head_dim or 128
    return replace(config, qk_norm=True, head_dim=head_dim, attention_scale=head_dim**-0.5)


def _qwen3_moe(keys: Keys, config: ModelConfig) -> ModelConfig:
    step = keys.decoder_sparse_step
    layers = set(range(step - 1, config.num_layers, step)) - set(keys.mlp_only_layers)
    size = required(keys.moe_intermediate_size, "moe_intermediate_size")
    return replace(config, qk_norm=True, experts=_experts(keys, size, keys.norm_topk_prob, layers))


def _granite_moe(keys: Keys, config: ModelConfig) -> ModelConfig:
    return replace(
        config,
        experts=_experts(keys, keys.intermediate_size, True, set(range(config.num_layers))),
        attention_scale=keys.attention_multiplier,
        embedding_scale=keys.embedding_multiplier,
        residual_scale=keys.residual_multiplier,
        logit_scale=1 / keys.logits_scaling,
    )


def _qwen3_5(keys: Keys, config: ModelConfig) -> ModelConfig:
    every = range(config.num_layers)
    recurrent = {n for n in every if (n + 1) % keys.full_attention_interval}
    if keys.layer_types:
        if len(keys.layer_types) != config.num_layers:
            raise StartupError("config.json: layer_types must have num_hidden_layers entries")
        recurrent = {n for n in every if keys.layer_types[n] == "linear_attention"}
    if not 0 < len(recurrent) < config.num_layers:
        raise StartupError("config.json: layer_types must hold both kinds of layer")
    if keys.linear_num_value_heads % keys.linear_num_key_heads:
        raise StartupError("config.json: linear_num_key_heads must divide linear_num_value_heads")
    head_dim = keys.head_dim or 256
    return replace(
        config,
        head_dim=head_dim,
        attention_scale=head_dim**-0.5,
        qk_norm=True,
        attention_gate=True,
        rotary_share=keys.rotary_share or 0.25,
        spatial_pairs=(keys.mrope_section or (11, 11, 10))[1:],
        norm_offset=1.0,
        has_draft_head=keys.mtp_num_hidden_layers == 1,
        delta_net=DeltaNetConfig(
            key_heads=keys.linear_num_key_heads,
            value_heads=keys.linear_num_value_heads,
            key_dim=keys.linear_key_head_dim,
            value_dim=keys.linear_value_head_dim,
            conv_width=keys.linear_conv_kernel_dim,
            layers=frozenset(recurrent),
        ),
    )


def _qwen3_5_moe(keys: Keys, config: ModelConfig) -> ModelConfig:
    size = required(keys.moe_intermediate_size, "moe_intermediate_size")
    experts = _experts(keys, size, True, set(range(config.num_layers)))
    experts = replace(experts, shared_size=keys.intermediate_size, shared_gate=True)
    return replace(_qwen3_5(keys, config), experts=experts)


def _deepseek_v2(keys: Keys, config: ModelConfig) -> ModelConfig:
    _require_values(keys, scoring_func="softmax", norm_topk_prob=False, rope_interleave=True)
    return _deepseek(keys, config)


def _deepseek_v3(keys: Keys, config: ModelConfig) -> ModelConfig:
    _require_values(keys, scoring_func="sigmoid", topk_method="noaux_tc")
    return replace(_deepseek(keys, config), has_draft_head=keys.mtp_num_hidden_layers == 1)


def _deepseek_v32(keys: Keys, config: ModelConfig) -> ModelConfig:
    _require_values(keys, rope_interleave=True)
    config = _deepseek_v3(keys, config)
    assert config.latent is not None
    if not keys.q_lora_rank:
        raise StartupError("config.json: q_lora_rank is missing, and the indexer needs it")
    if keys.index_head_dim < keys.qk_rope_head_dim or keys.index_head_dim % 2:
        raise StartupError("config.json: index_head_dim must be even, and hold qk_rope_head_dim")
    indexer = IndexerConfig(keys.index_n_heads, keys.index_head_dim, keys.index_topk)
    return replace(config, latent=replace(config.latent, indexer=indexer))


def _deepseek(keys: Keys, config: ModelConfig) -> ModelConfig:
    _require_values(keys, attention_bias=False, mlp_bias=False)
    if keys.qk_rope_head_dim % 2:
        raise StartupError("config.json: qk_rope_head_dim must be even")
    sizes = (keys.qk_nope_head_dim, keys.qk_rope_head_dim, keys.v_head_dim)
    head_dim = keys.qk_nope_head_dim + keys.qk_rope_head_dim
    sharpening = keys.rope.yarn_gain(keys.rope.mscale_all_dim) ** 2 if config.rope_scaling else 1
    return replace(
        config,
        num_kv_heads=1,
        head_dim=head_dim,
        attention_scale=head_dim**-0.5 * sharpening,
        latent=LatentConfig(keys.q_lora_rank, keys.kv_lora_rank, *sizes, keys.rope_interleave),
        experts=_deepseek_experts(keys),
    )


def _deepseek_experts(keys: Keys) -> ExpertsConfig:
    layers = set(range(keys.first_k_dense_replace, keys.num_hidden_layers))
    if keys.mlp_layer_types:
        if len(keys.mlp_layer_types) != keys.num_hidden_layers:
            raise StartupError("config.json: mlp_layer_types must have num_hidden_layers entries")
        layers = {n for n, kind in enumerate(keys.mlp_layer_types) if kind == "sparse"}
    size = required(keys.moe_intermediate_size, "moe_intermediate_size")
    experts = _experts(keys, size, keys.norm_topk_prob, layers)
    corrected = keys.scoring_func == "sigmoid"
    if (keys.topk_method == "noaux_tc") != corrected:
        raise StartupError("config.json: topk_method noaux_tc needs scoring_func sigmoid")
    groups, top_groups = (1, 1) if keys.topk_method == "greedy" else (keys.n_group, keys.topk_group)
    members, fewest = experts.count // groups, 2 if corrected else 1
    whole = experts.count % groups == 0 and members >= fewest
    if not whole or top_groups > groups or top_groups * members < experts.top_k:
        raise StartupError(
            f"config.json: n_group is {groups} and topk_group is {top_groups}, which cannot "
            f"choose {experts.top_k} of {experts.count} experts"
        )
    return replace(
        experts,
        shared_size=keys.n_shared_experts * size,
        corrected=corrected,
        groups=groups,
        top_groups=top_groups,
        scale=keys.routed_scaling_factor,
        float32_logits=True,
    )


FAMILIES: dict[str, Callable[[Keys, ModelConfig], ModelConfig]] = {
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
    "DeepseekV2ForCausalLM": _deepseek_v2,
    "DeepseekV3ForCausalLM": _deepseek_v3,
    "DeepseekV32ForCausalLM": _deepseek_v32,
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
_DEEPSEEK_V3_DEFAULTS = {
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
# Where transformers' defaults for a family differ from those of `Keys`.
DEFAULTS: dict[str, dict[str, Any]] = {
    "Idefics3ForConditionalGeneration": _LLAMA_DEFAULTS,
    "DeepseekV2ForCausalLM": {"q_lora_rank": 1536, "n_shared_experts": 2},
    "DeepseekV3ForCausalLM": _DEEPSEEK_V3_DEFAULTS,
    "DeepseekV32ForCausalLM": _DEEPSEEK_V3_DEFAULTS,
}


def _require_values(keys: Keys, **implemented: object) -> None:
    for key, value in implemented.items():
        if (given := getattr(keys, key)) != value:
            raise StartupError(f"config.json: {key} is {given!r}, and only {value!r} is supported")


def _experts(keys: Keys, size: int, renormalize: bool, layers: set[int]) -> ExpertsConfig:
    count = required(keys.num_experts, "num_experts")
    top_k = required(keys.num_experts_per_tok, "num_experts_per_tok")
    if top_k > count:
        raise StartupError(f"config.json: num_experts_per_tok is {top_k}, of {count} experts")
    return ExpertsConfig(count, top_k, size, renormalize, frozenset(layers))
