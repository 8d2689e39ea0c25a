"""Starts NCCL EP's dispatcher, once it has matched the collective one."""

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic.graphs.recorder import Call, call_now
from moesaic.kernels.token_formats import TokenFormat
from moesaic.parallel.collective_dispatch import CollectiveDispatcher
from moesaic.parallel.dispatch import MAX_FIXED_R, AllToAllDispatcher, RoutedTokens
from moesaic.parallel.nccl_ep_dispatch import NcclEpDispatcher
from moesaic.parallel.placement import Placement
from moesaic.parallel.topology import Topology
from moesaic.parallel.trials import ROUNDS, Trial


def load_nccl_ep(topology: Topology) -> str | None:
    """Return why some rank cannot use it. The others would wait for that one in `start_nccl_ep`."""

    def load() -> None:
        from moesaic.kernels import nccl_ep

        nccl_ep.require_usable()

    problem = topology.first_failure("NCCL EP loaded", load)
    return problem and f"NCCL EP {problem}"


def start_nccl_ep(
    topology: Topology, placement: Placement, tokens: TokenFormat, max_r: int, *, twins: bool
) -> NcclEpDispatcher | str:
    """Return the dispatcher, or why some rank could not start it."""
    trial = _Trial(topology, placement, tokens, max_r, twins)
    stages = trial.open, trial.run_eagerly, trial.run_in_a_graph
    return trial.first_problem(stages) or trial.dispatcher


class _Trial(Trial):
    """Makes round trips with stand-in experts, whose sums are exact in any order."""

    library, way_out = "NCCL EP", "--all2all-backend collective"
    time_limit_s = 120.0  # a peer may still be compiling
    dispatcher: NcclEpDispatcher

    def __init__(
        self, topology: Topology, placement: Placement, tokens: TokenFormat, max_r: int, twins: bool
    ) -> None:
        super().__init__(topology, tokens.like.device)
        self._placement, self._format, self._max_r, self._twins = placement, tokens, max_r, twins
        self._physical = topology.world.size * placement.experts_per_rank
        self._sizes = 1, min(max_r, MAX_FIXED_R)

    def open(self) -> None:
        from moesaic.kernels import nccl_ep

        topology, most = self._topology, self._sizes[-1]
        given = topology, self._placement, self._format
        generator = torch.Generator().manual_seed(topology.world.rank)
        self._rounds = [self._drawn(generator) for _ in range(ROUNDS)]
        self._sent = self._drawn(generator)
        collective = CollectiveDispatcher(*given, most)
        self._expected = [
            torch.cat([self._round_trip(collective, sent, r) for r in self._sizes]).cpu()
            for sent in self._rounds
        ]
        ranks = dist.new_group(backend="gloo", timeout=topology.patience)
        handles = nccl_ep.open_handles(
            ranks, self._physical, self._format, most, topology.patience, 1 + self._twins
        )
        self.dispatcher = NcclEpDispatcher(*given, self._max_r, *handles)
        self._tried = [each for each in (self.dispatcher, self.dispatcher.twin()) if each]
        self._sums = self._format.like.new_empty((len(handles), *self._expected[0].shape))

    def _drawn(self, generator: torch.Generator) -> RoutedTokens:
        """Draw signs times a power of two, which FP8 keeps. One token in eight is padding."""
        rows, top_k, like = self._sizes[-1], self._format.top_k, self._format.like

        def below(end: int, *shape: int) -> Tensor:
            return torch.randint(end, (rows, *shape), generator=generator, device="cpu")

        values = (2 * below(2, like.shape[1]) - 1) * 2 ** below(4, 1)
        ids = below(2**30, self._physical).topk(top_k).indices.masked_fill(below(8, 1) == 0, -1)
        hidden, scales = self._format.encode(values.to(like))
        weights = (1 + below(2, top_k)).to(like.device, torch.float32)
        return RoutedTokens(hidden, ids.to(like.device, torch.int32), weights, scales)

    def _round_trip(self, dispatcher: AllToAllDispatcher, sent: RoutedTokens, r: int) -> Tensor:
        (hidden, ids, weights, scales), results, _ = dispatcher.send(
            sent.rows(slice(r)), r, call_now
        )
        factors = (weights * (1 + (ids + self._topology.world.rank) % 3)).where(ids >= 0, 0)
        results.copy_(hidden)
        if scales is not None:
            results.unflatten(1, (scales.shape[1], -1)).mul_(scales[..., None])
        results.round_().mul_(factors.sum(1, keepdim=True))
        # The collective dispatcher adds up even the rows that hold no token.
        results.masked_fill_((ids < 0).all(1, keepdim=True), 0)
        return dispatcher.bring_back(results, r, r, call_now)

    def _set_up(self, number: int) -> None:
        for static, drawn in zip(self._sent.tensors, self._rounds[number].tensors, strict=True):
            static.copy_(drawn)
        self._sums.fill_(torch.nan)

    def _launches(self) -> list[Call]:
        return [self._round_trips]

    def _round_trips(self) -> None:
        for dispatcher, sums in zip(self._tried, self._sums.unbind(), strict=True):
            torch.cat([self._round_trip(dispatcher, self._sent, r) for r in self._sizes], out=sums)

    def _is_right(self, number: int) -> bool:
        return all(sums.equal(self._expected[number]) for sums in self._sums.cpu())
