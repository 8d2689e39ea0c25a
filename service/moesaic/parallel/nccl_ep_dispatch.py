"""The all-to-all over NCCL EP, which reaches across nodes from inside a graph."""

from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING, Self, TypeVar

import torch
from torch import Tensor

from moesaic.graphs.recorder import GraphBreak
from moesaic.kernels.token_formats import TokenFormat
from moesaic.parallel.collective_dispatch import CollectiveDispatcher
from moesaic.parallel.dispatch import MAX_FIXED_R, Meanwhile, RoutedTokens
from moesaic.parallel.placement import Placement
from moesaic.parallel.topology import Topology

if TYPE_CHECKING:
    from moesaic.kernels.nccl_ep import Handle

T = TypeVar("T")

# The widths that FlashInfer has tried it with. One that it cannot compile would end the process.
WIDTHS = (2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192)
# The inbox has room for the largest R. Up to this one, the few rows in use are copied out of it,
# which spares the experts' kernels the empty ones.
_MOST_COPIED_R = 16


class NcclEpDispatcher(CollectiveDispatcher):
    """Even a small step sends a token only to its experts' ranks. Large ones use collectives."""

    def __init__(
        self,
        topology: Topology,
        placement: Placement,
        tokens: TokenFormat,
        max_r: int,
        handle: "Handle",
        spare: "Handle | None" = None,
    ) -> None:
        super().__init__(topology, placement, tokens, max_r)
        self._handle, self._spare = handle, spare

    def twin(self) -> Self | None:
        if self._spare is None:
            return None
        twin = copy(self)
        twin._handle, twin._spare = self._spare, None
        return twin

    def _beside(self, exchange: Callable[[], T], r: int, meanwhile: Meanwhile) -> T:
        result = exchange()
        if r <= MAX_FIXED_R:
            if meanwhile is not None:
                meanwhile()
            self._handle.complete()
        return result

    def _send(
        self, tokens: RoutedTokens, r: int, graph_break: GraphBreak
    ) -> tuple[RoutedTokens, Tensor]:
        if r > MAX_FIXED_R:
            return super()._send(tokens, r, graph_break)
        self._require_same(r)
        if not len(tokens.hidden):  # it takes no empty tensor
            hidden, scales = self._format.room(1)
            ids = tokens.expert_ids.new_full((1, self._format.top_k), -1)
            tokens = RoutedTokens(hidden, ids, torch.zeros_like(ids, dtype=torch.float32), scales)
        self._handle.dispatch(*tokens)
        return RoutedTokens(*self._handle.inbox), self._handle.results

    def _arrived(
        self, tokens: RoutedTokens, results: Tensor, r: int
    ) -> tuple[RoutedTokens, Tensor]:
        if r > MAX_FIXED_R:
            return tokens, results
        if r > _MOST_COPIED_R:
            return tokens.each(lambda tensor: tensor.flatten(0, 1)), results.flatten(0, 1)
        copied = tokens.each(lambda tensor: tensor[:, :r].contiguous().flatten(0, 1))
        return copied, self._room_for(self._world.size * r)

    def _bring_back(self, results: Tensor, sent: int, r: int, graph_break: GraphBreak) -> Tensor:
        if r > MAX_FIXED_R:
            return super()._bring_back(results, sent, r, graph_break)
        if r <= _MOST_COPIED_R:
            self._handle.results[:, :r].copy_(results.unflatten(0, (-1, r)))
        sums = self._room_for(r)
        self._handle.combine(sums[: max(sent, 1)])
        return sums
