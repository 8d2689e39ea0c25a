"""Attention: a layer's weights, and the mixer that holds every layer's pages."""

from torch import Tensor, nn

from moesaic.core.layout import Slices
from moesaic.core.model_config import ModelConfig
from moesaic.core.step import Capacity
from moesaic.kernels import ops
from moesaic.kernels.backends import choose_attention
from moesaic.kernels.inputs import KvCache, Rotary, StepInputs
from moesaic.layers.context import StepContext
from moesaic.layers.linear import Linear, gains
from moesaic.layers.paged_mixer import PagedMixer


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, slices: Slices, layer: int) -> None:
        super().__init__()
        config = slices.narrow(config)
        self.layer, self.gated = layer, config.attention_gate
        self.qkv = Linear(config.hidden_size, config.qkv_size, bias=config.qkv_bias)
        self.qk_norm = gains(config, 2, config.head_dim) if config.qk_norm else None
        width = config.num_heads * config.head_dim
        out_bias = config.attention_out_bias and slices.adds_bias
        self.out = Linear(width, config.hidden_size, bias=out_bias)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor:
        assert isinstance(ctx.attention, KeyValuePages)
        projected = self.remember(x, ctx)
        mixed = ctx.attention.run(self.layer, len(x), ctx)
        if self.gated:
            ops.sigmoid_gate(mixed, mixed, projected[:, -mixed.shape[1] :])
        return ctx.shard.all_reduce(self.out(mixed))

    def remember(self, x: Tensor, ctx: StepContext) -> Tensor:
        """Cache the tokens' keys and values, and return all their projections."""
        assert isinstance(ctx.attention, KeyValuePages)
        projected: Tensor = self.qkv(x)
        ctx.attention.store(self.layer, projected, self.qk_norm, ctx.inputs)
        return projected


class KeyValuePages(PagedMixer[KvCache]):
    def __init__(self, config: ModelConfig, capacity: Capacity, like: Tensor) -> None:
        super().__init__(config, capacity, like, choose_attention(config, like.device, like.dtype))
        entry = (config.num_kv_heads, config.head_dim)
        self._caches = {
            layer: KvCache(self._allocate_pages(*entry), self._allocate_pages(*entry))
            for layer in config.attention_layers
        }
        self._rotary = Rotary(self.angles, *config.spatial_pairs, config.spatial_interleaved)

    def store(self, layer: int, projected: Tensor, norm: Tensor | None, inputs: StepInputs) -> None:
        queries = self._queries[: len(projected)]
        cache = self._caches[layer]
        eps = self._config.norm_eps
        ops.rotate_and_cache(queries, cache, projected, inputs, self._rotary, norm, eps)

    def run(self, layer: int, tokens: int, ctx: StepContext) -> Tensor:
        return self._run(layer, self._caches[layer], tokens, ctx)
