"""The routes that change the server, with vLLM's names and fields. Each is a gRPC method too."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from pydantic import ConfigDict

from moesaic.router.api.adapter import Json
from moesaic.router.api.models import Model
from moesaic.router.control import actions
from moesaic.router.router import Router


class Fields(Model):
    """The fields of a query string and of a JSON body together."""

    model_config = ConfigDict(strict=False)  # a query has only text
    closed = True


class Action(NamedTuple):
    path: str
    rpc: str  # of AdminService, whose messages have the same fields
    fields: type[Fields]
    run: Callable[[Router, Any], Awaitable[Json]]
    method: str = "POST"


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
)
