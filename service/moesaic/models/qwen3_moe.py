"""Qwen3 with experts."""

from moesaic.models.family import family
from moesaic.models.qwen2_moe import QwenExpertKeys
from moesaic.models.qwen3 import Qwen3Keys
from moesaic.models.spec import ModelSpec, MoeSpec, pre_norm_layer


class Qwen3MoeKeys(Qwen3Keys, QwenExpertKeys):
    """Qwen3-MoE's keys. As in transformers, all layers slide, whatever max_window_layers says."""


@family("Qwen3MoeForCausalLM", keys=Qwen3MoeKeys)
def qwen3_moe(keys: Qwen3MoeKeys) -> ModelSpec:
    routing = keys.routing(renormalize=keys.norm_topk_prob)
    moe = MoeSpec(routing=routing, width=keys.moe_intermediate_size)
    attention = keys.normed_attention(keys.window)
    return keys.model(
        pre_norm_layer(n, attention, moe if keys.has_experts(n) else keys.mlp())
        for n in keys.layers
    )
