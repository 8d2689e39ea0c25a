"""Attention: a layer's weights, and the mixer that holds every layer's pages."""

from functools import partial

import torch
from torch import Tensor, nn

from moesaic.core.layout import Slices
from moesaic.core.model_config import ModelConfig
from moesaic.core.step import PAGE_SIZE, Capacity, GraphMode, pages_for
from moesaic.kernels import ops
from moesaic.kernels.backends import choose_attention
from moesaic.kernels.inputs import HostRows, KvCache, Rotary, StepInputs
from moesaic.layers.context import StepContext
from moesaic.layers.linear import Linear, gains
from moesaic.layers.rotary import rotary_table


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
        projected = self.remember(x, ctx)
        mixed = ctx.attention.run(self.layer, len(x), ctx)
        if self.gated:
            ops.sigmoid_gate(mixed, mixed, projected[:, -mixed.shape[1] :])
        return ctx.shard.all_reduce(self.out(mixed))

    def remember(self, x: Tensor, ctx: StepContext) -> Tensor:
        """Cache the tokens' keys and values, and return all their projections."""
        projected: Tensor = self.qkv(x)
        ctx.attention.store(self.layer, projected, self.qk_norm, ctx.inputs)
        return projected


class PagedAttention:
    """Softmax attention over a paged KV cache.

    It has nothing to commit: keys past a row's length are never read.
    """

    def __init__(
        self, config: ModelConfig, capacity: Capacity, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.backend = choose_attention(config, device, dtype)
        # GPU kernels read whole pages and mask by multiplying, so a stray NaN would spread.
        # On the CPU, untouched pages take no memory.
        allocate = torch.zeros if device.type == "cuda" else torch.empty
        pages = (2, capacity.num_pages, PAGE_SIZE, config.num_kv_heads, config.head_dim)
        self.caches = {
            layer: KvCache(*allocate(pages, device=device, dtype=dtype))
            for layer in config.attention_layers
        }
        self._eps, self._draft_layer = config.norm_eps, config.num_layers
        table = rotary_table(config, pages_for(capacity.max_model_len) * PAGE_SIZE, device)
        self._rotary = Rotary(table, *config.spatial_pairs, config.spatial_interleaved)
        # Static, because the call at a graph break reads the one and writes the other.
        scratch = (capacity.max_step_tokens, config.num_heads, config.head_dim)
        self._queries = torch.zeros(scratch, device=device, dtype=dtype)
        self._results = torch.zeros_like(self._queries)

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        """Plan a step, once for all layers and outside any graph."""
        self.backend.prepare(inputs, host)
        decodes, prefills = host.num_decodes, int(host.query_lens.sum())
        parts = ((self.backend.decode, 0, decodes), (self.backend.prefill, decodes, prefills))
        self._calls = [
            partial(attend, self._results[first : first + n], self._queries[first : first + n])
            for attend, first, n in parts
            if n > 0
        ]

    def store(self, layer: int, projected: Tensor, norm: Tensor | None, inputs: StepInputs) -> None:
        queries, cache = self._queries[: len(projected)], self.caches[layer]
        ops.rotate_and_cache(queries, cache, projected, inputs, self._rotary, norm, self._eps)

    def run(self, layer: int, tokens: int, ctx: StepContext) -> Tensor:
        """Attend with the queries that were stored last."""
        queries, results, cache = self._queries[:tokens], self._results[:tokens], self.caches[layer]
        if layer == self._draft_layer:  # it only decodes, and has no entry for position 0
            self.backend.decode(results, queries, cache, first_key=1)
        elif ctx.shape.mode is GraphMode.DECODE:
            self.backend.decode(results, queries, cache)
        else:
            ctx.graph_break(partial(self._attend, cache))
        return results.flatten(1)

    def _attend(self, cache: KvCache) -> None:
        for call in self._calls:
            call(cache)
