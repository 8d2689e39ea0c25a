"""What an administrator can do to a running server, whichever API asks for it."""

import secrets
from typing import Any

from moesaic.core.control import ServerState
from moesaic.router.control.plane import ControlPlane


async def reset_prefix_cache(control: ControlPlane) -> None:
    """Forget all that is cached. Open sequences are computed again from their tokens."""
    await _set(control, cache_key=secrets.token_hex(8))


async def start_profile(control: ControlPlane) -> None:
    await _set(control, profiling=True)


async def stop_profile(control: ControlPlane) -> None:
    """Return when every rank has written its trace."""
    await _set(control, profiling=False)


async def _set(control: ControlPlane, **fields: Any) -> ServerState:
    return await control.change(lambda state: state.model_copy(update=fields))
