"""Keeps a rank's adapters at those of the server's state."""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from moesaic.checkpoint.adapter_files import about_adapter, read_adapter
from moesaic.checkpoint.adapter_layout import Packed
from moesaic.checkpoint.revision import pinned_adapters
from moesaic.core.adapters import Adapter, served
from moesaic.core.control import ServerState
from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.core.settings import Settings
from moesaic.engine.control import Change
from moesaic.runner.adapters import Adapters

logger = logging.getLogger(__name__)

_Read = dict[str, tuple[Packed, Packed]]  # by digest


class AdapterLibrary:
    """Knows the adapters by name. One that has been unloaded stays while a sequence uses it."""

    def __init__(
        self, adapters: Adapters, settings: Settings, gather: Callable[[Any], list[Any]]
    ) -> None:
        """`gather` returns what each of the ranks that step together says."""
        self.adapters, self._settings, self._gather = adapters, settings, gather
        self.in_use: Callable[[], Iterable[str]] = tuple  # only a shard's first rank knows
        self._at_start = pinned_adapters(settings)
        self.digests: dict[str, str] = {}
        if self._at_start:
            self._change(self._at_start, self._read(self._at_start, must_fit=True))

    def prepare(self, old: ServerState, new: ServerState) -> Change | None:
        if new.adapters == old.adapters:
            return None
        wanted = served(self._at_start, new.adapters)
        try:
            return partial(self._change, wanted, self._read(wanted))
        except StartupError as error:
            raise InvalidRequestError("lora_path", str(error)) from None

    def _read(self, wanted: Mapping[str, Adapter], *, must_fit: bool = False) -> _Read:
        adapters, read = self.adapters, {}
        for name, each in wanted.items():
            if each.digest in adapters.on_host or each.digest in read:
                continue
            files = None
            try:
                with about_adapter(name):
                    files = read_adapter(each, self._settings)
                    read[each.digest] = adapters.read(files)
            except StartupError as error:
                if not each.optional or (must_fit and files):
                    raise
                logger.error("%s This group refuses its requests until it is loaded again.", error)
        return read

    def _change(self, wanted: Mapping[str, Adapter], read: _Read) -> None:
        held = self.adapters.on_host | read
        missing = [each.digest for each in wanted.values() if each.digest not in held]
        said = self._gather((missing, sorted(self.in_use())))
        lacking = {digest for missing, _ in said for digest in missing}
        self.digests = {n: x.digest for n, x in wanted.items() if x.digest not in lacking}
        kept = {*self.digests.values(), *(digest for _, used in said for digest in used)}
        self.adapters.on_host = {digest: held[digest] for digest in kept}
