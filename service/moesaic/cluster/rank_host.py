"""What a rank's process does, whoever has started it: load the model, and serve its shard."""

import asyncio
import logging
import os
import socket
from typing import TYPE_CHECKING

import psutil

from moesaic.cluster.timing import HANDOVER_S
from moesaic.core.heartbeat import Heartbeat, Reading
from moesaic.core.rank_info import RankInfo
from moesaic.core.settings import Settings
from moesaic.core.shard import Shard, ShardStats
from moesaic.host.heap import keep_collections_out_of_steps
from moesaic.rpc.shard_server import ShardServer

if TYPE_CHECKING:
    from moesaic.engine.loop import EngineLoop


class RankHost:
    def __init__(self, settings: Settings, store_socket: socket.socket | None = None) -> None:
        self._settings, self._store_socket = settings, store_socket
        self._heartbeat = Heartbeat()
        self._shard: Shard | None = None
        self._server: ShardServer | None = None

    async def serve(self, rank_info: RankInfo, shard_secret: str) -> str | None:
        """Load the model. A shard's first rank returns the shard's gRPC address."""
        if rank_info.rank:  # they would all say the same
            logging.getLogger("moesaic").setLevel(logging.ERROR)
        if (shard := await asyncio.to_thread(self._load, rank_info)) is None:
            return None
        self._shard = shard
        self._server = ShardServer(shard, shard_secret, self._settings.role, shard.pages)
        return await self._server.start(rank_info.host)

    async def heartbeat(self) -> Reading:
        return self._heartbeat.read()

    async def load(self) -> tuple[ShardStats, int]:
        """On a shard's first rank: its statistics, and the most sequences that it can run."""
        assert self._shard is not None
        return self._shard.stats, self._shard.info.max_num_seqs

    async def drain(self, grace_s: float) -> None:
        """Let open sequences run for up to `grace_s`, then abort the rest."""
        if self._server is not None:
            await self._server.stop(grace_s, handover_s=min(HANDOVER_S, grace_s / 2))

    async def end(self) -> None:
        os._exit(1)

    def _load(self, rank_info: RankInfo) -> "EngineLoop | None":
        # Imported here, so that torch is loaded in no process but this one.
        from moesaic.engine.engine import Engine
        from moesaic.engine.loop import EngineLoop, follow
        from moesaic.engine.startup import start_rank

        rank = start_rank(self._settings, rank_info, self._store_socket)
        self._heartbeat = rank.topology.heartbeat
        keep_collections_out_of_steps()
        if rank.topology.links.leader is not None:
            follow(rank)
            return None
        return EngineLoop(Engine.on(rank, self._settings))


def share_cores(cpus: float, ranks: int, *, on_gpu: bool) -> None:
    """Give this rank its part of the cores. Torch reads this when it is imported."""
    if os.environ.get("OMP_NUM_THREADS", "1") == "1":  # as Ray sets it for an actor
        allowed = min(cpus, len(os.sched_getaffinity(0)))  # by container and by taskset
        cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
        os.environ["OMP_NUM_THREADS"] = str(max(1, int(cores) // ranks))
    # The router needs those cores too, and threads that spin would fight it for them.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if on_gpu:  # half a millisecond, so that they stay awake between the copies that load weights
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
