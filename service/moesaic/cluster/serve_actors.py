"""Finds the actors that serve an application, by the names that Serve gives them."""

from collections.abc import Container
from contextlib import suppress
from functools import partial
from typing import Any

import ray

from moesaic.cluster import ray_internals

CONTROLLER, PROXY, GROUP = "Serve's controller", "Serve's proxy manager", "A group"
GROUP_DEPLOYMENTS = "Group", "PrefillGroup"  # in the order of `Settings.roles`


def running_actors(application: str, known: Container[str] = ()) -> dict[str, tuple[str, Any]]:
    """Return the role and the handle of each, by name, except for those that are `known`."""
    replica = partial(ray_internals.REPLICA_NAME.format, application=application)
    starts = {  # of a name; the first that fits
        ray_internals.CONTROLLER_NAME: CONTROLLER,
        ray_internals.FALLBACK_PROXY_NAME: "Serve's fallback proxy",
        ray_internals.PROXY_NAME: PROXY,
        replica(deployment="Router"): "A router",
        **{replica(deployment=name): GROUP for name in GROUP_DEPLOYMENTS},
        f"moesaic-ledger-{application}": "The actor that adds up the metrics",
    }
    found = {}
    listed: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    for name, namespace in ((each["name"], each["namespace"]) for each in listed):
        roles = [role for start, role in starts.items() if name.startswith(start)]
        if roles and name not in known:
            with suppress(ValueError):  # it has ended since
                found[name] = roles[0], ray.get_actor(name, namespace)
    return found
