"""Attention: a layer's weights, and the mixer that holds every layer's pages."""

from functools import partial

import torch
from torch import Tensor, nn

from moesaic.core.layout import Slices
from moesaic.core.model_config import ModelConfig
from moesaic.core.step import PAGE_SIZE, Capacity, GraphMode, pages_for
from moesaic.kernels import ops
from moesaic.kernels.backends import choose_attention
from moesaic.kernels.inputs import HostRows, KvCache, StepInputs
from moesaic.layers.context import StepContext
from moesaic.layers.linear import Linear, parameter
from moesaic.layers.rotary import rotary_table


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, slices: Slices, layer: int) -> None:
        super().__init__()
        config = slices.narrow(config)
        self.layer = layer
        self.qkv = Linear(config.hidden_size, config.qkv_size, bias=config.qkv_bias)
        self.qk_norm = parameter(2, config.head_dim) if config.qk_norm else None
        width = config.num_heads * config.head_dim
        out_bias = config.attention_out_bias and slices.adds_bias
        self.out = Linear(width, config.hidden_size, bias=out_bias)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor:
        mixed = ctx.mixer.run(self.layer, self.qkv(x), self.qk_norm, ctx)
        return ctx.shard.all_reduce(self.out(mixed))


class PagedAttention:
    """The `Mixer` for softmax attention over a paged KV cache."""

    def __init__(
        self, config: ModelConfig, capacity: Capacity, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.backend = choose_attention(config, device, dtype)
        # GPU kernels read whole pages and mask by multiplying, so a stray NaN would spread.
        # On the CPU, untouched pages take no memory.
        allocate = torch.zeros if device.type == "cuda" else torch.empty
        pages = (2, capacity.num_pages, PAGE_SIZE, config.num_kv_heads, config.head_dim)
        self.caches = [
            KvCache(*allocate(pages, device=device, dtype=dtype)) for _ in range(config.num_layers)
        ]
        self._eps = config.norm_eps
        self._rotary = rotary_table(config, pages_for(capacity.max_model_len) * PAGE_SIZE, device)
        # Static, because the call at a graph break reads the one and writes the other.
        scratch = (capacity.max_step_tokens, config.num_heads, config.head_dim)
        self._queries = torch.zeros(scratch, device=device, dtype=dtype)
        self._results = torch.zeros_like(self._queries)

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        self.backend.prepare(inputs, host)
        decodes, prefills = host.num_decodes, int(host.query_lens.sum())
        parts = ((self.backend.decode, 0, decodes), (self.backend.prefill, decodes, prefills))
        self._calls = [
            partial(attend, self._results[first : first + n], self._queries[first : first + n])
            for attend, first, n in parts
            if n > 0
        ]

    def run(self, layer: int, projected: Tensor, gains: Tensor | None, ctx: StepContext) -> Tensor:
        tokens, cache = len(projected), self.caches[layer]
        queries, results = self._queries[:tokens], self._results[:tokens]
        ops.rotate_and_cache(queries, cache, projected, ctx.inputs, self._rotary, gains, self._eps)
        if ctx.shape.mode is GraphMode.DECODE:
            self.backend.decode(results, queries, cache)
        else:
            ctx.graph_break(partial(self._attend, cache))
        return results.flatten(1)

    def commit(self, inputs: StepInputs) -> None:
        """Keys past a row's length are never read, so the length alone discards them."""

    def _attend(self, cache: KvCache) -> None:
        for call in self._calls:
            call(cache)
