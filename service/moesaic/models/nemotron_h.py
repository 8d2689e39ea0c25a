"""Nemotron-H and Nemotron 3. A layer is one operation: Mamba-2, attention, an MLP or experts."""

import math
from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.models.deepseek import V3ExpertKeys, routing
from moesaic.models.family import family
from moesaic.models.keys import refusal
from moesaic.models.spec import (
    RELU2,
    DraftSpec,
    Mamba2Spec,
    MlpSpec,
    ModelSpec,
    MoeNames,
    MoeSpec,
    Op,
    Sublayer,
)

# A config names its layers in a list, or in a pattern of these letters.
_LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}
# As Nano and Super write it, as Ultra does, and as transformers 5 does.
_NO_LIMIT = (0, math.inf), (0, 1e308), (0, {"__float__": "Infinity"})
# Keys for training or for other kernels, and copies of keys that are read.
_UNREAD = AliasChoices(
    *("chunk_size", "mamba_chunk_size", "expand", "mamba_expand", "time_step_rank"),
    *("time_step_min", "time_step_max", "time_step_floor"),
    *("mamba_dt_min", "mamba_dt_max", "mamba_dt_init_floor"),
    *("use_mamba_kernels", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap"),
    *("num_logits_to_keep", "rescale_prenorm_residual"),
    *("norm_eps", "mamba_num_groups", "mamba_state_dim", "num_query_groups"),
)


def _either(default: Any, *names: str, **bounds: Any) -> Any:
    return Field(default=default, validation_alias=AliasChoices(*names), **bounds)


class _Keys(V3ExpertKeys):
    num_hidden_layers: NonNegativeInt = 0  # transformers leaves it out
    layers_block_type: tuple[str, ...] = ()
    hybrid_override_pattern: str = ""
    intermediate_size: PositiveInt = 21504
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt = _either(128, "head_dim", "attention_head_dim")
    rms_norm_eps: PositiveFloat = _either(1e-5, "layer_norm_epsilon")
    hidden_act: Literal["relu2"] = _either("relu2", "mlp_hidden_act")  # type: ignore[assignment]
    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = Field(default=64, le=128)
    n_groups: PositiveInt = _either(8, "mamba_n_groups", "n_groups")
    ssm_state_size: Literal[16, 32, 64, 128, 256] = 128
    conv_kernel: int = _either(4, "mamba_d_conv", "conv_kernel", ge=2, le=16)
    use_conv_bias: bool = _either(True, "mamba_conv_bias", "use_conv_bias")
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    time_step_limit: tuple[float, Any] = _either(_NO_LIMIT[0], "mamba_dt_limit", "time_step_limit")
    num_experts: PositiveInt = Field(default=8, validation_alias=any_spelling("num_experts"))
    num_experts_per_tok: PositiveInt = 2
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    n_shared_experts: Literal[1] = 1
    moe_latent_size: PositiveInt | None = None
    mtp_layers_block_type: tuple[str, ...] = ()
    mtp_hybrid_override_pattern: str = "*E"
    attention_bias: Literal[False] = False
    use_bias: Literal[False] = False
    mamba_proj_bias: Literal[False] = False
    residual_in_fp32: Literal[False] = False
    sliding_window: None = None
    unread: Any = Field(default=None, validation_alias=_UNREAD)


@family("NemotronHForCausalLM", keys=_Keys)
def nemotron_h(keys: _Keys) -> ModelSpec:
    pattern = _pattern(keys)
    model = keys.model(
        [Sublayer(layer=n, op=_op(keys, letter), pre_norm="norm", names=("mixer",))]
        for n, letter in enumerate(pattern)
    )
    return replace(
        model,
        embedding_name="embeddings",
        final_norm_name="norm_f",
        draft=_draft(keys, layer=len(pattern)),
        draft_root="mtp",
    )


def _pattern(keys: _Keys) -> str:
    """Return a letter for each layer. As in transformers, the list overrules the pattern."""
    key = "layers_block_type" if keys.layers_block_type else "hybrid_override_pattern"
    pattern = [_LETTERS.get(kind, kind) for kind in getattr(keys, key)]
    if not pattern:
        raise refusal(f"{key} is missing")
    if unknown := set(pattern) - set(_LETTERS.values()):
        raise refusal(f"{key} has a layer {min(unknown)!r}, which is not supported")
    if "*" not in pattern:
        raise refusal(f"{key} must have an attention layer")
    return "".join(keys.each_layer(key, pattern) if keys.num_hidden_layers else pattern)


def _op(keys: _Keys, letter: str) -> Op:
    match letter:
        case "M":
            return _mamba(keys)
        case "*":
            return replace(keys.attention(), rope=None)
        case "-":
            return MlpSpec(width=keys.intermediate_size, activation=RELU2)
        case _:
            return _moe(keys)


def _mamba(keys: _Keys) -> Mamba2Spec:
    if keys.mamba_num_heads % keys.n_groups:
        raise refusal("n_groups must divide mamba_num_heads")
    if keys.time_step_limit not in _NO_LIMIT:
        raise refusal(f"time_step_limit is {list(keys.time_step_limit)}, and must be [0, Infinity]")
    return Mamba2Spec(
        key_heads=keys.n_groups,
        value_heads=keys.mamba_num_heads,
        key_dim=keys.ssm_state_size,
        value_dim=keys.mamba_head_dim,
        conv_width=keys.conv_kernel,
        conv_bias=keys.use_conv_bias,
    )


def _moe(keys: _Keys) -> MoeSpec:
    stacked = (("experts.up_proj", "experts.down_proj"),)
    return MoeSpec(
        routing=routing(keys),
        width=keys.moe_intermediate_size,
        activation=RELU2,
        shared=MlpSpec(width=keys.moe_shared_expert_intermediate_size, activation=RELU2),
        latent_size=keys.moe_latent_size,
        names=MoeNames(stacked=stacked, shared="shared_experts"),
    )


def _draft(keys: _Keys, layer: int) -> DraftSpec | None:
    """Return the MTP head, if it is attention and then a feed-forward. We number both as one."""
    kinds = keys.mtp_layers_block_type or keys.mtp_hybrid_override_pattern
    pattern = "".join(_LETTERS.get(kind, kind) for kind in kinds)
    if keys.mtp_num_hidden_layers != 1 or pattern not in ("*E", "*-"):
        return None
    return DraftSpec(
        sublayers=tuple(
            Sublayer(layer=layer, op=_op(keys, letter), pre_norm=f"{n}.norm", names=(f"{n}.mixer",))
            for n, letter in enumerate(pattern)
        ),
        root="mtp",
        layer_root="mtp.layers",
        embedding_norm="layers.0.enorm",
        hidden_norm="layers.0.hnorm",
        join="layers.0.eh_proj",
        final_norm="layers.1.final_layernorm",
    )
