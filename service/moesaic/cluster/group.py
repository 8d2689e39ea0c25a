"""A group: one Serve replica that owns its ranks, which live and die together."""

import logging
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from moesaic.cluster import events
from moesaic.cluster.discovery import shard_metadata
from moesaic.cluster.rank import Rank
from moesaic.cluster.timing import DRAIN_S
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings

logger = logging.getLogger(__name__)


class Group:
    """Takes no requests: routers reach its shards over gRPC."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        events.forward_logs()
        self._ranks = _create_ranks(settings)
        self._failed = False
        with events.reporting_failure():
            self._addresses = [await _start(rank) for rank in self._ranks]

    async def record_replica_metadata(self) -> dict[str, Any]:
        return shard_metadata(self._addresses)

    async def check_health(self) -> None:
        for index, rank in enumerate(self._ranks):
            try:
                await rank.check_health.remote()
            except RayError:
                if not self._failed:
                    logger.error("Rank %d has failed. Its group will be replaced.", index)
                self._failed = True
                raise

    async def __del__(self) -> None:
        """Serve awaits this after it has told the routers that the group is going."""
        for draining in [rank.drain.remote(DRAIN_S) for rank in self._ranks]:
            with suppress(RayError):
                await draining
        for rank in self._ranks:
            ray.kill(rank)


def _create_ranks(settings: Settings) -> list[Any]:
    """Put a rank in each bundle of the placement group that Serve reserved for this replica."""
    placement = ray.util.get_current_placement_group()
    assert placement is not None
    return [
        ray.remote(Rank)
        .options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement, index),
        )
        .remote(settings)
        for index, bundle in enumerate(placement.bundle_specs)
    ]


async def _start(rank: Any) -> str:
    try:
        address: str = await rank.start.remote()
    except RayTaskError as error:
        if isinstance(error.cause, StartupError):
            raise error.cause from None
        raise
    except RayActorError:
        raise StartupError(
            "A rank's process died while loading the model. "
            "The usual cause is that the machine ran out of memory."
        ) from None
    return address
