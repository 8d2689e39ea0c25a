"""Chooses a group's dispatcher. All its ranks come to the same one."""

import logging
from typing import Protocol

import torch.distributed as dist
from torch import Tensor

from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.host import transports
from moesaic.kernels.token_formats import TokenFormat
from moesaic.parallel.collective_dispatch import CollectiveDispatcher
from moesaic.parallel.dispatch import Dispatcher, LocalDispatcher
from moesaic.parallel.flashinfer_dispatch import FlashInferDispatcher
from moesaic.parallel.nccl_ep_dispatch import unsuited_tokens
from moesaic.parallel.nccl_ep_trial import start_nccl_ep
from moesaic.parallel.placement import Placement
from moesaic.parallel.topology import Topology

logger = logging.getLogger(__name__)

_NAMES = {"flashinfer": "FlashInfer", "nccl_ep": "NCCL EP"}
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
    *,
    twins: bool = False,
) -> Dispatcher:
    """With `twins`, a second batch will need a dispatcher too."""
    if not topology.layout.sends_tokens:
        return LocalDispatcher(topology.shard)
    max_r, like = topology.layout.tokens_per_rank(max_step_tokens), tokens.like
    nodes = len(set(topology.rank_info.nodes))
    # Forcing FlashInfer across nodes is for racks whose NVLink spans them.
    library = backend if backend != "auto" else "flashinfer" if nodes == 1 else "nccl_ep"
    why = f"the group spans {nodes} nodes" if nodes > 1 else "NVLink joins all the ranks"
    started: Dispatcher | str | None = _foreseen_obstacle(library, topology, placement, like)
    if started is None and placement is not None:
        if library == "flashinfer":
            started = _start_flashinfer(topology, placement, tokens, max_r)
        else:
            started = start_nccl_ep(topology, placement, tokens, max_r, twins=twins)
        if not isinstance(started, str):
            why = why if backend == "auto" else "it was asked for"
            logger.info("%s: %s, since %s", tokens.label, _NAMES[library], why)
            return started
    if backend in _NAMES:
        raise StartupError(f"--all2all-backend {backend} cannot be used, since {started}.")
    logger.info("%s: %s, since %s", tokens.label, "NCCL" if like.is_cuda else "gloo", started)
    return CollectiveDispatcher(topology, placement, tokens, max_r)


def _foreseen_obstacle(
    library: str, topology: Topology, placement: Placement | None, like: Tensor
) -> str | None:
    if library == "collective":
        return "it was asked for"
    if placement is None:
        return "every rank needs every token without --enable-expert-parallel"
    if not like.is_cuda:
        return "the ranks run on the CPU"
    if library == "flashinfer":
        return None if like.itemsize == 2 else "FlashInfer's needs bfloat16 or float16"
    if obstacle := unsuited_tokens(like.itemsize, like.shape[1]):
        return obstacle
    spans_nodes = len(set(topology.rank_info.nodes)) > 1
    if spans_nodes and any(topology.share("rdma", transports.rdma_problem())):
        return "NCCL EP needs RDMA on every node"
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
