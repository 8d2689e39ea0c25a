"""The adapters that a router serves, and how an administrator changes them."""

import asyncio
from collections.abc import Mapping

from moesaic.checkpoint.adapter_files import about_adapter, pin_adapter
from moesaic.checkpoint.revision import pinned_adapters
from moesaic.core.adapters import MAX_ADAPTERS, Adapter, served
from moesaic.core.control import ServerState
from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.core.settings import Settings
from moesaic.router.control.plane import ControlPlane, Held
from moesaic.router.errors import UnknownAdapterError


class ServedAdapters:
    def __init__(self, settings: Settings, control: ControlPlane) -> None:
        self._settings, self._control = settings, control
        self._at_start = pinned_adapters(settings)

    def __contains__(self, name: str | None) -> bool:
        return self.digest_of(name or "") is not None

    def digest_of(self, name: str) -> str | None:
        changes = self._control.state.adapters
        adapter = (changes if name in changes else self._at_start).get(name)
        return adapter.digest if adapter else None

    def all(self) -> dict[str, Adapter]:
        return served(self._at_start, self._control.state.adapters)

    async def load(self, name: str, path: str, *, replace: bool = False) -> None:
        """Return when every rank has it. Open requests keep the one that it replaces."""
        self._require_room(name, self.all(), replace)
        try:
            with about_adapter(name):
                adapter = await asyncio.to_thread(pin_adapter, path, self._settings)
        except StartupError as error:
            raise InvalidRequestError("lora_path", str(error)) from None

        def add(state: ServerState) -> ServerState:
            self._require_room(name, served(self._at_start, state.adapters), replace)
            return self._with(state, name, adapter)

        async def change(held: Held) -> None:
            await held.change(add)  # which every present group must accept
            optional = adapter.model_copy(update={"optional": True})
            await held.change(lambda state: self._with(state, name, optional))

        await self._control.exclusively(change)

    async def unload(self, name: str) -> None:
        """Refuse new requests for it. Open ones finish."""

        def remove(state: ServerState) -> ServerState:
            if name not in served(self._at_start, state.adapters):
                raise UnknownAdapterError("lora_name", name)
            return self._with(state, name, None)

        await self._control.change(remove)

    def _with(self, state: ServerState, name: str, adapter: Adapter | None) -> ServerState:
        changes = {**state.adapters, name: adapter}
        if adapter is None and name not in self._at_start:
            del changes[name]
        return state.model_copy(update={"adapters": changes})

    def _require_room(self, name: str, present: Mapping[str, Adapter], replace: bool) -> None:
        if not self._settings.enable_lora:
            raise InvalidRequestError("lora_name", "needs a server with --enable-lora")
        if name in self._settings.model_names:
            raise InvalidRequestError("lora_name", f"{name!r} is the model's own name")
        if name in present and not replace:
            raise InvalidRequestError(
                "lora_name", f"{name!r} has already been loaded; set load_inplace to replace it"
            )
        if name not in present and len(present) >= MAX_ADAPTERS:
            raise InvalidRequestError("lora_name", f"would be one of over {MAX_ADAPTERS} adapters")
