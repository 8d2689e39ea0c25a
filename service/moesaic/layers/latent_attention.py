"""Multi-head latent attention: a layer's weights, and the mixer that holds every layer's pages."""

import torch.nn.functional as F
from torch import Tensor, nn

from moesaic.core.layout import Slices
from moesaic.core.model_config import IndexerConfig, LatentConfig, ModelConfig
from moesaic.core.step import Capacity
from moesaic.kernels import ops
from moesaic.kernels.backends import choose_latent_attention
from moesaic.kernels.inputs import Indexing, Latents
from moesaic.layers.context import StepContext
from moesaic.layers.linear import ExactLinear, Linear, parameter
from moesaic.layers.paged_mixer import PagedMixer

_EPS = 1e-6  # of the norms in here, whatever the config gives the others


class Indexer(nn.Module):
    """Whole on every rank, so that all choose the same keys without a word."""

    def __init__(self, hidden: int, query_rank: int, config: IndexerConfig) -> None:
        super().__init__()
        self.query = Linear(query_rank, config.heads * config.head_dim)
        self.key = Linear(hidden, config.head_dim)
        self.key_gain, self.key_bias = (parameter(config.head_dim, float32=True) for _ in range(2))
        self.head_weights = ExactLinear(hidden, config.heads)

    def forward(
        self, x: Tensor, compressed: Tensor, into: Indexing, angles: Tensor, ctx: StepContext
    ) -> None:
        key = self.key(x).float()
        key = F.layer_norm(key, key.shape[1:], self.key_gain, self.key_bias, _EPS)
        queries = into.queries[: len(x)]
        ops.cache_index_keys(queries, into.keys, self.query(compressed), key, ctx.inputs, angles)
        self.head_weights(x, into.head_weights[: len(x)])


class LatentAttention(nn.Module):
    """Ranks split the heads. Each caches the whole latent."""

    def __init__(
        self, config: ModelConfig, latent: LatentConfig, slices: Slices, layer: int
    ) -> None:
        super().__init__()
        self.layer, self.config = layer, latent
        hidden, heads, rank = config.hidden_size, len(slices.heads), latent.query_rank
        queries = heads * config.head_dim
        self.down = Linear(hidden, (rank or queries) + latent.cached_size)
        self.query_norm = parameter(rank) if rank else None
        self.query_up = Linear(rank, queries) if rank else None
        self.latent_norm = parameter(latent.rank)
        # Never FP8: the absorbed form multiplies by it across its blocks of scales.
        self.expansion = parameter(heads, latent.plain_dim + latent.value_dim, latent.rank)
        self.out = Linear(heads * latent.value_dim, hidden)
        self.indexer = Indexer(hidden, rank, latent.indexer) if latent.indexer else None

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor:
        assert isinstance(ctx.attention, LatentPages)
        self.remember(x, ctx)
        mixed = ctx.attention.run(self.layer, self.expansion, len(x), ctx)
        return ctx.shard.all_reduce(self.out(mixed))

    def remember(self, x: Tensor, ctx: StepContext) -> None:
        """Cache the tokens' latents."""
        pages = ctx.attention
        assert isinstance(pages, LatentPages)
        query, latent = self.down(x).tensor_split([-self.config.cached_size], dim=1)
        if self.query_norm is not None and self.query_up is not None:
            compressed = query.new_empty(query.shape)
            ops.rms_norm(compressed, query, self.query_norm, _EPS)
            query = self.query_up(compressed)
            if self.indexer is not None:
                self.indexer(x, compressed, pages.indexing[self.layer], pages.angles, ctx)
        pages.store(self.layer, query, latent, self.latent_norm, ctx)


class LatentPages(PagedMixer[Latents]):
    def __init__(
        self, config: ModelConfig, latent: LatentConfig, capacity: Capacity, like: Tensor
    ) -> None:
        backend = choose_latent_attention(config, capacity, like.device, like.dtype)
        super().__init__(config, capacity, like, backend)
        layers, self._interleaved = config.attention_layers, latent.interleaved
        self._caches = {layer: self._allocate_pages(latent.cached_size) for layer in layers}
        self.indexing: dict[int, Indexing] = {}
        if indexer := latent.indexer:
            queries = like.new_zeros((capacity.max_step_tokens, indexer.heads, indexer.head_dim))
            weights = like.new_zeros(queries.shape[:2])
            for layer in layers:
                keys = self._allocate_pages(indexer.head_dim)
                self.indexing[layer] = Indexing(keys, queries, weights)

    def store(
        self, layer: int, query: Tensor, latent: Tensor, gain: Tensor, ctx: StepContext
    ) -> None:
        targets = (self._queries[: len(query)], self._caches[layer])
        rotary = (self.angles, self._interleaved)
        ops.cache_latents(*targets, query, latent, gain, ctx.inputs, *rotary, _EPS)

    def run(self, layer: int, expansion: Tensor, tokens: int, ctx: StepContext) -> Tensor:
        memory = Latents(self._caches[layer], expansion, self.indexing.get(layer))
        return self._run(layer, memory, tokens, ctx)
