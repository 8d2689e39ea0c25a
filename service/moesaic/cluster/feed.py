"""Follows the feed that Serve's own handles follow, so that the controller is never polled."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.serve._private.common import DeploymentID, DeploymentTargetInfo
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace

Replicas = Mapping[str, Mapping[str, Any]]  # the metadata of those that run, by id


def follow(listeners: Mapping[DeploymentID, Callable[[Replicas], None]]) -> object:
    """Listeners are called on this event loop, for as long as the result is kept."""

    def unpacking(listener: Callable[[Replicas], None]) -> Callable[[DeploymentTargetInfo], None]:
        return lambda targets: listener(
            {each.replica_id.unique_id: each.replica_metadata for each in targets.running_replicas}
        )

    topics: Any = {
        (LongPollNamespace.DEPLOYMENT_TARGETS, deployment): unpacking(listener)
        for deployment, listener in listeners.items()
    }
    return LongPollClient(
        ray.get_actor(SERVE_CONTROLLER_NAME, namespace=SERVE_NAMESPACE),
        topics,
        call_in_event_loop=asyncio.get_running_loop(),
        client_id=f"moesaic-{ray.get_runtime_context().get_actor_id()}",
    )
