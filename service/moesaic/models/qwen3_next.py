"""Qwen3-Next and Qwen3-Coder-Next: Gated DeltaNet beside gated attention, and an MTP head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.models.family import family
from moesaic.models.keys import Keys, refusal
from moesaic.models.qwen2_moe import QwenExpertKeys
from moesaic.models.spec import (
    DeltaNetSpec,
    DraftSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    MropeSections,
    NormSpec,
    Op,
    QkNorm,
    pre_norm_layer,
)


class HybridKeys(Keys):
    """The keys that Qwen3-Next and Qwen3.5 share."""

    ROTARY_SHARE = 0.25

    head_dim: PositiveInt = 256
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: Literal[16, 32, 64, 128] = 128
    linear_value_head_dim: Literal[16, 32, 64, 128] = 128
    linear_conv_kernel_dim: int = Field(default=4, ge=2, le=16)
    output_gate_type: Literal["silu", "swish"] = "silu"
    mtp_num_hidden_layers: int = Field(default=0, validation_alias=any_spelling("num_mtp_layers"))
    mtp_use_dedicated_embeddings: Literal[False] = False

    def delta_net(self) -> DeltaNetSpec:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise refusal("linear_num_key_heads must divide linear_num_value_heads")
        return DeltaNetSpec(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_width=self.linear_conv_kernel_dim,
        )

    def recurrent_layers(self) -> list[bool]:
        recurrent = [(n + 1) % self.full_attention_interval != 0 for n in self.layers]
        if self.layer_types:
            kinds = self.each_layer("layer_types", self.layer_types)
            recurrent = [kind == "linear_attention" for kind in kinds]
        if len(set(recurrent)) < 2:
            raise refusal("layer_types must hold both kinds of layer")
        return recurrent


class _Keys(HybridKeys, QwenExpertKeys):
    num_key_value_heads: PositiveInt | None = 2
    norm_topk_prob: bool = True
    shared_expert_intermediate_size: PositiveInt = 512
    # The published configs do not mention the head that the weights have.
    mtp_num_hidden_layers: int = Field(default=1, validation_alias=any_spelling("num_mtp_layers"))


@family("Qwen3NextForCausalLM", keys=_Keys)
def qwen3_next(keys: _Keys) -> ModelSpec:
    moe = MoeSpec(
        routing=keys.routing(renormalize=keys.norm_topk_prob),
        width=keys.moe_intermediate_size,
        shared=MlpSpec(width=keys.shared_expert_intermediate_size),
        shared_gate=True,
    )
    feed_forwards = [moe if keys.has_experts(n) else keys.mlp() for n in keys.layers]
    return hybrid(keys, replace(keys.delta_net(), by_key_head=True), [*feed_forwards, moe])


def hybrid(
    keys: HybridKeys,
    delta_net: DeltaNetSpec,
    feed_forwards: Sequence[Op],
    mrope: MropeSections | None = None,
) -> ModelSpec:
    """`feed_forwards` has each layer's, and last the MTP head's."""
    bias = keys.attention_bias
    attention = keys.attention(qkv_bias=bias, out_bias=bias, qk_norm=QkNorm.EACH_HEAD, mrope=mrope)
    attention = replace(attention, gated=True)
    model = keys.model(
        pre_norm_layer(n, delta_net if recurrent else attention, feed_forwards[n])
        for n, recurrent in enumerate(keys.recurrent_layers())
    )
    draft = DraftSpec(
        sublayers=pre_norm_layer(keys.num_hidden_layers, attention, feed_forwards[-1]),
        root="mtp",
        layer_root="mtp.layers.0",
        embedding_norm="pre_fc_norm_embedding",
        hidden_norm="pre_fc_norm_hidden",
        join="fc",
        final_norm="norm",
    )
    return replace(
        model,
        norm=NormSpec(eps=keys.rms_norm_eps, offset=1.0),
        draft=draft if keys.mtp_num_hidden_layers == 1 else None,
        draft_root=draft.root,
    )
