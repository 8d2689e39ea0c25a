"""A rank: the actor that holds one device and runs its part of the model on it."""

import os
from typing import NamedTuple

import ray

from moesaic.cluster.logs import forward_logs
from moesaic.cluster.rank_host import RankHost, share_cores
from moesaic.cluster.ray_internals import usable_cpus
from moesaic.core.rank_info import RankInfo
from moesaic.core.settings import Settings
from moesaic.parallel.links import listen


class Site(NamedTuple):
    """Where Ray has put a rank."""

    node: str
    host: str
    gpu: str  # as CUDA_VISIBLE_DEVICES names it; empty on the CPU
    pid: int


class Rank(RankHost):
    def __init__(self, settings: Settings) -> None:
        forward_logs(settings)
        super().__init__(settings)

    async def site(self) -> Site:
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        gpu = "".join(map(str, ray.get_gpu_ids()))
        return Site(ray.get_runtime_context().get_node_id(), host, gpu, os.getpid())

    async def open_store(self) -> int:
        """Listen for the other ranks, and return the port."""
        self._store_socket = listen((await self.site()).host)
        return int(self._store_socket.getsockname()[1])

    async def start(self, rank_info: RankInfo, visible_gpus: str, shard_secret: str) -> str | None:
        """Load the model. A shard's first rank returns the shard's gRPC address."""
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus
        share_cores(usable_cpus(), rank_info.ranks_on_node, on_gpu=bool(visible_gpus))
        return await self.serve(rank_info, shard_secret)
