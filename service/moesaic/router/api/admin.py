"""The routes that change the server, with vLLM's names and fields."""

from moesaic.router.api import rollouts
from moesaic.router.api.action import Action, Fields
from moesaic.router.api.adapter import Json
from moesaic.router.control import actions
from moesaic.router.router import Router


class ResetPrefixCache(Fields):
    """Forget all that is cached. Open requests are computed again."""

    hints = frozenset({"reset_running_requests", "reset_external"})


async def _reset_prefix_cache(router: Router, _: ResetPrefixCache) -> Json:
    await actions.reset_prefix_cache(router.control)
    return {"success": True}


class StartProfile(Fields):
    """Start torch's profiler on every rank."""


async def _start_profile(router: Router, _: StartProfile) -> Json:
    await actions.start_profile(router.control)
    return {}


class StopProfile(Fields):
    """Stop the profiler, and write each rank's trace to --torch-profiler-dir."""


async def _stop_profile(router: Router, _: StopProfile) -> Json:
    await actions.stop_profile(router.control)
    return {}


ACTIONS = (
    Action("/reset_prefix_cache", "ResetPrefixCache", ResetPrefixCache, _reset_prefix_cache),
    Action("/start_profile", "StartProfile", StartProfile, _start_profile),
    Action("/stop_profile", "StopProfile", StopProfile, _stop_profile),
    *rollouts.ACTIONS,
)
