"""Multi-head latent attention (MLA)."""

import torch.nn.functional as F
from torch import Tensor, nn

from moesaic.kernels import ops
from moesaic.kernels.pool_inputs import PoolWeights
from moesaic.layers.context import StepContext
from moesaic.layers.linear import ExactLinear, Linear, parameter
from moesaic.layers.pages import LatentPages
from moesaic.models.spec import IndexerSpec, LatentSpec
from moesaic.parallel.collectives import Unsummed


class Indexer(nn.Module):
    """Sparse attention's indexer. Each rank holds all of it, so all agree without an exchange."""

    def __init__(self, spec: IndexerSpec, hidden: int, query_rank: int) -> None:
        super().__init__()
        self._interleaved = spec.interleaved
        self.query = Linear(query_rank, spec.heads * spec.head_dim)
        self.key = Linear(hidden, spec.head_dim)
        self.key_gain, self.key_bias = (parameter(spec.head_dim, float32=True) for _ in range(2))
        self.head_weights = ExactLinear(hidden, spec.heads)

    def forward(
        self, x: Tensor, compressed: Tensor, pages: LatentPages, layer: int, ctx: StepContext
    ) -> None:
        into, angles = pages.indexing[layer], pages.angles
        key = self.key(x).float()
        key = F.layer_norm(key, key.shape[1:], self.key_gain, self.key_bias, IndexerSpec.NORM_EPS)
        queries, query = into.queries[: len(x)], self.query(compressed)
        ops.cache_index_keys(queries, into.keys, query, key, ctx.inputs, angles, self._interleaved)
        self.head_weights(x, into.head_weights[: len(x)])


class PoolingIndexer(nn.Module):
    """An indexer without rotary embedding, in which each run of a few tokens shares one key."""

    def __init__(self, spec: IndexerSpec, hidden: int, query_rank: int) -> None:
        super().__init__()
        self.query = Linear(query_rank, spec.heads * spec.head_dim)
        # The key, its gates, and the heads' weights.
        self.projection = ExactLinear(hidden, 2 * spec.head_dim + spec.heads)
        self.key_gain, self.key_bias = (parameter(spec.head_dim, float32=True) for _ in range(2))
        self.gate_bias = parameter(spec.tokens_per_key, spec.head_dim, float32=True)

    def forward(
        self, x: Tensor, compressed: Tensor, pages: LatentPages, layer: int, ctx: StepContext
    ) -> None:
        self.query(compressed, pages.indexing[layer].queries[: len(x)].flatten(1))
        weights = PoolWeights(self.key_gain, self.key_bias, self.gate_bias)
        pages.pool(layer, self.projection(x), weights, ctx.inputs, ctx.shape.mode)


class LatentAttention(nn.Module):
    def __init__(self, spec: LatentSpec, hidden: int, layer: int) -> None:
        """`spec` has this rank's sizes."""
        super().__init__()
        self.spec, self.layer, rank = spec, layer, spec.query_rank
        self.down = Linear(hidden, spec.projected_size)
        self.query_norm = parameter(rank) if rank else None
        self.query_up = Linear(rank, spec.heads * spec.head_dim) if rank else None
        self.latent_norm = parameter(spec.rank)
        # Never quantised: the absorbed form multiplies by it across any blocks of scales.
        self.expansion = parameter(spec.heads, spec.nope_dim + spec.value_dim, spec.rank)
        self.out = Linear(spec.heads * spec.value_dim, hidden)
        self.indexer: Indexer | PoolingIndexer | None = None
        if own := spec.own_indexer:
            self.indexer = (PoolingIndexer if own.pool else Indexer)(own, hidden, rank)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor | Unsummed:
        self.remember(x, ctx)
        pages = ctx.caches.latents[self.layer]
        attended = pages.attend(self.layer, self.expansion, len(x), ctx.shape.mode, ctx.graph_break)
        return ctx.shard.to_sum(self.out(attended))

    def remember(self, x: Tensor, ctx: StepContext) -> None:
        """Cache the tokens' latents."""
        pages = ctx.caches.latents[self.layer]
        query, latent = self.down(x).tensor_split([-self.spec.cached_size], dim=1)
        if self.query_norm is not None and self.query_up is not None:
            compressed = query.new_empty(query.shape)
            ops.rms_norm(compressed, query, self.query_norm, self.spec.norm_eps)
            query = self.query_up(compressed)
            if self.indexer is not None:
                self.indexer(x, compressed, pages, self.layer, ctx)
        pages.store(self.layer, query, latent, self.latent_norm, ctx.inputs)
