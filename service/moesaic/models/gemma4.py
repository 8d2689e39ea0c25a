"""Gemma 4. Its full layers have larger heads, and experts may run beside each MLP.

The small models have per-layer embeddings, and their last layers reuse earlier keys and values.
"""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.models.family import family
from moesaic.models.gemma import GemmaKeys, RopesByLayer
from moesaic.models.gemma4_tower import TOWER
from moesaic.models.keys import MoeKeys, refusal, required
from moesaic.models.rope_keys import RopeKeys
from moesaic.models.spec import (
    GEGLU,
    AttentionSpec,
    Beside,
    LayerInputSpec,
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
    hidden_size_per_layer_input: NonNegativeInt = 256
    pad_token_id: NonNegativeInt = 0
    vocab_size_per_layer_input: int = 262144
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False  # in the layers that share keys and values
    audio_config: dict[str, object] | None = None  # that tower is left out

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

    def attentions(self) -> list[AttentionSpec]:
        windows = [*self.layer_windows(self.sliding_window, 6)[:-1], None]  # as transformers forces
        own = list(map(self.layer_attention, self.layers, windows))
        writers = own[: max(len(own) - self.num_kv_shared_layers, 0)]
        last = {each.window: n for n, each in enumerate(writers)}
        for n in self.layers[len(writers) :]:
            if (source := last.get(own[n].window)) is None or own[source] != own[n]:
                raise refusal(f"num_kv_shared_layers leaves layer {n} none like it to read from")
            own[n] = replace(own[n], reads_layer=source)
        return own

    def layer_input(self, number: int) -> Sublayer:
        if self.vocab_size_per_layer_input < max(self.vocab_size, self.pad_token_id + 1):
            raise refusal("vocab_size_per_layer_input must cover vocab_size and pad_token_id")
        op = LayerInputSpec(
            width=self.hidden_size_per_layer_input,
            vocab_size=self.vocab_size_per_layer_input,
            image_stand_in=self.pad_token_id,
        )
        return Sublayer(layer=number, op=op, post_norm="post_per_layer_input_norm")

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
    def layer(n: int, attention: AttentionSpec) -> list[Sublayer]:
        is_wide = keys.use_double_wide_mlp and attention.reads_layer is not None
        sublayers = keys.layer(n, attention, keys.intermediate_size * (1 + is_wide))
        if keys.enable_moe_block:
            sublayers[1] = replace(sublayers[1], post_norm="post_feedforward_layernorm_1")
            sublayers.append(keys.experts(n))
        if keys.hidden_size_per_layer_input:
            sublayers.append(keys.layer_input(n))
        return [*sublayers[:-1], replace(sublayers[-1], stream_scale="layer_scalar")]

    return keys.model(map(layer, keys.layers, keys.attentions()))
