"""A rank: the actor that holds one device and runs the engine on it."""

import asyncio
import gc
import os

import psutil
import ray
from ray._private.utils import get_num_cpus

from moesaic.cluster import events
from moesaic.core.settings import Settings
from moesaic.core.shard import Shard
from moesaic.rpc.shard_server import ShardServer


class Rank:
    def __init__(self, settings: Settings) -> None:
        events.forward_logs()
        _use_all_cores()
        self._settings = settings
        self._server: ShardServer | None = None

    async def start(self) -> str:
        """Load the model, and return the shard's gRPC address."""
        self._server = ShardServer(await asyncio.to_thread(_load_shard, self._settings))
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        return await self._server.start(host)

    async def check_health(self) -> None:
        if self._server is not None and self._server.failure is not None:
            raise RuntimeError(f"The engine failed: {self._server.failure!r}")

    async def drain(self, grace_s: float) -> None:
        """Let open sequences run for up to `grace_s`, then abort the rest."""
        if self._server is not None:
            await self._server.stop(grace_s)


def _load_shard(settings: Settings) -> Shard:
    # Imported here, so that torch is loaded in no process but this one.
    from moesaic.engine.engine import Engine
    from moesaic.engine.loop import EngineLoop

    engine = Engine.load(settings)
    gc.freeze()  # or a full collection would walk all of torch in mid-step
    return EngineLoop(engine)


def _use_all_cores() -> None:
    """Undo the single thread that Ray gives an actor. Torch reads this when it is imported."""
    if os.environ.get("OMP_NUM_THREADS", "1") == "1":
        allowed = min(get_num_cpus(), len(os.sched_getaffinity(0)))  # by container and by taskset
        cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
        os.environ["OMP_NUM_THREADS"] = str(max(1, int(cores)))
    # The router needs those cores too, and threads that spin would fight it for them.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
