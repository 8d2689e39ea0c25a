"""Plays a rank's peers, so that it can be timed alone. Its answers are nonsense."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.bench.forced import ForcedRunner
from moesaic.core.layout import Layout
from moesaic.core.step import StepPlan, StepShape
from moesaic.graphs.recorder import GraphBreak
from moesaic.kernels.inputs import StepInputs
from moesaic.kernels.ops import opaque
from moesaic.kernels.token_formats import TokenFormat
from moesaic.layers.decoder import Product
from moesaic.parallel.collectives import Collectives, Transfer
from moesaic.parallel.dispatch import (
    AllToAllDispatcher,
    Dispatcher,
    ExpertWork,
    LocalDispatcher,
    Meanwhile,
    RoutedTokens,
)
from moesaic.parallel.placement import Placement
from moesaic.parallel.topology import Topology
from moesaic.runner.runner import Runner

T = TypeVar("T")
_LEHMER_FACTOR, _LEHMER_MODULUS = 48271, 2**31 - 1


class AbsentRanks(Collectives):
    """A process group of which only the first rank exists. The others add zeros, or echo it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        out.view(self.size, *part.shape).copy_(part)

    def deal(self, out: Tensor, rows: Tensor, counts: list[int]) -> None:
        self.all_gather(out, rows[: counts[0]])

    def transfer(self, incoming: Sequence[Transfer], outgoing: Sequence[Transfer]) -> None:
        pass


class AbsentPeers:
    """The `StandIns` of a rehearsal."""

    def __init__(self, gpus_per_node: int) -> None:
        self.gpus_per_node = gpus_per_node

    def topology(self, layout: Layout) -> Topology:
        return Topology(layout=layout, world=AbsentRanks(layout.size), shard=AbsentRanks(layout.tp))

    def dispatcher(
        self,
        topology: Topology,
        placement: Placement | None,
        max_tokens: int,
        tokens: TokenFormat,
        experts: int,
    ) -> Dispatcher:
        if not topology.layout.sends_tokens:
            return LocalDispatcher(topology.shard)
        max_r = topology.layout.tokens_per_rank(max_tokens)
        return PeersRows(topology, placement, tokens, max_r, experts)


class PeersRows(AllToAllDispatcher):
    """Gives the experts the rows that all ranks would send, if every shard had a step like ours.

    Another shard routes as ours does, with the experts' numbers turned by its place in the group.
    Its tokens are random, and lie ready, since writing them is the link's work.
    """

    def __init__(
        self,
        topology: Topology,
        placement: Placement | None,
        tokens: TokenFormat,
        max_r: int,
        experts: int,
    ) -> None:
        super().__init__(topology, placement, tokens)
        like, rows = tokens.like, topology.layout.size * max_r
        self._hidden, self._scales = tokens.encode(like.new_empty((rows, like.shape[1])).normal_())
        self._weights = like.new_full((rows, tokens.top_k), 1 / tokens.top_k, dtype=torch.float32)
        self._results = like.new_zeros((rows, like.shape[1]))
        table = _turned_experts(experts, placement, topology.layout.dp)
        self._turned = torch.tensor(table, dtype=torch.int32, device=like.device)

    def dispatch(
        self,
        layer: int,
        tokens: RoutedTokens,
        shape: StepShape,
        graph_break: GraphBreak,
        meanwhile: Meanwhile = None,
    ) -> ExpertWork:
        self._shard_ids = tokens.expert_ids
        return super().dispatch(layer, tokens, shape, graph_break, meanwhile)

    def twin(self) -> Dispatcher:
        return self

    def _beside(self, exchange: Callable[[], T], r: int, meanwhile: Meanwhile) -> T:
        return exchange()

    def _send(
        self, tokens: RoutedTokens, r: int, graph_break: GraphBreak
    ) -> tuple[RoutedTokens, Tensor]:
        ids, rows = self._shard_ids, self._world.size * r
        if missing := self._shard.size * r - len(ids):
            ids = F.pad(ids, (0, 0, 0, missing), value=-1)
        _look_up(theirs := ids.new_empty((rows, ids.shape[1])), self._turned, ids)
        inbox = RoutedTokens(self._hidden, theirs, self._weights, self._scales)
        return inbox.rows(slice(rows)), self._results[:rows]

    def _bring_back(self, results: Tensor, sent: int, r: int, graph_break: GraphBreak) -> Tensor:
        return results[:r].clone()


@opaque
def _look_up(out: Tensor, tables: Tensor, ids: Tensor) -> None:
    out.view(len(tables), *ids.shape).copy_(tables[:, ids])


def _turned_experts(experts: int, placement: Placement | None, shards: int) -> list[list[int]]:
    """For each shard, the physical id that stands for each of our ids, and last that for -1."""
    held = np.arange(experts) if placement is None else placement.experts[placement.layers[0]]
    copies = [np.flatnonzero(held == expert).tolist() for expert in range(experts)]

    def physical(expert: int, shard: int) -> int:
        own = copies[(expert + shard * experts // shards) % experts]
        return int(own[shard % len(own)])

    return [[*(physical(n, shard) for n in range(experts)), -1] for shard in range(shards)]


class RehearsedRunner(Runner):
    """Keeps tokens random and within this rank's part of the vocabulary.

    Only absent ranks could embed the others, and tokens that embed as zeros would all route alike.
    """

    @property
    def own_tokens(self) -> int:
        return min(len(self.model.vocab), self.real_tokens)

    @cached_property
    def _draws(self) -> Tensor:
        return torch.empty_like(self._sampled).random_(1, _LEHMER_MODULUS)

    def _follow(self, plan: StepPlan) -> None:
        super()._follow(plan)
        _ = self._draws  # made before any capture
        if plan.drafts and self._shard.size > 1:  # those that are forced may be any token
            self.slots.state.next_tokens.fmod_(self.own_tokens)

    def _sample(self, hidden: Tensor, inputs: StepInputs, product: Product | None = None) -> Tensor:
        sampled = super()._sample(hidden, inputs, product)
        if self._shard.size == 1:
            return sampled
        draws = self._draws[: len(sampled)].mul_(_LEHMER_FACTOR).remainder_(_LEHMER_MODULUS)
        return torch.remainder(draws, self.own_tokens, out=sampled)


class ForcedRehearsedRunner(RehearsedRunner, ForcedRunner):
    pass
