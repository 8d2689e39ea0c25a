"""Reserves a group's places in the cluster: all of them, or none."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

import ray
from ray import serve
from ray.util.placement_group import PlacementGroup

from moesaic.cluster.ray_internals import free_resources
from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.settings import Settings

logger = logging.getLogger(__name__)

_LOOK_AGAIN_S = 10.0  # long enough for the group that this one replaces to have gone
_USUAL_NODE = 8  # ranks


def rank_resources(settings: Settings) -> dict[str, float]:
    return {"CPU": 1.0, "GPU": 1.0} if settings.device == "cuda" else {"CPU": 1.0}


def bundle_sizes(layout: Layout, room: Iterable[int]) -> list[int] | None:
    """Cut the ranks into runs that each stay on a node, or return None if there are too many.

    `room` is the ranks that each node can take. A shard is cut only where no node can take it.
    """
    left, sizes = [0, *room], []
    for _ in range(layout.dp):
        needed = layout.tp
        while needed:
            left.sort()
            if not (taken := min(needed, left[-1])):
                return None
            sizes.append(taken)
            left[-1] -= taken
            needed -= taken
    return sizes


def sizes_to_ask_for(layout: Layout, room: list[int]) -> list[int]:
    """The bundles' sizes for the nodes that exist, or else for more like the largest of them."""
    more = [max(room, default=0) or _USUAL_NODE] * layout.size
    return bundle_sizes(layout, room) or bundle_sizes(layout, more) or []


async def reserve(settings: Settings) -> PlacementGroup:
    """Reserve a group's placement group. It waits a while, as an autoscaler may add room."""
    layout, needs = settings.layout, rank_resources(settings)
    deadline = time.monotonic() + settings.placement_timeout

    def room_on(nodes: Iterable[Mapping[str, float]]) -> list[int]:
        return [int(min(node.get(name, 0) // needs[name] for name in needs)) for node in nodes]

    def whole_room() -> list[int]:
        return room_on(node["Resources"] for node in ray.nodes() if node["Alive"])  # type: ignore[no-untyped-call]

    def ask(sizes: list[int]) -> PlacementGroup:
        bundles = [{name: size * amount for name, amount in needs.items()} for size in sizes]
        placement: PlacementGroup = ray.util.placement_group(bundles, strategy="PACK")
        return placement

    sizes = sizes_to_ask_for(layout, whole_room())
    placement, scout = ask(sizes), None
    try:
        while True:
            with suppress(TimeoutError):
                patience = min(_LOOK_AGAIN_S, max(deadline - time.monotonic(), 1))
                await asyncio.wait_for(placement.ready(), patience)
                return placement
            # An autoscaler ignores a cut too large for its nodes. One node shows their size.
            if not any(room := whole_room()):
                scout = scout or ask([1])
            elif scout:
                ray.util.remove_placement_group(scout)
                scout = None
            free = room_on(free_resources())
            if (better := bundle_sizes(layout, free) or sizes_to_ask_for(layout, room)) != sizes:
                ray.util.remove_placement_group(placement)
                placement = ask(sizes := better)
            elif await asyncio.to_thread(_another_group_drains):  # its places will come free
                deadline = time.monotonic() + settings.placement_timeout
            elif time.monotonic() < deadline:
                logger.warning("Waiting for room. %s", _shortfall(settings))
            else:
                ray.util.remove_placement_group(placement)
                raise _no_room(settings)
    finally:
        if scout:
            ray.util.remove_placement_group(scout)


def _no_room(settings: Settings) -> StartupError:
    surge = "To update a cluster that is full, set max_surge_percent to 0. "
    return StartupError(
        f"{_shortfall(settings)} No room came in {settings.placement_timeout:g} s "
        "(--placement-timeout). Add nodes, or choose a smaller layout or fewer groups. "
        f"{surge * bool(settings.max_surge_percent)}"
        "After three such failures, an update goes on only with a changed config."
    )


def _another_group_drains() -> bool:
    own = serve.get_replica_context()
    application = serve.status().applications.get(own.app_name)
    groups = application.deployments.get(own.deployment) if application else None
    return groups is not None and "STOPPING" in groups.replica_states


def require_gpus(settings: Settings) -> None:
    """Refuse to start with too few GPUs, on a Ray that no node will ever join."""
    needed = sum(own.groups * own.layout.size for own in settings.roles)
    found = ray.cluster_resources().get("GPU", 0)
    if settings.device == "cuda" and not found:
        raise StartupError(
            "--device cuda needs an NVIDIA GPU, and none was found. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    if settings.device == "cuda" and found < needed:
        groups = f"{settings.groups} groups" if settings.groups > 1 else "A group"
        more = "".join(
            f" and {own.groups} of {own.layout} to prefill" for own in settings.roles[1:]
        )
        raise StartupError(
            f"{groups} of {settings.layout}{more} would need {needed} GPUs, and this machine shows "
            f"{found:g}. Check CUDA_VISIBLE_DEVICES, or choose a smaller layout or fewer groups."
        )


def _shortfall(settings: Settings) -> str:
    layout, free, total = settings.layout, ray.available_resources(), ray.cluster_resources()
    missing = [
        f"{layout.size} {name}s, and {free.get(name, 0):g} of the cluster's "
        f"{total.get(name, 0):g} are free"
        for name in rank_resources(settings)
        if free.get(name, 0) < layout.size
    ]
    needs = "; and ".join(missing) or f"{layout.size} places with a CPU beside each device"
    return f"A group of {layout} needs {needs}."
