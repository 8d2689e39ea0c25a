"""Chooses a group's dispatcher. All its ranks come to the same one."""

import logging
from typing import NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor

from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.host import transports
from moesaic.kernels.token_formats import TokenFormat
from moesaic.parallel.collective_dispatch import CollectiveDispatcher
from moesaic.parallel.dispatch import Dispatcher, LocalDispatcher
from moesaic.parallel.flashinfer_dispatch import FlashInferDispatcher
from moesaic.parallel.nccl_ep_dispatch import WIDTHS
from moesaic.parallel.nccl_ep_trial import load_nccl_ep, start_nccl_ep
from moesaic.parallel.placement import Placement
from moesaic.parallel.topology import Topology

logger = logging.getLogger(__name__)

_NAMES = {"flashinfer": "FlashInfer", "nccl_ep": "NCCL EP"}
_HANDLES = (
    "If that is about handles to GPU memory: ranks pass them through sockets in the temporary "
    "folder, so run a node's ranks in one container"
)


class Choice(NamedTuple):
    """The dispatcher to try. It is known before the memory plan, which must have room for it."""

    backend: str  # never "auto"
    why: str = ""
    forced: bool = False  # so that a failure is an error


class StandIns(Protocol):
    """Plays a rank's peers, for `moesaic bench --rehearse`. No setting leads a server here."""

    gpus_per_node: int

    def topology(self, layout: Layout) -> Topology: ...

    def dispatcher(
        self,
        topology: Topology,
        placement: Placement | None,
        max_tokens: int,
        tokens: TokenFormat,
        experts: int,
    ) -> Dispatcher: ...


def modelled_backend(
    asked: str, layout: Layout, itemsize: int, width: int, gpus_per_node: int
) -> str:
    """Return the dispatcher that GPUs on full nodes would take, if its library starts."""
    backend = _preferred(asked, spans_nodes=layout.size > gpus_per_node)
    return "collective" if _unsuited(backend, layout, itemsize, width) else backend


def choose_backend(asked: str, topology: Topology, like: Tensor) -> Choice:
    """Rule out what can be known without taking memory. `like` is like the routed tokens."""
    if not topology.layout.sends_tokens:
        return Choice("collective")
    nodes = len(set(topology.rank_info.nodes))
    why = f"the group spans {nodes} nodes" if nodes > 1 else "NVLink joins all the ranks"
    backend = _preferred(asked, spans_nodes=nodes > 1)
    choice = Choice(backend, why if asked == "auto" else "it was asked for", asked in _NAMES)
    obstacle = _foreseen_obstacle(backend, topology, like)
    if obstacle is None and backend == "nccl_ep":
        obstacle = load_nccl_ep(topology)
    return choice if obstacle is None else _fall_back(choice, obstacle)


def start_dispatcher(
    choice: Choice,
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
    max_r = topology.layout.tokens_per_rank(max_step_tokens)
    if choice.backend in _NAMES and placement is not None:
        started: Dispatcher | str
        if choice.backend == "flashinfer":
            started = _start_flashinfer(topology, placement, tokens, max_r)
        else:
            started = start_nccl_ep(topology, placement, tokens, max_r, twins=twins)
        if not isinstance(started, str):
            logger.info("%s: %s, since %s", tokens.label, _NAMES[choice.backend], choice.why)
            return started
        choice = _fall_back(choice, started)
    library = "NCCL" if tokens.like.is_cuda else "gloo"
    logger.info("%s: %s, since %s", tokens.label, library, choice.why)
    return CollectiveDispatcher(topology, placement, tokens, max_r)


def _preferred(asked: str, *, spans_nodes: bool) -> str:
    """Forcing FlashInfer across nodes is for racks whose NVLink spans them."""
    return asked if asked != "auto" else "nccl_ep" if spans_nodes else "flashinfer"


def _fall_back(choice: Choice, obstacle: str) -> Choice:
    if choice.forced:
        raise StartupError(f"--all2all-backend {choice.backend} cannot be used, since {obstacle}.")
    return Choice("collective", obstacle)


def _unsuited(backend: str, layout: Layout, itemsize: int, width: int) -> str | None:
    if backend == "collective":
        return "it was asked for"
    if not layout.spreads_experts:
        return "every rank needs every token without --enable-expert-parallel"
    if itemsize != 2:
        return f"{_NAMES[backend]}'s needs bfloat16 or float16"
    if backend == "nccl_ep" and width not in WIDTHS:
        return f"NCCL EP is untried with tokens {width} wide"
    return None


def _foreseen_obstacle(backend: str, topology: Topology, like: Tensor) -> str | None:
    if backend in _NAMES and topology.layout.spreads_experts and not like.is_cuda:
        return "the ranks run on the CPU"
    if obstacle := _unsuited(backend, topology.layout, like.itemsize, like.shape[1]):
        return obstacle
    needs_rdma = backend == "nccl_ep" and len(set(topology.rank_info.nodes)) > 1
    if needs_rdma and any(topology.share("rdma", transports.rdma_problem())):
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
