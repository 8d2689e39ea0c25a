"""Chooses a group's dispatcher. All its ranks come to the same one."""

import logging
from typing import Protocol

import torch.distributed as dist
from torch import Tensor

from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.kernels.token_formats import TokenFormat
from moesaic.parallel.collective_dispatch import CollectiveDispatcher
from moesaic.parallel.dispatch import Dispatcher, LocalDispatcher
from moesaic.parallel.flashinfer_dispatch import FlashInferDispatcher
from moesaic.parallel.placement import Placement
from moesaic.parallel.topology import Topology

logger = logging.getLogger(__name__)

_HANDLES = (
    "If that is about handles to GPU memory: ranks pass them through sockets in the temporary "
    "folder, so run a node's ranks in one container"
)


class StandIns(Protocol):
    """Plays a rank's peers, for `moesaic bench --rehearse`. No setting leads a server here."""

    def topology(self, layout: Layout) -> Topology: ...

    def dispatcher(
        self,
        topology: Topology,
        placement: Placement | None,
        max_tokens: int,
        tokens: TokenFormat,
        experts: int,
    ) -> Dispatcher: ...


def choose_dispatcher(
    backend: str,
    topology: Topology,
    placement: Placement | None,
    max_step_tokens: int,
    tokens: TokenFormat,
) -> Dispatcher:
    if not topology.layout.sends_tokens:
        return LocalDispatcher(topology.shard)
    max_r, like = topology.layout.tokens_per_rank(max_step_tokens), tokens.like
    label = tokens.label
    obstacle = _foreseen_obstacle(backend, topology, placement, like)
    if obstacle is None and placement is not None:
        started = _start_flashinfer(topology, placement, tokens, max_r)
        if not isinstance(started, str):
            why = "it was asked for" if backend == "flashinfer" else "NVLink joins all the ranks"
            logger.info("%s: FlashInfer, since %s", label, why)
            return started
        obstacle = started
    if backend == "flashinfer":
        raise StartupError(f"--all2all-backend flashinfer cannot be used, since {obstacle}.")
    logger.info("%s: %s, since %s", label, "NCCL" if like.is_cuda else "gloo", obstacle)
    return CollectiveDispatcher(topology, placement, tokens, max_r)


def _foreseen_obstacle(
    backend: str, topology: Topology, placement: Placement | None, like: Tensor
) -> str | None:
    nodes = len(set(topology.rank_info.nodes))
    if backend == "collective":
        return "it was asked for"
    if placement is None:
        return "every rank needs every token without --enable-expert-parallel"
    if nodes > 1 and backend == "auto":  # forcing it is for racks whose NVLink spans nodes
        return f"the group spans {nodes} nodes"
    if not like.is_cuda:
        return "the ranks run on the CPU"
    if like.itemsize != 2:
        return "FlashInfer's needs bfloat16 or float16"
    return None


def _start_flashinfer(
    topology: Topology, placement: Placement, tokens: TokenFormat, max_r: int
) -> FlashInferDispatcher | str:
    """Return the dispatcher, or why some rank could not start it."""
    exchanges = []

    # What one rank can fail at alone comes first, or the others would wait for it in the second.
    def build() -> None:
        from moesaic.kernels import flashinfer

        flashinfer.build_all_to_all()

    def connect() -> None:
        from moesaic.kernels import flashinfer

        ranks = dist.new_group(backend="gloo", timeout=topology.patience)
        physical = topology.world.size * placement.experts_per_rank
        exchanges.append(
            flashinfer.open_all_to_all(ranks, physical, tokens, max_r, topology.patience)
        )

    if problem := topology.first_failure("all-to-all built", build):
        return f"FlashInfer {problem}"
    if problem := topology.first_failure("all-to-all open", connect):
        return f"FlashInfer {problem}. {_HANDLES}"
    return FlashInferDispatcher(topology, placement, tokens, *exchanges)
