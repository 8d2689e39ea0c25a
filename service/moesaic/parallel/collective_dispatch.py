"""The all-to-all over NCCL or gloo, which reaches across nodes."""

from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.graphs.recorder import GraphBreak
from moesaic.kernels.token_formats import TokenFormat
from moesaic.parallel.dispatch import MAX_FIXED_R, AllToAllDispatcher, RoutedTokens
from moesaic.parallel.placement import Placement
from moesaic.parallel.topology import Topology


class CollectiveDispatcher(AllToAllDispatcher):
    """The all-to-all dispatcher that uses torch's collectives.

    A small step sends R rows to every rank. A large one sends only what each rank needs.
    """

    def __init__(
        self, topology: Topology, placement: Placement | None, tokens: TokenFormat, max_r: int
    ) -> None:
        super().__init__(topology, placement, tokens)

        def buffers(rows: int) -> RoutedTokens:
            ids = tokens.like.new_empty((rows, tokens.top_k), dtype=torch.int32)
            hidden, scales = tokens.room(rows)
            return RoutedTokens(hidden, ids, torch.empty_like(ids, dtype=torch.float32), scales)

        # Static, because the calls at graph breaks use them.
        rows = max_r if max_r > MAX_FIXED_R else 0
        self._outbox, self._inbox = buffers(rows), buffers(rows * self._world.size)
        self._results = self._room_for(rows * self._world.size)
        sent = self._outbox.hidden  # whose room the sums take over, if it has their type
        self._sums = sent if sent.dtype == tokens.like.dtype else self._room_for(rows)

    def twin(self) -> Self | None:
        """A small step keeps no state. But two of NCCL's communicators must not run at once."""
        return self if self._shard.size == 1 else None

    def _require_same(self, r: int) -> None:
        if not self._format.like.is_cuda:  # a GPU would return wrong values, and no error
            self._world.require_same("R", r)

    def _room_for(self, rows: int) -> Tensor:
        return self._format.like.new_empty((rows, self._format.like.shape[1]))

    def _send(
        self, tokens: RoutedTokens, r: int, graph_break: GraphBreak
    ) -> tuple[RoutedTokens, Tensor]:
        self._require_same(r)
        count, rows = len(tokens.hidden), self._world.size * r
        if r <= MAX_FIXED_R:
            results = self._room_for(rows)
            if self._placement is not None:  # all rows are summed, and the experts skip most
                results.zero_()
            return self._send_to_all(tokens, r), results
        for buffer, tensor in zip(self._outbox.tensors, tokens.tensors, strict=True):
            buffer[:count].copy_(tensor)
        self._outbox.expert_ids[count:r].fill_(-1)
        graph_break(partial(self._send_real_rows, r))
        return self._inbox.rows(slice(rows)), self._results[:rows]

    def _bring_back(self, results: Tensor, sent: int, r: int, graph_break: GraphBreak) -> Tensor:
        if r > MAX_FIXED_R:
            graph_break(partial(self._return_real_rows, r))
            return self._sums[:r]
        sums = results.new_empty((r, results.shape[1]))
        self._world.reduce_scatter(sums, results)
        return sums

    def _send_to_all(self, tokens: RoutedTokens, r: int) -> RoutedTokens:
        """All-gather the tokens as one message, since a small exchange costs only its latency."""
        columns = [tensor.view(torch.int32) for tensor in tokens.tensors]
        message = torch.cat(columns, dim=1)
        if len(message) < r:
            message = F.pad(message, (0, 0, 0, r - len(message)), value=-1)
        gathered = message.new_empty((self._world.size * r, message.shape[1]))
        self._world.all_gather(gathered, message)
        parts = gathered.split([column.shape[1] for column in columns], dim=1)
        hidden, ids, weights, *scales = (
            part.contiguous().view(tensor.dtype)
            for part, tensor in zip(parts, tokens.tensors, strict=True)
        )
        return RoutedTokens(hidden, ids, weights, scales[0] if scales else None)

    def _send_real_rows(self, r: int) -> None:
        ranks, ids = self._world.size, self._outbox.expert_ids[:r]
        if self._placement is None:
            wanted = (ids[:, 0] >= 0).expand(ranks, r)
        else:
            holders = ids // self._placement.experts_per_rank  # -1 stays -1
            wanted = (holders == torch.arange(ranks, device=ids.device)[:, None, None]).any(dim=2)
        counts = wanted.sum(dim=1, keepdim=True).repeat(2, 1, 1)
        self._world.all_to_all(counts[1], counts[0], [1] * ranks, [1] * ranks)
        # The one place where a step waits for the device: a collective's sizes are host values.
        self._sent, self._received = counts.flatten(1).tolist()
        self._copies, self._sent_tokens = wanted.sum(dim=0), wanted.nonzero()[:, 1]
        total = sum(self._received)
        for inbox, outbox in zip(self._inbox.tensors, self._outbox.tensors, strict=True):
            rows = outbox[self._sent_tokens]
            self._world.all_to_all(inbox[:total], rows, self._received, self._sent)
        self._inbox.expert_ids[total : ranks * r] = -1

    def _return_real_rows(self, r: int) -> None:
        results, count = self._results[: sum(self._received)], sum(self._sent)
        returned = results.new_empty((max(count, 1), results.shape[1]))
        self._world.all_to_all(returned[:count], results, self._sent, self._received)
        # Unlike index_add, this sums in float32 and in the same order every time.
        by_token, ends = self._sent_tokens.argsort(stable=True), self._copies.cumsum(0)
        sums = F.embedding_bag(by_token, returned, ends - self._copies, mode="sum")
        self._sums[:r] = sums
