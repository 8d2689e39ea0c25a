"""Gemma 4. Its full layers have fewer and larger heads, and experts may run beside each MLP."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.models.family import family
from moesaic.models.gemma import GemmaKeys, RopesByLayer
from moesaic.models.gemma4_tower import TOWER
from moesaic.models.keys import MoeKeys, required
from moesaic.models.rope_keys import RopeKeys
from moesaic.models.spec import (
    GEGLU,
    AttentionSpec,
    Beside,
    ModelSpec,
    MoeNames,
    MoeSpec,
    Sublayer,
)

_ROPES = RopesByLayer(
    sliding_attention=RopeKeys(rope_theta=1e4),
    full_attention=RopeKeys(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25),
)


class _LayerKeys(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4Keys(GemmaKeys, MoeKeys):
    PROPORTIONAL_ROPE = True

    vocab_size: PositiveInt = 262144
    num_hidden_layers: PositiveInt = 30
    sliding_window: PositiveInt = 512
    rope_parameters: RopesByLayer = _ROPES  # type: ignore[assignment]
    rope_scaling: None = None
    attention_k_eq_v: bool = False
    use_bidirectional_attention: Literal["vision"] | None = None
    # Published configs have the first two. transformers saves the third in their place.
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, _LayerKeys] | None = None
    enable_moe_block: bool = False
    num_experts_per_tok: PositiveInt | None = Field(
        default=None, validation_alias=any_spelling("top_k_experts")
    )
    moe_intermediate_size: PositiveInt | None = None
    hidden_size_per_layer_input: Literal[0]
    vocab_size_per_layer_input: int = 262144
    num_kv_shared_layers: Literal[0] = 0
    use_double_wide_mlp: bool = False  # in the layers that share keys and values
    audio_config: None = None

    def layer_attention(self, number: int, window: int | None) -> AttentionSpec:
        ropes, doubles = self.rope_parameters, self.attention_k_eq_v and not window
        own = _LayerKeys()
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(number, own)
        elif not window:
            kv_heads = self.num_global_key_value_heads if doubles else None
            own = _LayerKeys(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        rope = ropes.sliding_attention if window else ropes.full_attention
        return replace(
            self.attention_with(window, rope_parameters=rope, **own.model_dump(exclude_none=True)),
            scale=1.0,
            value_norm=True,
            keys_as_values=doubles,
            whole_images=bool(window and self.use_bidirectional_attention),
        )

    def experts(self, number: int) -> Sublayer:
        routing = replace(
            self.routing(renormalize=True),
            logit_scale=self.hidden_size**-0.5,
            expert_scales=True,
            float32_logits=True,
        )
        width = required(self.moe_intermediate_size, "moe_intermediate_size")
        names = MoeNames(routers=("router.proj",))
        return Sublayer(
            layer=number,
            op=MoeSpec(routing=routing, width=width, activation=GEGLU, names=names),
            pre_norm="pre_feedforward_layernorm_2",
            post_norm="post_feedforward_layernorm_2",
            names=("", "moe"),
            beside=Beside(router_gains="router.scale", joint_norm="post_feedforward_layernorm"),
        )


@family("Gemma4ForCausalLM", keys=Gemma4Keys)
@family("Gemma4ForConditionalGeneration", keys=Gemma4Keys, tower=TOWER)
def gemma4(keys: Gemma4Keys) -> ModelSpec:
    windows = [*keys.layer_windows(keys.sliding_window, 6)[:-1], None]  # as transformers forces

    def layer(n: int) -> list[Sublayer]:
        attention, mlp = keys.layer(n, keys.layer_attention(n, windows[n]))
        sublayers = [attention, mlp]
        if keys.enable_moe_block:
            mlp = replace(mlp, post_norm="post_feedforward_layernorm_1")
            sublayers = [attention, mlp, keys.experts(n)]
        return [*sublayers[:-1], replace(sublayers[-1], stream_scale="layer_scalar")]

    return keys.model(map(layer, keys.layers))
