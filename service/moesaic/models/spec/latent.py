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

    NORM_EPS: ClassVar[float] = 1e-6  # of its keys' layer norm

    heads: int
    head_dim: int
    top_k: int  # tokens
    interleaved: bool = False  # as in `LatentSpec`
    selection: Selection = Selection.OWN
    # If given, runs of so many tokens share a key, and the unfinished run is seen besides `top_k`.
    pool: int | None = None
    shifted: bool = False  # its pools begin at position 1, as an MTP head's keys do

    @property
    def tokens_per_key(self) -> int:
        return self.pool or 1

    @property
    def most_seen(self) -> int:
        """The most tokens that one attends to."""
        return self.top_k + self.tokens_per_key - 1

    def ring_size(self, max_drafts: int) -> int:
        """Return how many members of pools a slot keeps, so drafts overwrite none that it needs."""
        return self.pool + max_drafts if self.pool and not self.shifted else 0

    def caches(self) -> tuple[PageSpec, ...]:
        """Return the cache of its keys, and if its pools cross pages, that of their members."""
        keys = PageSpec(shape=(self.head_dim,), ratio=self.tokens_per_key)
        return (keys, PageSpec(shape=(2 * self.head_dim,), exact=True)) if self.shifted else (keys,)


@dataclass(frozen=True, kw_only=True)
class LatentSpec(OpSpec):
    MODULE = "self_attn"

    heads: int
    query_rank: int  # 0 if queries come straight from the hidden state
    rank: int
    nope_dim: int  # a query's or key's first columns, which do not rotate
    value_dim: int
    scale: float  # of the scores
    rope: RopeSpec  # which may have no columns
    interleaved: bool  # whether a rotary pair is two neighbours, or a column of each half
    indexer: IndexerSpec | None = None
    norm_eps: float = 1e-6  # DeepSeek's, whatever the model's other norms have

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
        indexer = self.indexer and replace(self.indexer, selection=Selection.OWN, shifted=False)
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
        """Return the cache of latents, then the indexer's."""
        latents, indexer = PageSpec(shape=(self.cached_size,)), self.own_indexer
        return (latents, *indexer.caches()) if indexer else (latents,)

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
            projected = indexer.head_dim * (2 if indexer.pool else 1) + indexer.heads
            weights += usage.hidden * projected + self.query_rank * width
            read += tokens * indexer.head_dim / indexer.tokens_per_key
            scored = causal_pairs(tokens) / indexer.tokens_per_key
            products += scored * width * (tokens > indexer.most_seen)
            buffers += width + indexer.heads
        return Cost(
            weights=weights,
            exact_weights=self.heads * (self.nope_dim + self.value_dim) * self.rank,
            decode_bytes=read * usage.cache_itemsize,
            prefill_products=products,
            activations=queries + self.cached_size,
            buffers=buffers,
        )
