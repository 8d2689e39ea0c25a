"""What the spec of every operation states: how it is sharded, what it caches, and its cost."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod
from typing import ClassVar, Literal, Self

from moesaic.models.spec.part import Part


@dataclass(frozen=True, slots=True, kw_only=True)
class PageSpec:
    """A tensor of the KV cache, with an entry for each token, or for every few."""

    shape: tuple[int, ...]  # of an entry
    window: int | None = None  # only this many of the latest tokens are read
    ratio: int = 1  # the tokens that share an entry. It divides a page.
    exact: bool = False  # it keeps the model's type in an FP8 cache

    def token_bytes(self, usage: "Usage") -> int:
        itemsize = usage.itemsize if self.exact else usage.cache_itemsize
        return -(-prod(self.shape) * itemsize // self.ratio)


@dataclass(frozen=True, slots=True, kw_only=True)
class StateSpec:
    """A tensor of a recurrent state, with an entry for each sequence."""

    shape: tuple[int, ...]  # of an entry
    dtype: Literal["float32", "int32"] | None = None  # None is the model's

    def nbytes(self, itemsize: int) -> int:
        return prod(self.shape) * (4 if self.dtype else itemsize)


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """What an operation's cost depends on, besides its own spec."""

    hidden: int
    itemsize: int
    cache_itemsize: int
    context: float  # the tokens of one sequence


@dataclass(frozen=True, slots=True, kw_only=True)
class Cost:
    """An operation's arithmetic and memory traffic, for the memory plan and the floors."""

    # Elements of matrices. A token takes one multiply-add for each.
    weights: int = 0  # that a weight format may quantise
    exact_weights: int = 0  # that keep the model's type
    expert_weights: int = 0  # of each routed expert
    # For one sequence.
    decode_bytes: float = 0  # of its cache, that its last token reads
    prefill_products: float = 0  # multiply-adds between its tokens, in a prefill of them all
    # Values for each token of a step.
    activations: int = 0  # alive at once, at the most
    expert_activations: int = 0  # likewise, for each token that reaches the routed experts
    buffers: int = 0  # static, and shared by the operations of one `kind`


@dataclass(frozen=True, slots=True, kw_only=True)
class HeadSplit:
    """The heads that tensor parallelism must divide among ranks."""

    heads: int
    key_heads: int
    width: int  # of the output projection's input
    description: str

    def fits(self, tp: int) -> bool:
        return self.heads % tp == 0 and (self.key_heads % tp == 0 or tp % self.key_heads == 0)


class OpSpec(ABC):
    """An operation on the hidden states, such as attention or an MLP."""

    MODULE: ClassVar[str]  # what transformers usually calls it, within a layer
    REPLICATED: ClassVar[bool] = False  # every rank computes it whole, so no sum follows it

    @abstractmethod
    def shard(self, part: Part) -> Self:
        """Return the operation at the sizes that one rank holds."""

    @abstractmethod
    def cost(self, usage: Usage) -> Cost: ...

    def caches(self, max_drafts: int = 0) -> tuple[PageSpec | StateSpec, ...]:
        """Return what it keeps of earlier tokens."""
        return ()

    def inner_sums(self, tp: int) -> int:
        """Return the floats for each token that a shard's ranks sum within it, in one exchange."""
        return 0

    def head_split(self) -> HeadSplit | None:
        return None

    @property
    def kind(self) -> Self:
        """The spec less what may differ by layer. One kind shares buffers and a back end's plan."""
        return self


def causal_pairs(tokens: float, most_keys: int | None = None) -> float:
    """Count the pairs of a query and a key, if a query sees itself and the keys before it."""
    beyond = max(tokens - most_keys, 0) if most_keys else 0
    return tokens * (tokens + 1) / 2 - beyond * (beyond + 1) / 2
