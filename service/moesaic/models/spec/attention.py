"""Grouped-query attention."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Self

from moesaic.models.spec.op import Cost, HeadSplit, OpSpec, PageSpec, Usage, causal_pairs
from moesaic.models.spec.part import Part
from moesaic.models.spec.rope import RopeSpec


class QkNorm(Enum):
    """An RMS norm of queries and of keys, before they rotate."""

    EACH_HEAD = auto()
    ALL_HEADS = auto()  # as one vector


class CacheScales(NamedTuple):
    """An FP8 cache holds a layer's keys and values divided by these. Latents count as keys."""

    keys: float
    values: float


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(OpSpec):
    MODULE = "self_attn"

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the scores
    rope: RopeSpec | None
    window: int | None = None  # the most keys that a token sees, its own included
    qk_norm: QkNorm | None = None
    value_norm: bool = False  # an RMS norm of each head's values, without gains
    keys_as_values: bool = False  # the keys' projection gives the values too, before any norm
    reads_layer: int | None = None  # it has only queries, and reads that layer's keys and values
    whole_images: bool = False  # an image's tokens also see the later ones of that image
    sinks: bool = False  # each head's softmax has one more score, learnt, whose value is zero
    qkv_bias: bool = False
    out_bias: bool = False
    gated: bool = False  # the result is multiplied by the sigmoid of one more projection

    @property
    def value_dim(self) -> int:
        return self.head_dim

    @property
    def query_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_size(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def projected_size(self) -> int:
        """The width of the fused projection: queries, keys, values, then the gate."""
        projections = 2 - self.keys_as_values if self.reads_layer is None else 0
        return (1 + self.gated) * self.query_size + projections * self.key_size

    @property
    def kind(self) -> Self:
        return replace(self, rope=None, reads_layer=None)

    def shard(self, part: Part) -> Self:
        return replace(
            self,
            heads=len(part.heads(self.heads)),
            kv_heads=len(part.key_heads(self.kv_heads)),
            out_bias=self.out_bias and part.adds_bias,
        )

    def head_split(self) -> HeadSplit:
        return HeadSplit(
            heads=self.heads,
            key_heads=self.kv_heads,
            width=self.query_size,
            description=f"{self.heads} attention heads with {self.kv_heads} KV heads",
        )

    def caches(self, max_drafts: int = 0) -> tuple[PageSpec, ...]:
        """Return the cache of keys, then that of values."""
        if self.reads_layer is not None:
            return ()
        return (PageSpec(shape=(self.kv_heads, self.head_dim), window=self.window),) * 2

    def inner_sums(self, tp: int) -> int:
        return 2 * (self.qk_norm is QkNorm.ALL_HEADS)

    def cost(self, usage: Usage) -> Cost:
        seen = min(usage.context, self.window or usage.context)
        return Cost(
            weights=usage.hidden * (self.projected_size + self.query_size),
            decode_bytes=seen * 2 * self.key_size * usage.cache_itemsize,
            prefill_products=causal_pairs(usage.context, self.window) * 2 * self.query_size,
            activations=self.projected_size,
            buffers=2 * self.query_size,
        )
