"""Follows the experts' load, and moves them between steps to even it out."""

from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.shard import ExpertLoad
from moesaic.layers.decoder import Decoder
from moesaic.parallel.collectives import Transfer
from moesaic.parallel.placement import Placement
from moesaic.parallel.topology import Topology
from moesaic.runner.host_copies import HostCopies
from moesaic.scheduling.balance import rebalance

COUNT_EVERY = 32  # steps


class Balancer:
    """The expert-parallel load balancer (EPLB).

    Every rank has one, and they act alike: all see the same counts after the same steps.
    """

    def __init__(
        self, model: Decoder, placement: Placement, topology: Topology, interval: int | None
    ) -> None:
        """Without an interval it only counts. Make it after warm-up, whose tokens it forgets."""
        self.load: tuple[ExpertLoad, ...] = ()  # of this shard's ranks
        self.moves = 0  # to this shard's ranks
        self._placement, self._world, self._interval = placement, topology.world, interval
        self._weights = {moe.layer: [*moe.experts.parameters()] for moe in model.each_moe()}
        self._held = model.moved_experts
        leader = topology.world.rank - topology.shard.rank
        self._shard = range(leader, leader + topology.shard.size)
        self._steps = 0
        self._counting: HostCopies | None = None
        self._demand_last_round = np.zeros(placement.sent.shape, np.int64)
        self._due: deque[tuple[int, NDArray[np.int64]]] = deque()  # layers, and their demand
        placement.sent.zero_()
        self._start_count()
        self._finish_count(start_round=False)
        if interval:
            self._connect_all_pairs()

    @torch.inference_mode()
    def after_launch(self) -> None:
        """Queue any counting or moving that is due, between the step just launched and the next."""
        if self._counting is not None:  # of the step before, so it keeps the device waiting no time
            self._finish_count(start_round=self._round_ends() and not self._due)
        if self._due:  # one layer a step, so that no step pays for all
            self._move(*self._due.popleft())
        self._steps += 1
        if self._steps % COUNT_EVERY == 0 or self._round_ends():
            self._start_count()

    def _round_ends(self) -> bool:
        return self._interval is not None and self._steps % self._interval == 0

    def _start_count(self) -> None:
        self._counting = HostCopies(self._world.all_reduce(self._placement.sent.clone()))

    def _finish_count(self, *, start_round: bool) -> None:
        assert self._counting is not None
        [copy], self._counting = self._counting.wait(), None
        totals, layers, experts = copy.numpy(), self._placement.layers, self._placement.num_experts
        self.load = tuple(
            ExpertLoad(rank, layer, tokens)
            for rank in self._shard
            for layer, tokens in zip(layers, totals[:, experts + rank].tolist(), strict=True)
        )
        if start_round:
            demand = (totals - self._demand_last_round)[:, :experts]
            self._due.extend(zip(layers, demand, strict=True))
            self._demand_last_round = totals.copy()

    def _move(self, layer: int, demand: NDArray[np.int64]) -> None:
        old = self._placement.experts[layer]
        new = rebalance(old, demand)
        incoming: list[Transfer] = []
        outgoing: list[Transfer] = []
        targets: list[Tensor] = []
        for rank, local in np.argwhere(new != old).tolist():
            holders = np.argwhere(old == new[rank, local]).tolist()
            source, source_local = holders[rank % len(holders)]
            self.moves += rank in self._shard
            for weight in self._weights[layer]:
                if source == self._world.rank:
                    outgoing.append((weight[source_local], rank))
                if rank == self._world.rank:
                    # Staged, since the expert that it replaces may be on its way to another rank.
                    incoming.append((torch.empty_like(weight[local]), source))
                    targets.append(weight[local])
        if new is not old:
            self._world.transfer(incoming, outgoing)
            for target, (arrived, _) in zip(targets, incoming, strict=True):
                target.copy_(arrived)
            self._placement.assign(layer, new)
            self._held[layer] = new[self._world.rank].tolist()

    def _connect_all_pairs(self) -> None:
        """Make NCCL connect each pair now, since a first transfer takes time and memory."""
        expert = next(iter(self._weights.values()))[0][0]
        rank, size = self._world.rank, self._world.size
        for distance in range(1, size):
            incoming = (torch.empty_like(expert), (rank - distance) % size)
            self._world.transfer([incoming], [(expert, (rank + distance) % size)])
