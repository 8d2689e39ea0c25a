"""Multi-head latent attention (MLA): all heads' keys and values come from one cached vector."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import ClassVar, Self

from moesaic.models.spec.op import Cost, HeadSplit, OpSpec, PageSpec, Usage, causal_pairs
from moesaic.models.spec.part import Part
from moesaic.models.spec.rope import RopeSpec


class Selection(Enum):
    """Where a sparse layer's choice of keys comes from."""

    OWN = auto()
    LAST_LAYER = auto()  # that chose. This one has no indexer's weights or cache.
    FIRST_DRAFT = auto()  # an MTP head chooses for that, and the step's other drafts see the same


@dataclass(frozen=True, slots=True, kw_only=True)
class IndexerSpec:
    """Sparse attention: small heads score all the keys, and a token attends to the best."""

    heads: int
    head_dim: int
    top_k: int
    interleaved: bool = False  # as in `LatentSpec`
    selection: Selection = Selection.OWN


@dataclass(frozen=True, kw_only=True)
class LatentSpec(OpSpec):
    MODULE = "self_attn"
    NORM_EPS: ClassVar[float] = 1e-6  # of the norms in here, whatever the model's others have

    heads: int
    query_rank: int  # 0 if queries come straight from the hidden state
    rank: int
    nope_dim: int  # a query's or key's first columns, which do not rotate
    value_dim: int
    scale: float  # of the scores
    rope: RopeSpec
    interleaved: bool  # whether a rotary pair is two neighbours, or a column of each half
    indexer: IndexerSpec | None = None

    @property
    def head_dim(self) -> int:
        return self.nope_dim + self.rope.dim

    @property
    def cached_size(self) -> int:
        """The width of a cache entry: the latent, then the rotary columns that all heads share."""
        return self.rank + self.rope.dim

    @property
    def projected_size(self) -> int:
        """The down projection's width: the queries or their compressed form, then a cache entry."""
        return (self.query_rank or self.heads * self.head_dim) + self.cached_size

    @property
    def own_indexer(self) -> IndexerSpec | None:
        """The indexer, unless the layer reuses another's choice."""
        reuses = self.indexer and self.indexer.selection is Selection.LAST_LAYER
        return None if reuses else self.indexer

    @property
    def kind(self) -> Self:
        indexer = self.indexer and replace(self.indexer, selection=Selection.OWN)
        return replace(self, indexer=indexer)

    def shard(self, part: Part) -> Self:
        """Return it with a rank's heads. Every rank has the whole latent and the whole indexer."""
        return replace(self, heads=len(part.heads(self.heads)))

    def head_split(self) -> HeadSplit:
        return HeadSplit(
            heads=self.heads,
            key_heads=1,
            width=self.heads * self.value_dim,
            description=f"{self.heads} attention heads",
        )

    def caches(self, max_drafts: int = 0) -> tuple[PageSpec, ...]:
        """Return the cache of latents, then that of the indexer's keys."""
        latents, indexer = PageSpec(shape=(self.cached_size,)), self.own_indexer
        return (latents, PageSpec(shape=(indexer.head_dim,))) if indexer else (latents,)

    def cost(self, usage: Usage) -> Cost:
        tokens, queries = usage.context, self.heads * self.head_dim
        results = self.heads * self.value_dim
        weights = usage.hidden * (self.projected_size + results) + self.query_rank * queries
        top_k = self.indexer.top_k if self.indexer else None
        read = min(tokens, top_k or tokens) * self.cached_size
        products = causal_pairs(tokens, top_k) * (queries + results)
        buffers = queries + results
        if indexer := self.own_indexer:
            width = indexer.heads * indexer.head_dim
            weights += usage.hidden * (indexer.head_dim + indexer.heads) + self.query_rank * width
            read += tokens * indexer.head_dim
            products += causal_pairs(tokens) * width * (tokens > indexer.top_k)
            buffers += width + indexer.heads
        return Cost(
            weights=weights,
            exact_weights=self.heads * (self.nope_dim + self.value_dim) * self.rank,
            decode_bytes=read * usage.cache_itemsize,
            prefill_products=products,
            activations=queries + self.cached_size,
            buffers=buffers,
        )
