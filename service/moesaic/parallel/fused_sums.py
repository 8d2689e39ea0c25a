"""Starts FlashInfer's all-reduce for a shard's small steps, once it has matched NCCL's."""

import logging
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moesaic.graphs.recorder import Call
from moesaic.parallel.collectives import FusedSums, most_fused_tokens
from moesaic.parallel.topology import Topology
from moesaic.parallel.trials import ROUNDS, Trial

logger = logging.getLogger(__name__)

_EPS = 1e-6


def start_fused_sums(topology: Topology, like: Tensor, max_tokens: int, *, wanted: bool) -> None:
    """Give the shard the fused all-reduce if it works on every rank of the group, and log which.

    `like` has the width, type and device of the hidden states.
    """
    shard = topology.shard
    if shard.size == 1:
        return
    tokens = min(most_fused_tokens(shard.size, like.shape[1]), max_tokens)
    obstacle = _foreseen_obstacle(topology, like, tokens) if wanted else "it was asked for"
    if obstacle is None:
        trial = _Trial(topology, like, tokens)
        stages = trial.load, trial.open, trial.run_eagerly, trial.run_in_a_graph
        obstacle = trial.first_problem(stages)
        if obstacle is None:
            shard.fused = trial.sums
            logger.info("All-reduce: FlashInfer up to %d tokens, since it matched NCCL", tokens)
            return
    logger.info("All-reduce: %s, since %s", "NCCL" if like.is_cuda else "gloo", obstacle)


def _foreseen_obstacle(topology: Topology, like: Tensor, tokens: int) -> str | None:
    nodes, tp = topology.rank_info.nodes, topology.shard.size
    if any(len(set(nodes[first : first + tp])) > 1 for first in range(0, len(nodes), tp)):
        return "a shard spans nodes"
    if not tokens:
        return "FlashInfer's needs 2, 4 or 8 ranks"
    if not like.is_cuda:
        return "the ranks run on the CPU"
    if like.itemsize != 2:
        return "FlashInfer's needs bfloat16 or float16"
    return None


class _Trial(Trial):
    library, way_out, time_limit_s = "FlashInfer", "--disable-custom-all-reduce", 30.0
    sums: FusedSums
    _exchange: Any

    def __init__(self, topology: Topology, like: Tensor, tokens: int) -> None:
        super().__init__(topology, like.device)
        self._like, self._tokens = like, tokens
        generator = torch.Generator().manual_seed(0)
        shape = (2 + topology.shard.size, ROUNDS, tokens, like.shape[1])
        # Small whole numbers, whose sums are exact in any order.
        drawn = torch.randint(-8, 9, shape, generator=generator, dtype=torch.int8, device="cpu")
        self._gains, self._residual = drawn[0, 0, 0].to(like), drawn[1, 0].to(like)
        self._parts = drawn[2 + topology.shard.rank].to(like)
        self._expected = topology.shard.all_reduce(self._parts.clone()).cpu()
        self._part = torch.empty_like(self._residual)
        self._results = like.new_empty((2, 3, tokens, like.shape[1]))  # for one token, and for all

    def load(self) -> None:
        """Do what one rank can fail at alone, or the others would wait for it in `open`."""
        from moesaic.kernels import flashinfer

        flashinfer.load_all_reduce(self._like.device)

    def open(self) -> None:
        from moesaic.kernels import flashinfer

        shard = self._topology.shard
        first = self._topology.world.rank - shard.rank
        bootstrap = dist.new_group(
            list(range(first, first + shard.size)),
            timedelta(seconds=self.time_limit_s),
            "gloo",
            use_local_synchronization=True,
        )
        self._exchange = flashinfer.AllReduce(bootstrap, self._like, self._tokens)
        self.sums = FusedSums(self._exchange, self._like, self._tokens)

    def _sizes(self) -> Iterator[tuple[slice, Tensor]]:
        for tokens, results in zip((1, self._tokens), self._results, strict=True):
            yield slice(tokens), results[:, :tokens]

    def _launches(self) -> list[Call]:
        kernels = self._sum, self._sum_and_norm
        return [partial(kernel, *size) for size in self._sizes() for kernel in kernels]

    def _sum(self, rows: slice, results: Tensor) -> None:
        self.sums.all_reduce(results[0].copy_(self._part[rows]))

    def _sum_and_norm(self, rows: slice, results: Tensor) -> None:
        summed, normed = results[1].copy_(self._residual[rows]), results[2]
        self.sums.add_rms_norm(normed, summed, summed, self._part[rows], self._gains, _EPS)

    def _set_up(self, number: int) -> None:
        self._part.copy_(self._parts[number])
        self._results.fill_(torch.nan)

    def _is_right(self, number: int) -> bool:
        expected, right = self._expected[number], True
        summed = expected + self._residual.cpu()
        normed = F.rms_norm(summed.float(), summed.shape[1:], self._gains.cpu().float(), _EPS)
        for rows, results in self._sizes():
            plain, added, scaled = results.cpu()
            right &= plain.equal(expected[rows]) and added.equal(summed[rows])
            right &= scaled.float().allclose(normed[rows], 1 / 64, 1e-3)
        return right

    def _release(self) -> None:
        self._exchange.release()
