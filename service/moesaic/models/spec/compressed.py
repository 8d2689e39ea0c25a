"""Compressed attention: a short window of tokens, and entries that each sum up several.

One vector is both key and value, for all heads. docs/models.md says where the entries are kept.
"""

from dataclasses import dataclass, replace
from typing import Self

from moesaic.core.step import PAGE_SIZE
from moesaic.models.spec.latent import IndexerSpec
from moesaic.models.spec.op import Cost, HeadSplit, OpSpec, PageSpec, Usage, causal_pairs
from moesaic.models.spec.part import Part
from moesaic.models.spec.rope import RopeSpec


@dataclass(frozen=True, kw_only=True)
class CompressedSpec(OpSpec):
    MODULE = "self_attn"

    heads: int
    head_dim: int
    query_rank: int
    groups: int  # of heads. The output projection first takes each to `group_rank` values.
    group_rank: int
    window: int
    rope: RopeSpec  # neighbours among a head's last columns rotate, at an amplitude of 1
    ratio: int = 0  # the tokens that make an entry. 0 leaves only the window.
    # It chooses among the entries, whose ratio then divides a page, and each of which also pools
    # the tokens of the one before. Without it, the ratio is several pages.
    indexer: IndexerSpec | None = None
    # So many layers of such a ratio share one tensor, each in turn filling a page's one place.
    turn: int = 0

    @property
    def span(self) -> int:
        """The tokens that an entry pools."""
        return self.ratio * (2 if self.indexer else 1)

    @property
    def sources_size(self) -> int:
        """The width of what a token gives to entries: values and gates, then the indexer's."""
        if self.indexer:
            return 4 * (self.head_dim + self.indexer.head_dim)
        return 2 * self.head_dim if self.ratio else 0

    @property
    def index_heads(self) -> int:
        return self.indexer.heads if self.indexer else 0

    @property
    def queries_size(self) -> int:
        """The width of a token's queries, with the indexer's after its own."""
        indexing = self.indexer.heads * self.indexer.head_dim if self.indexer else 0
        return self.heads * self.head_dim + indexing

    @property
    def kind(self) -> Self:
        return replace(self, turn=0)

    def shard(self, part: Part) -> Self:
        """Return it with a rank's heads. Every rank has all the caches and the whole indexer."""
        heads, groups = part.heads(self.heads), part.key_heads(self.groups)
        return replace(self, heads=len(heads), groups=len(groups))

    def head_split(self) -> HeadSplit:
        return HeadSplit(
            heads=self.heads,
            key_heads=self.groups,
            width=self.groups * self.group_rank,
            description=f"{self.heads} attention heads in {self.groups} groups",
        )

    def named_caches(self) -> dict[str, PageSpec]:
        """Return its caches, by their fields in the kernels' `CompressedCache`."""
        entry = (self.head_dim,)
        caches = {"keys": PageSpec(shape=entry, window=self.window)}
        if self.ratio:
            caches["sources"] = PageSpec(shape=(self.sources_size,), window=self.span, exact=True)
        if self.indexer:
            caches["entries"] = PageSpec(shape=entry, ratio=self.ratio)
            caches["index_keys"] = PageSpec(shape=(self.indexer.head_dim,), ratio=self.ratio)
        elif self.ratio:
            caches["newest"] = PageSpec(shape=entry, window=self.span, ratio=PAGE_SIZE)
            if self.turn == 0:
                caches["entries"] = PageSpec(shape=entry, ratio=PAGE_SIZE)
        return caches

    def caches(self, max_drafts: int = 0) -> tuple[PageSpec, ...]:
        return tuple(self.named_caches().values())

    def cost(self, usage: Usage) -> Cost:
        tokens, results = usage.context, self.heads * self.head_dim
        down, grouped = self.query_rank + self.head_dim, self.groups * self.group_rank
        pooling = self.sources_size + self.index_heads
        entries, pairs = tokens / self.ratio if self.ratio else 0, causal_pairs(tokens, self.window)
        top_k = self.indexer.top_k if self.indexer else None
        read = (min(tokens, self.window) + min(entries, top_k or entries)) * self.head_dim
        products = (pairs + self.ratio * causal_pairs(entries, top_k)) * 2 * results
        indexing = self.queries_size - results
        if self.indexer and entries > self.indexer.top_k:
            read += entries * self.indexer.head_dim
            products += self.ratio * causal_pairs(entries) * indexing
        return Cost(
            weights=usage.hidden * (down + grouped) + self.query_rank * self.queries_size,
            exact_weights=usage.hidden * pooling + results * self.group_rank,
            decode_bytes=read * usage.cache_itemsize,
            prefill_products=products,
            activations=down + self.query_rank + pooling + grouped,
            buffers=self.queries_size + results + indexing + self.index_heads,
        )
