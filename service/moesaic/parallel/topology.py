"""Joins a rank to the others of its group."""

import json
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from moesaic.core.heartbeat import Heartbeat
from moesaic.core.layout import Layout
from moesaic.core.rank_info import ALONE, RankInfo
from moesaic.host import transports
from moesaic.parallel.collectives import Collectives
from moesaic.parallel.links import Links, connect, listen

logger = logging.getLogger(__name__)

# A collective has one timeout for start-up and for steps, where the watchdog must act first.
_LEAST_PATIENCE_S = 1800
_LONGEST_WAIT_S = 20 * 86400  # poll() takes its milliseconds as 32 bits


@dataclass(frozen=True, slots=True)
class Topology:
    """The ranks that step together, as one of them sees them. The default is a lone rank."""

    rank_info: RankInfo = ALONE
    layout: Layout = field(default_factory=Layout)
    world: Collectives = field(default_factory=Collectives)
    shard: Collectives = field(default_factory=Collectives)
    links: Links = field(default_factory=Links)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    store: Store | None = None
    patience: timedelta = timedelta(seconds=_LEAST_PATIENCE_S)  # of each collective

    def share(self, topic: str, value: Any) -> list[Any]:
        """At start-up, return what each rank of the group says. A topic is used once."""
        return _share(self.store, self.rank_info, topic, value) if self.store else [value]

    def first_failure(self, topic: str, attempt: Callable[[], None]) -> str | None:
        """Make an attempt that every rank makes, and return on all of them how one failed."""
        failure = None
        try:
            attempt()
        except Exception as error:
            failure = f"{type(error).__name__}: {str(error)[-500:]}"
        said = enumerate(self.share(topic, failure))
        return next((f"failed on rank {rank} ({text})" for rank, text in said if text), None)


def join(
    rank_info: RankInfo,
    layout: Layout,
    device: torch.device,
    store_socket: socket.socket | None,
    startup_timeout: float,
) -> Topology:
    """Wait for the group's other ranks. Rank 0 brings the socket that listens at `rank_info.store`.

    `layout` is of the ranks that step together, which for a dense model is one shard.
    """
    if len(rank_info.nodes) == 1:
        return Topology(rank_info)
    timeout_s = min(startup_timeout, _LONGEST_WAIT_S)
    patience = timedelta(seconds=max(timeout_s, _LEAST_PATIENCE_S))
    host, port = rank_info.store
    store = TCPStore(
        host,
        port,
        is_master=store_socket is not None,
        timeout=timedelta(seconds=timeout_s),
        wait_for_workers=False,
        master_listen_fd=store_socket.detach() if store_socket else None,
    )
    rank = rank_info.rank % layout.size
    first, leader = rank_info.rank - rank, rank_info.rank - rank % layout.tp
    with listen(rank_info.host) as listener:
        listener.settimeout(timeout_s)
        addresses = _share(store, rank_info, "address", listener.getsockname()[:2])
        leaders = range(first, first + layout.size, layout.tp)
        links = connect(rank_info, listener, addresses, range(leader, leader + layout.tp), leaders)
    heartbeat = Heartbeat(cohort=first)
    if layout.size == 1:
        return Topology(rank_info, heartbeat=heartbeat, store=store)

    transports.choose_interface(rank_info.host)
    if device.type == "cuda":
        warn_of_slow_transports(store, rank_info, range(first, first + layout.size))
    with _patient_threads() if device.type == "cpu" else nullcontext():
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=PrefixStore(f"cohort {first}", store),
            rank=rank,
            world_size=layout.size,
            timeout=patience,
            device_id=device if device.type == "cuda" else None,
        )
        shard = dist.group.WORLD if layout.dp == 1 else None
        if layout.dp > 1 and layout.tp > 1:
            shard, _ = dist.new_subgroups(layout.tp, timeout=patience)
    world = Collectives(dist.group.WORLD, heartbeat)
    return Topology(
        rank_info, layout, world, Collectives(shard, heartbeat), links, heartbeat, store, patience
    )


def warn_of_slow_transports(store: Store, rank_info: RankInfo, ranks: range) -> None:
    """Log every node's transport problems, gathered because only a group's first rank logs."""
    crowded = rank_info.ranks_on_node > 1 and transports.shared_memory_problem()
    network = None
    if len({rank_info.nodes[rank] for rank in ranks}) > 1:
        network = transports.locked_memory_problem()
        if why := transports.rdma_problem():
            network = f"NCCL will fall back to sockets between nodes, which is far slower. {why}"
    said = _share(store, rank_info, "transports", [rank_info.host, crowded, network])
    for host, problem in dict.fromkeys((host, each) for host, *both in said for each in both):
        if problem:
            logger.warning("On %s: %s", host, problem)


def _share(store: Store, rank_info: RankInfo, topic: str, value: Any) -> list[Any]:
    store.set(f"{topic}/{rank_info.rank}", json.dumps(value))
    return [json.loads(store.get(f"{topic}/{rank}")) for rank in range(len(rank_info.nodes))]


@contextmanager
def _patient_threads() -> Iterator[None]:
    """Make the threads started here preempt none. gloo's would spin on the displaced one's lock."""
    before = os.sched_getscheduler(0), os.sched_getparam(0)
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, *before)
