"""A group: one Serve replica that owns its ranks, which live and die together."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from moesaic.cluster import events
from moesaic.cluster.discovery import group_metadata
from moesaic.cluster.logs import forward_logs
from moesaic.cluster.rank import Rank, Site
from moesaic.cluster.reservation import rank_resources, reserve
from moesaic.cluster.scaling import LOAD, group_load
from moesaic.cluster.timing import FAULT_SETTLE_S, STEP_TIMEOUT_S
from moesaic.cluster.watchdog import wait_for_eviction, wait_for_fault
from moesaic.core.errors import StartupError
from moesaic.core.rank_info import RankInfo
from moesaic.core.settings import Settings

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Group:
    """The Serve replica of a group. It takes no requests: routers reach its shards over gRPC."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        forward_logs(settings)
        self._settings = settings
        self._secret = secrets.token_hex(16)  # which routers learn through Serve
        self._placement: PlacementGroup | None = None
        self._ranks: list[Any] = []
        self._watches: list[asyncio.Task[str]] = []  # each ends with why the group must go
        try:
            with events.reporting_failure():
                self._placement = await reserve(settings)
                self._ranks = _create_ranks(settings, self._placement)
                self._addresses, nodes = await _start_in_time(self._ranks, settings, self._secret)
        except BaseException:
            self._release()
            raise
        limit_s = settings.step_timeout or STEP_TIMEOUT_S[settings.device]
        watches = self._end_on_fault(limit_s), wait_for_eviction(nodes)
        self._watches = list(map(asyncio.create_task, watches))

    async def record_replica_metadata(self) -> dict[str, Any]:
        return group_metadata(self._settings, self._addresses, self._secret)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        leaders = self._ranks[:: self._settings.layout.tp]
        shards = await asyncio.gather(*(rank.load.remote() for rank in leaders))
        return {LOAD: group_load(self._settings, shards)} if shards else {}

    async def check_health(self) -> None:
        for watch in self._watches:
            if watch.done():
                raise RuntimeError(watch.result())

    async def __del__(self) -> None:
        """Drain the ranks and end them. Serve has told the routers by now."""
        draining = [rank.drain.remote(self._settings.drain_timeout) for rank in self._ranks]
        await asyncio.gather(*draining, return_exceptions=True)
        for watch in self._watches:
            watch.cancel()
        self._release()

    async def _end_on_fault(self, limit_s: float) -> str:
        """End all ranks at a fault. Nothing else is sure to free one that is in a collective."""
        fault = await wait_for_fault(self._ranks, limit_s)
        logger.error("%s\nIts group will be replaced.", fault)
        for rank in self._ranks:  # `ray.kill` does nothing until a lost head is back
            rank.end.remote()
        self._release()
        return fault

    def _release(self) -> None:
        while self._ranks:
            ray.kill(self._ranks.pop())
        if self._placement is not None:
            ray.util.remove_placement_group(self._placement)
            self._placement = None


def _create_ranks(settings: Settings, placement: PlacementGroup) -> list[Any]:
    needs = rank_resources(settings)
    return [
        ray.remote(Rank)
        .options(
            num_cpus=needs["CPU"],
            num_gpus=needs.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement, index),
        )
        .remote(settings)
        for index, bundle in enumerate(placement.bundle_specs)
        for _ in range(round(bundle["CPU"] / needs["CPU"]))
    ]


async def _start_in_time(
    ranks: list[Any], settings: Settings, shard_secret: str
) -> tuple[list[str], set[str]]:
    try:
        async with asyncio.timeout(settings.startup_timeout) as limit:
            return await _start(ranks, settings, shard_secret)
    except TimeoutError:
        if not limit.expired():
            raise
        raise StartupError(
            f"The ranks were not ready after {settings.startup_timeout:g} s (--startup-timeout)."
        ) from None


async def _start(
    ranks: list[Any], settings: Settings, shard_secret: str
) -> tuple[list[str], set[str]]:
    """Return the gRPC address of each shard, and the group's nodes."""
    sites: list[Site] = await _from_all(rank.site.remote() for rank in ranks)
    store = (sites[0].host, await ranks[0].open_store.remote()) if len(ranks) > 1 else ("", 0)
    nodes, secret = tuple(site.node for site in sites), secrets.token_bytes(16)
    if len(ranks) > 1:
        count = len(set(nodes))
        where = "one node" if count == 1 else f"{count} nodes"
        logger.info("Starting %d ranks as %s, on %s", len(ranks), settings.layout, where)
    starts = []
    for index, (rank, site) in enumerate(zip(ranks, sites, strict=True)):
        # Ray shows a rank only its own GPU, but NVLink needs its neighbours' too.
        gpus = list(dict.fromkeys(other.gpu for other in sites if other.node == site.node))
        rank_info = RankInfo(index, nodes, site.host, store, secret, gpus.index(site.gpu))
        starts.append(rank.start.remote(rank_info, ",".join(gpus), shard_secret))
    addresses = [address for address in await _from_all(starts) if address]
    if settings.groups > 1 or len(ranks) > 1 or settings.role:
        details = {
            "rank_hosts": [site.host for site in sites],
            "rank_pids": [site.pid for site in sites],
        }
        logger.info(
            "A %sgroup is ready", settings.role and f"{settings.role} ", extra={"details": details}
        )
    return addresses, set(nodes)


async def _from_all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Gather the ranks' answers, or raise the likeliest cause once one has failed.

    The others may wait for that one for ever, or fail because of it.
    """
    tasks = [asyncio.ensure_future(call) for call in calls]
    _, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    if pending:
        await asyncio.wait(pending, timeout=FAULT_SETTLE_S)
    errors = {
        n: error for n, task in enumerate(tasks) if task.done() and (error := task.exception())
    }
    for task in pending:
        task.cancel()
    for index, error in errors.items():
        if isinstance(error, RayActorError | OutOfMemoryError):
            raise StartupError(
                f"The process of rank {index} died while loading the model. "
                "The usual cause is that the machine ran out of memory."
            )
    for error in errors.values():
        if isinstance(error, RayTaskError) and isinstance(error.cause, StartupError):
            raise error.cause from None
    if errors:
        raise next(iter(errors.values()))
    return [task.result() for task in tasks]
