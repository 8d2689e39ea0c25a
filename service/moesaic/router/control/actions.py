"""What an administrator can do to a running server, whichever API asks for it."""

import secrets
from collections.abc import Collection
from typing import Any

from moesaic.core.control import PauseMode, ServerState, Tag
from moesaic.router.control.plane import ControlPlane


async def reset_prefix_cache(control: ControlPlane) -> None:
    """Forget all that is cached. Open sequences are computed again from their tokens."""
    await _set(control, **new_cache())


async def start_profile(control: ControlPlane) -> None:
    await _set(control, profiling=True)


async def stop_profile(control: ControlPlane) -> None:
    """Return when every rank has written its trace."""
    await _set(control, profiling=False)


async def pause(control: ControlPlane, mode: PauseMode, *, clear_cache: bool = False) -> None:
    """Hold new requests, and return once the open ones have ended, or with `keep` stand still."""

    def edit(state: ServerState) -> ServerState:
        aborts = state.aborts + (mode == "abort")
        return state.model_copy(update={"paused": mode, "aborts": aborts})

    await control.change(edit)
    await control.drained()
    if clear_cache:
        await reset_prefix_cache(control)


async def resume(control: ControlPlane) -> None:
    await _set(control, paused=None)


async def abort_requests(control: ControlPlane) -> None:
    await control.change(lambda state: state.model_copy(update={"aborts": state.aborts + 1}))


async def sleep(control: ControlPlane, level: int, mode: PauseMode = "abort") -> None:
    """Hold new requests. From level 1, free the cache and the weights' memory on the device."""
    waits = mode == "wait" and not control.state.paused

    def edit(state: ServerState) -> ServerState:
        fields: dict[str, Any] = {"aborts": state.aborts + (mode == "abort")}
        if waits:
            fields["paused"] = None
        if not level:
            return state.model_copy(update=fields | {"asleep": state.asleep | {"scheduling"}})
        if "weights" not in state.asleep:
            fields["sleep_level"] = level
        asleep = frozenset({"weights", "kv_cache"})
        return state.model_copy(update=fields | new_cache() | {"asleep": asleep})

    try:
        if waits:
            await pause(control, "wait")
        await control.change(edit)
    except BaseException:
        if waits:
            await resume(control)
        raise


async def wake_up(control: ControlPlane, tags: Collection[Tag] = ()) -> None:
    """Wake these, or all. Requests run again once nothing sleeps."""

    def edit(state: ServerState) -> ServerState:
        return state.model_copy(update={"asleep": state.asleep.difference(tags or state.asleep)})

    await control.change(edit)


def new_cache() -> dict[str, Any]:
    """Return the fields of a state in which nothing is cached."""
    return {"cache_key": secrets.token_hex(8)}


async def _set(control: ControlPlane, **fields: Any) -> ServerState:
    return await control.change(lambda state: state.model_copy(update=fields))
