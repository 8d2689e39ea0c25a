"""MiniMax-M2: partial rotary embedding, a norm over all heads, and experts by sigmoid scores."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from moesaic.models.family import family
from moesaic.models.keys import MoeKeys, refusal
from moesaic.models.spec import ModelSpec, MoeNames, MoeSpec, QkNorm, pre_norm_layer


class _Keys(MoeKeys):
    ROTARY_SHARE = 1

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt = 128
    rope_theta: PositiveFloat = 5e6
    rotary_dim: PositiveInt | None = None
    attn_type_list: tuple[Literal[1], ...] = ()  # 0 is M1's linear attention
    sliding_window: None = None
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    shared_intermediate_size: Literal[0] = 0
    layernorm_full_attention_beta: Literal[1] = 1
    layernorm_mlp_beta: Literal[1] = 1
    # These describe parts that no published checkpoint has.
    layernorm_linear_attention_beta: float = 1
    mlp_intermediate_size: int = 0
    shared_moe_mode: str = ""
    use_mtp: bool = False
    num_mtp_modules: int = 0
    mtp_transformer_layers: int = 0


@family("MiniMaxM2ForCausalLM", keys=_Keys)
def minimax_m2(keys: _Keys) -> ModelSpec:
    if keys.rotary_dim and keys.partial_rotary_factor is None:
        if keys.rotary_dim > keys.head_dim or keys.rotary_dim % 2:
            raise refusal("rotary_dim must be even, and at most head_dim")
        keys = keys.model_copy(update={"partial_rotary_factor": keys.rotary_dim / keys.head_dim})
    moe = MoeSpec(
        routing=replace(keys.routing(renormalize=True), corrected=True, float32_logits=True),
        width=keys.intermediate_size,
        names=MoeNames(single=("w1", "w3", "w2"), correction_in_router=False),
    )
    attention, names = keys.attention(qk_norm=QkNorm.ALL_HEADS), ("mlp", "block_sparse_moe")
    return keys.model(pre_norm_layer(n, attention, moe, names) for n in keys.layers)
