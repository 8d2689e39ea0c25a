"""Keeps a router connected to the shards of the groups that Serve is running."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.serve._private.common import DeploymentTargetInfo
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
from ray.serve.handle import DeploymentHandle

from moesaic.core.errors import UnavailableError
from moesaic.router.router import Router
from moesaic.rpc.shard_client import ShardClient

_RECONNECT_S = 1.0


def shard_metadata(addresses: Sequence[str]) -> dict[str, Any]:
    """What a group publishes through Serve once it is ready."""
    return {"shards": list(addresses)}


class ShardWatcher:
    """Follows the feed that Serve's own handles follow, so the controller is never polled.

    A group leaves that feed before it is asked to stop: routing ends first, then it drains.
    """

    def __init__(self, router: Router, groups: DeploymentHandle[Any]) -> None:
        self._router = router
        self._links: dict[str, asyncio.Task[None]] = {}
        topic: Any = (LongPollNamespace.DEPLOYMENT_TARGETS, groups.deployment_id)
        self._feed = LongPollClient(
            ray.get_actor(SERVE_CONTROLLER_NAME, namespace=SERVE_NAMESPACE),
            {topic: self._update},
            call_in_event_loop=asyncio.get_running_loop(),
            client_id=f"shard-watcher-{ray.get_runtime_context().get_actor_id()}",
        )

    def _update(self, targets: DeploymentTargetInfo) -> None:
        running = {
            f"{group.replica_id.unique_id}/{index}": address
            for group in targets.running_replicas
            for index, address in enumerate(group.replica_metadata["shards"])
        }
        for key in self._links.keys() - running.keys():
            self._links.pop(key).cancel()
        for key in running.keys() - self._links.keys():
            self._links[key] = asyncio.create_task(self._stay_connected(key, running[key]))

    async def _stay_connected(self, key: str, address: str) -> None:
        """A connection can break while its group stays healthy, so make it again."""
        try:
            while True:
                if key not in self._router.shard_keys:
                    with suppress(UnavailableError):
                        self._router.add_shard(key, await ShardClient.connect(address))
                await asyncio.sleep(_RECONNECT_S)
        finally:
            self._router.remove_shard(key)
