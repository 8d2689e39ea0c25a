"""Sends tokens to their experts, and brings the results back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from moesaic.core.step import StepShape
from moesaic.graphs.buckets import MAX_DECODE_BUCKET
from moesaic.graphs.recorder import GraphBreak
from moesaic.kernels.token_formats import TokenFormat
from moesaic.parallel.collectives import Collectives, Unsummed
from moesaic.parallel.placement import Placement
from moesaic.parallel.side_stream import SideStream
from moesaic.parallel.topology import Topology

# R is the most rows that a rank sends in a step. Up to this R, messages have a fixed size and fit
# in a graph, as they must in a decode graph, which has no breaks.
MAX_FIXED_R = MAX_DECODE_BUCKET

T = TypeVar("T")
Meanwhile = Callable[[], object] | None  # work for an exchange to call, if it can run beside it


class RoutedTokens(NamedTuple):
    """Hidden states, with the experts that each token chose and their weights."""

    hidden: Tensor  # [tokens, hidden]
    expert_ids: Tensor  # [tokens, top_k] int32; -1 reaches no expert
    weights: Tensor  # [tokens, top_k] float32
    scales: Tensor | None = None  # [tokens, blocks] float32, if `hidden` is quantised

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]

    def rows(self, part: slice) -> "RoutedTokens":
        return self.each(lambda tensor: tensor[part])

    def each(self, change: Callable[[Tensor], Tensor]) -> "RoutedTokens":
        scales = None if self.scales is None else change(self.scales)
        return RoutedTokens(
            change(self.hidden), change(self.expert_ids), change(self.weights), scales
        )


class ExpertWork(NamedTuple):
    """What a dispatch gives this rank's experts to compute."""

    tokens: RoutedTokens  # with this rank's local ids for its experts
    results: Tensor  # [tokens, hidden], for the experts to write
    # One in this many ids is real, if routing is even. Above 1, rows with none get no result.
    spread: int = 1


class Dispatcher(Protocol):
    """Carries tokens to their experts, and the results back.

    Any size that ranks must share comes from the `StepShape`, never from a local count.
    """

    def dispatch(
        self,
        layer: int,
        tokens: RoutedTokens,
        shape: StepShape,
        graph_break: GraphBreak,
        meanwhile: Meanwhile = None,
    ) -> ExpertWork:
        """Take all the shard's tokens, and return those that this rank's experts compute."""

    def combine(
        self,
        results: Tensor,
        num_tokens: int,
        shape: StepShape,
        graph_break: GraphBreak,
        meanwhile: Meanwhile = None,
    ) -> Tensor | Unsummed:
        """Return, for each of the shard's tokens, the sum of its experts' results."""

    def combine_as_addend(
        self,
        results: Tensor,
        num_tokens: int,
        shape: StepShape,
        graph_break: GraphBreak,
        meanwhile: Meanwhile = None,
    ) -> Tensor | Unsummed:
        """Likewise, but always leave the shard's exchange to an all-reduce that follows anyway."""

    def twin(self) -> "Dispatcher | None":
        """Return one for a second batch, whose exchanges may fall between this one's."""


class LocalDispatcher:
    """The dispatcher of a lone shard whose ranks hold slices of every expert: no token travels."""

    def __init__(self, shard: Collectives) -> None:
        self._shard = shard

    def dispatch(
        self,
        layer: int,
        tokens: RoutedTokens,
        shape: StepShape,
        graph_break: GraphBreak,
        meanwhile: Meanwhile = None,
    ) -> ExpertWork:
        return ExpertWork(tokens, torch.empty_like(tokens.hidden))

    def combine(
        self,
        results: Tensor,
        num_tokens: int,
        shape: StepShape,
        graph_break: GraphBreak,
        meanwhile: Meanwhile = None,
    ) -> Tensor | Unsummed:
        return self._shard.to_sum(results)

    combine_as_addend = combine

    def twin(self) -> None:
        return None


class AllToAllDispatcher(ABC):
    """The base of the dispatchers that send tokens to other ranks.

    Each rank sends its own part of its shard's tokens, at most R. It receives `ranks * R` rows
    or more, and a row that holds no token has the ids -1.
    """

    def __init__(
        self, topology: Topology, placement: Placement | None, tokens: TokenFormat
    ) -> None:
        """Without a placement, every rank holds a slice of every expert."""
        self._layout, self._world, self._shard = topology.layout, topology.world, topology.shard
        self._placement, self._format = placement, tokens
        self._side = SideStream(tokens.like.device)

    def dispatch(
        self,
        layer: int,
        tokens: RoutedTokens,
        shape: StepShape,
        graph_break: GraphBreak,
        meanwhile: Meanwhile = None,
    ) -> ExpertWork:
        own = self._own_part(len(tokens.hidden))
        hidden, scales = self._format.encode(tokens.hidden[own])
        if self._placement is None:
            ids = tokens.expert_ids[own]
        else:
            ids = self._placement.address(layer, tokens.expert_ids, own)
        sent = RoutedTokens(hidden, ids, tokens.weights[own], scales)
        return self.send(sent, self._tokens_per_rank(shape), graph_break, meanwhile)

    def send(
        self, tokens: RoutedTokens, r: int, graph_break: GraphBreak, meanwhile: Meanwhile = None
    ) -> ExpertWork:
        """Send this rank's own tokens, which are encoded and have physical ids."""
        posted = self._beside(partial(self._send, tokens, r, graph_break), r, meanwhile)
        received, results = self._arrived(*posted, r)
        if self._placement is None:
            return ExpertWork(received, results)
        local = self._placement.claim(received.expert_ids)
        return ExpertWork(received._replace(expert_ids=local), results, len(local) // r)

    def bring_back(
        self,
        results: Tensor,
        sent: int,
        r: int,
        graph_break: GraphBreak,
        meanwhile: Meanwhile = None,
    ) -> Tensor:
        """Return R rows, of which the first `sent` are the sums for the tokens sent."""
        return self._beside(partial(self._bring_back, results, sent, r, graph_break), r, meanwhile)

    def combine(
        self,
        results: Tensor,
        num_tokens: int,
        shape: StepShape,
        graph_break: GraphBreak,
        meanwhile: Meanwhile = None,
    ) -> Tensor:
        own, part_size = self._own_part(num_tokens), self._layout.tokens_per_rank(num_tokens)
        r = self._tokens_per_rank(shape)
        part = self.bring_back(results, own.stop - own.start, r, graph_break, meanwhile)[:part_size]
        if self._shard.size == 1:
            return part
        whole = part.new_empty((self._shard.size * part_size, part.shape[1]))
        self._shard.all_gather(whole, part)
        return whole[:num_tokens]

    def combine_as_addend(
        self,
        results: Tensor,
        num_tokens: int,
        shape: StepShape,
        graph_break: GraphBreak,
        meanwhile: Meanwhile = None,
    ) -> Tensor | Unsummed:
        if self._shard.size == 1:
            return self.combine(results, num_tokens, shape, graph_break, meanwhile)
        own, r = self._own_part(num_tokens), self._tokens_per_rank(shape)
        sent = own.stop - own.start
        part = self.bring_back(results, sent, r, graph_break, meanwhile)
        addend = part.new_zeros((num_tokens, part.shape[1]))
        addend[own].copy_(part[:sent])
        return self._shard.to_sum(addend)

    def twin(self) -> Dispatcher | None:
        return None

    def _beside(self, exchange: Callable[[], T], r: int, meanwhile: Meanwhile) -> T:
        """Run an exchange to its end, and if that breaks no graph, `meanwhile` beside it."""
        if meanwhile is None or r > MAX_FIXED_R:
            return exchange()
        return self._side.overlap(exchange, meanwhile)

    def _arrived(
        self, tokens: RoutedTokens, results: Tensor, r: int
    ) -> tuple[RoutedTokens, Tensor]:
        """Finish what `_send` returned, now that the exchange has ended."""
        return tokens, results

    def _tokens_per_rank(self, shape: StepShape) -> int:
        """Return R, from the bucket in a capture, and from the largest shard in an eager step."""
        return self._layout.tokens_per_rank(shape.num_tokens)

    def _own_part(self, num_tokens: int) -> slice:
        size = self._layout.tokens_per_rank(num_tokens)
        start = min(self._shard.rank * size, num_tokens)
        return slice(start, min(start + size, num_tokens))

    @abstractmethod
    def _send(
        self, tokens: RoutedTokens, r: int, graph_break: GraphBreak
    ) -> tuple[RoutedTokens, Tensor]:
        """Return the rows received, and a buffer for their results. Their ids are physical."""

    @abstractmethod
    def _bring_back(
        self, results: Tensor, sent: int, r: int, graph_break: GraphBreak
    ) -> Tensor: ...
