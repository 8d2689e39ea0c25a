"""Starts FlashInfer's all-reduce for a shard's small steps, once it has matched NCCL's."""

import logging
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moesaic.core.errors import StartupError
from moesaic.graphs.cpu import CpuRecorder
from moesaic.graphs.cuda import CudaRecorder
from moesaic.graphs.recorder import Call
from moesaic.parallel.collectives import FusedSums, most_fused_tokens
from moesaic.parallel.topology import Topology

logger = logging.getLogger(__name__)

TIME_LIMIT_S = 30.0  # for each stage that needs the other ranks
_ROUNDS = 4  # so that each of its three buffers is used, cleared and used again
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
        problems = (topology.first_failure(f"all-reduce: {each.__name__}", each) for each in stages)
        obstacle = next((f"FlashInfer {problem}" for problem in problems if problem), None)
        if obstacle is None:
            shard.fused = trial.sums
            logger.info("All-reduce: FlashInfer up to %d tokens, since it matched NCCL", tokens)
            return
        if any(topology.share("all-reduce: stuck", trial.stuck)):
            raise StartupError(f"{obstacle}, and holds the GPU. Pass --disable-custom-all-reduce.")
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


class _Trial:
    """The stages of a start. Each raises if it fails here, and begins once all passed the last."""

    sums: FusedSums
    _exchange: Any

    def __init__(self, topology: Topology, like: Tensor, tokens: int) -> None:
        self._topology, self._like, self._tokens = topology, like, tokens
        self.stuck = False
        generator = torch.Generator().manual_seed(0)
        shape = (2 + topology.shard.size, _ROUNDS, tokens, like.shape[1])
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
            timedelta(seconds=TIME_LIMIT_S),
            "gloo",
            use_local_synchronization=True,
        )
        self._exchange = flashinfer.AllReduce(bootstrap, self._like, self._tokens)
        self.sums = FusedSums(self._exchange, self._like, self._tokens)

    def run_eagerly(self) -> None:
        self._check(self._launch, "eagerly")

    def run_in_a_graph(self) -> None:
        recorder = CudaRecorder() if self._like.is_cuda else CpuRecorder()
        self._check(recorder.capture(lambda _: self._launch()), "in a graph")

    def _sizes(self) -> Iterator[tuple[slice, Tensor]]:
        for tokens, results in zip((1, self._tokens), self._results, strict=True):
            yield slice(tokens), results[:, :tokens]

    def _launch(self) -> None:
        for rows, (plain, summed, normed) in self._sizes():
            self.sums.all_reduce(plain.copy_(self._part[rows]))
            summed.copy_(self._residual[rows])
            self.sums.add_rms_norm(normed, summed, summed, self._part[rows], self._gains, _EPS)

    def _check(self, launch: Call, how: str) -> None:
        wrong = False
        for part, expected in zip(self._parts, self._expected, strict=True):
            self._part.copy_(part)
            self._results.fill_(torch.nan)
            self._within_time_limit(launch, how)
            summed = expected + self._residual.cpu()
            normed = F.rms_norm(summed.float(), summed.shape[1:], self._gains.cpu().float(), _EPS)
            for rows, results in self._sizes():
                plain, added, scaled = results.cpu()
                exact = plain.equal(expected[rows]) and added.equal(summed[rows])
                wrong |= not (exact and scaled.float().allclose(normed[rows], 1 / 64, 1e-3))
        if wrong:  # only now, since the other ranks need this one in every round
            raise RuntimeError(f"{how}, its results differ from NCCL's")

    def _within_time_limit(self, launch: Call, how: str) -> None:
        """Its kernel would wait for its peers for ever."""
        finished = self._exchange.launch_aside(launch)
        if not _comes_true(finished, lambda: None):
            self.stuck = not _comes_true(finished, self._exchange.release)
            raise TimeoutError(f"{how}, it did not finish within {TIME_LIMIT_S:g} s")


def _comes_true(condition: Callable[[], bool], meanwhile: Call) -> bool:
    deadline = time.monotonic() + TIME_LIMIT_S
    while not condition():
        if time.monotonic() > deadline:
            return False
        meanwhile()
        time.sleep(0.001)
    return True
