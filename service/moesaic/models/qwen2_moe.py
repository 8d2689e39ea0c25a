"""Qwen2-MoE and Qwen1.5-MoE: Qwen2's attention, and experts beside a gated shared one."""

from pydantic import PositiveInt

from moesaic.models.family import family
from moesaic.models.keys import MoeKeys
from moesaic.models.qwen2 import Qwen2Keys
from moesaic.models.spec import MlpSpec, ModelSpec, MoeSpec, pre_norm_layer


class QwenExpertKeys(MoeKeys):
    """The keys that say where Qwen's models have experts."""

    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def has_experts(self, layer: int) -> bool:
        return (layer + 1) % self.decoder_sparse_step == 0 and layer not in self.mlp_only_layers


class _Keys(Qwen2Keys, QwenExpertKeys):
    num_key_value_heads: PositiveInt | None = 16
    qkv_bias: bool = True
    shared_expert_intermediate_size: PositiveInt = 5632


@family("Qwen2MoeForCausalLM", keys=_Keys)
def qwen2_moe(keys: _Keys) -> ModelSpec:
    moe = MoeSpec(
        routing=keys.routing(renormalize=keys.norm_topk_prob),
        width=keys.moe_intermediate_size,
        shared=MlpSpec(width=keys.shared_expert_intermediate_size),
        shared_gate=True,
    )
    # Unlike Qwen2's, the layers that slide are the even ones below max_window_layers.
    windows = keys.windows(keys.window, range(0, keys.max_window_layers, 2))
    return keys.model(
        pre_norm_layer(
            n,
            keys.attention(qkv_bias=keys.qkv_bias, window=window),
            moe if keys.has_experts(n) else keys.mlp(),
        )
        for n, window in enumerate(windows)
    )
