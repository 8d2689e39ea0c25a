"""Counts a decode step's exchanges from the model, and models their time. Nothing is measured."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from moesaic.bench.schemes import token_bytes
from moesaic.core.layout import Layout
from moesaic.core.step import halves_of
from moesaic.models.spec import ModelSpec, MoeSpec, Sublayer
from moesaic.parallel.choice import modelled_backend
from moesaic.parallel.collectives import most_fused_tokens
from moesaic.parallel.dispatch import MAX_FIXED_R
from moesaic.runner.footprint import routing_bytes
from moesaic.runner.sampler import row_shares

# For each GPU, one way: NVLink 4, and a 400 Gb/s adapter.
NVLINK_BYTES_PER_S, NETWORK_BYTES_PER_S = 450e9, 50e9
# NCCL's own model of its low-latency ring (src/graph/tuning.cc): a start, and then each hop.
_START_S, _NVLINK_HOP_S, _NETWORK_HOP_S = 6.6e-6, 0.6e-6, 2.7e-6
# NCCL EP's own fit of its dispatch (ll_dispatch_policy.h): a start, and each peer on another node.
_EP_START_S, _EP_PEER_S = 35.3e-6, 1.95e-6


class Kind(StrEnum):
    ALL_REDUCE = "all-reduce"
    FUSED_ALL_REDUCE = "fused all-reduce"
    ALL_GATHER = "all-gather"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_TO_ALL = "all-to-all"
    NCCL_EP = "NCCL EP's all-to-all"


class Exchange(NamedTuple):
    kind: Kind
    ranks: int
    nbytes: float  # of the tensor that is summed, or else of the part for one peer

    @property
    def bytes_a_peer(self) -> float:
        return 2 * self.nbytes / self.ranks if self.kind is Kind.ALL_REDUCE else self.nbytes

    @property
    def start_s(self) -> float:
        return _EP_START_S if self.kind is Kind.NCCL_EP else _START_S

    def seconds(self, gpus_per_node: int, *, forwards: bool = False) -> float:
        """A ring passes every rank, and twice in an all-reduce. The others take one hop.

        If a ring `forwards` perfectly, a part enters each node once, and its adapters share that.
        """
        nodes, near = math.ceil(self.ranks / gpus_per_node), min(self.ranks, gpus_per_node)
        slowest = max((near - 1) / NVLINK_BYTES_PER_S, (self.ranks - near) / NETWORK_BYTES_PER_S)
        if self.kind is Kind.NCCL_EP:
            hops_s = (self.ranks - near) * _EP_PEER_S
        elif self.kind in (Kind.FUSED_ALL_REDUCE, Kind.ALL_TO_ALL):
            hops_s = _NVLINK_HOP_S if nodes == 1 else _NETWORK_HOP_S
        else:
            hops_s = (self.ranks - nodes) * _NVLINK_HOP_S + (nodes - 1) * _NETWORK_HOP_S
            hops_s *= 2 if self.kind is Kind.ALL_REDUCE else 1
            if forwards and nodes > 1:
                slowest = (self.ranks - 1) / min(NVLINK_BYTES_PER_S, near * NETWORK_BYTES_PER_S)
        return self.start_s + hops_s + self.bytes_a_peer * slowest


class Group(NamedTuple):
    """A model on its ranks, which is all that its exchanges depend on besides a step's size."""

    spec: ModelSpec
    layout: Layout
    itemsize: int
    gpus_per_node: int
    fuses_sums: bool = True  # where it can
    all2all_backend: str = "auto"

    def exchanges(
        self, rows: int, sublayers: Sequence[Sublayer] = (), *, halved: bool = False
    ) -> Counter[Exchange]:
        """Count a rank's exchanges in a decode step, or in a pass of other `sublayers`."""
        found = [self._sum_of_hidden(rows), *self._sampling(rows)]  # the first is the embedding's
        for own in halves_of(rows) if halved else [slice(0, rows)]:
            found += self._in_sublayers(own.stop - own.start, sublayers or self.spec.sublayers)
        return Counter(each for each in found if each.ranks > 1)

    def _in_sublayers(self, rows: int, sublayers: Sequence[Sublayer]) -> list[Exchange]:
        tp, part = self.layout.tp, self.spec.part(self.layout)
        usage, all_to_all, found = self.spec.usage(self.itemsize), self.all_to_all(rows), []
        for op in (each.op.shard(part) for each in sublayers):
            if floats := op.inner_sums(tp):
                found.append(Exchange(Kind.ALL_REDUCE, tp, rows * 4 * floats))
            travels = isinstance(op, MoeSpec) and self.layout.sends_tokens
            found += all_to_all if travels else ()
            if isinstance(op, MoeSpec) and travels and not op.shared:
                own = self.layout.tokens_per_rank(rows) * op.token_size(usage.hidden)
                found.append(Exchange(Kind.ALL_GATHER, tp, own * self.itemsize))
            elif not op.REPLICATED:
                found.append(self._sum_of_hidden(rows))
        return found

    def seconds(self, exchanges: Counter[Exchange], *, forwards: bool = False) -> float:
        return sum(
            count * each.seconds(self.gpus_per_node, forwards=forwards)
            for each, count in exchanges.items()
        )

    def hidden_seconds(self, rows: int, experts_s: float, others_s: float) -> float:
        """Return the link time that halves hide, in a step whose own work takes these two times.

        Of a layer's two dispatches, one runs beside a half's experts, and one beside its other
        sublayers. So do the combines. An exchange's start is work for the GPU, and is never hidden.
        """
        layers, (first, _) = self._moe_layers, halves_of(rows)
        return layers * sum(
            min(each.seconds(self.gpus_per_node) - each.start_s, work_s / layers / 2)
            for each in self.all_to_all(first.stop)
            for work_s in (experts_s, others_s)
        )

    def all_to_all(self, rows: int) -> list[Exchange]:
        """Return one layer's exchanges of tokens and results, with even routing."""
        spec, size, r = self.spec, self.layout.size, self.layout.tokens_per_rank(rows)
        if spec.moe is None or not self.layout.sends_tokens:
            return []
        routing, token = routing_bytes(spec), token_bytes(spec, self.itemsize)
        result = spec.routed_size * self.itemsize
        backend = self.backend if r <= MAX_FIXED_R or self.backend == "flashinfer" else "collective"
        if backend == "collective" and r <= MAX_FIXED_R:
            there = Exchange(Kind.ALL_GATHER, size, r * (token + routing))
            return [there, Exchange(Kind.REDUCE_SCATTER, size, r * result)]
        sent = r * self._share_of_a_peer(spec.moe)
        parts = [sent * (token + routing), sent * result]
        if backend == "collective":  # the counts go first, and then each tensor on its own
            parts += [0] * (3 + (token < result))
        kind = Kind.NCCL_EP if backend == "nccl_ep" else Kind.ALL_TO_ALL
        return [Exchange(kind, size, nbytes) for nbytes in parts]

    def all_to_all_bytes(self, rows: int) -> float:
        """Count the tokens and results that a rank sends in a decode step."""
        return (
            self._moe_layers
            * (self.layout.size - 1)
            * sum(each.nbytes for each in self.all_to_all(rows))
        )

    @property
    def backend(self) -> str:
        """The dispatcher that GPUs would take, if its library starts."""
        sizes = self.itemsize, self.spec.routed_size, self.gpus_per_node
        return modelled_backend(self.all2all_backend, self.layout, *sizes)

    @property
    def _moe_layers(self) -> int:
        return sum(isinstance(each.op, MoeSpec) for each in self.spec.sublayers)

    def _share_of_a_peer(self, moe: MoeSpec) -> float:
        """Return the share of a rank's tokens that one other rank needs."""
        if not self.layout.spreads_experts:
            return 1
        experts, top_k = moe.routing.experts, moe.routing.top_k
        elsewhere = experts * (1 - 1 / self.layout.size)
        return 1 - math.prod(max(elsewhere - n, 0) / (experts - n) for n in range(top_k))

    def _sum_of_hidden(self, rows: int) -> Exchange:
        tp, hidden = self.layout.tp, self.spec.hidden_size
        fused = self.fuses_sums and self.itemsize == 2 and tp <= self.gpus_per_node
        fused &= rows <= most_fused_tokens(tp, hidden)
        kind = Kind.FUSED_ALL_REDUCE if fused else Kind.ALL_REDUCE
        return Exchange(kind, tp, rows * hidden * self.itemsize)

    def _sampling(self, rows: int) -> Iterator[Exchange]:
        tp = self.layout.tp
        row_bytes = len(self.spec.part(self.layout).vocab(self.spec.vocab_size)) * self.itemsize
        if (shares := row_shares(rows, tp)) is None:
            yield Exchange(Kind.ALL_GATHER, tp, rows * row_bytes)
        else:
            yield Exchange(Kind.ALL_TO_ALL, tp, shares[0].stop * row_bytes)
            yield Exchange(Kind.ALL_REDUCE, tp, rows * 8)
