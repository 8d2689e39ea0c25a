"""A router in this process, in front of groups of its children. No Ray, and no public port."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from copy import copy
from pathlib import Path
from typing import Any, Self, TypeVar

from moesaic.checkpoint.drafter import locate_target
from moesaic.checkpoint.hub import locate_model
from moesaic.checkpoint.revision import PinnedSettings, of_drafter, pin_model, same_files
from moesaic.cluster.discovery import ShardWatcher, group_metadata
from moesaic.cluster.preflight import check_model
from moesaic.core.errors import MoesaicError, StartupError, UnavailableError
from moesaic.core.settings import Settings
from moesaic.offline.group import POLL_S, ChildGroup
from moesaic.router.metrics.ledger import Ledger
from moesaic.router.router import Router
from moesaic.text.chat_template import given_template

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_FAULTS = 5  # in a row, with no answer between them
_TRIES = 3
_BATCHES_AHEAD = 4  # in flight for each shard, so that none runs dry between two steps
_LEAST_ROOM = 128


def fetch_model(settings: Settings) -> PinnedSettings:
    """Check and download the model. The settings that come back name its folder."""
    if sys.platform != "linux":
        raise StartupError("Moesaic runs models on Linux only.")
    if settings.prefill_groups:
        raise StartupError("--prefill-groups needs `moesaic serve`. Here, use --groups.")
    settings, folder = locate_target(settings)
    check_model(settings, folder)
    with_weights = settings.load_format != "dummy"
    settled = {
        "model": str(locate_model(settings, with_weights=with_weights)),
        "served_model_name": settings.model_names,
        "chat_template": given_template(settings),
        "routers": 1,
        "max_queued_seqs": 2**31,  # callers keep to `room`, and wait where a server would refuse
    }
    if drafter := of_drafter(settings):
        settled["speculative_model"] = str(locate_model(drafter, with_weights=with_weights))
    return pin_model(settings.model_copy(update=settled))


class LocalService:
    """Keeps the groups running while its block lasts, and replaces one that fails."""

    router: Router

    def __init__(self, settings: PinnedSettings) -> None:
        self.settings = settings
        self._groups: dict[str, dict[str, Any]] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._watcher: ShardWatcher | None = None
        self._failure: Exception | None = None
        self._faults = 0

    async def __aenter__(self) -> Self:
        settings = self.settings
        self._keepers = [asyncio.create_task(self._keep(n)) for n in range(settings.groups)]
        try:
            self.router = await asyncio.to_thread(self._make_router)  # while the ranks load
            self._watcher = ShardWatcher(self.router, settings)
            self._publish()
            await self.until_ready(settings.groups * settings.data_parallel_size)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._fail(MoesaicError("The model has been closed."))
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    @property
    def room(self) -> int:
        """How many sequences to keep in flight."""
        settings = self.settings
        running = settings.groups * settings.data_parallel_size * settings.max_num_seqs
        return max(_BATCHES_AHEAD * running, _LEAST_ROOM)

    async def run(self, request: Callable[[], Awaitable[T]]) -> T:
        """Make a request of the router. If it finds no shard, it waits for the next."""
        tries = 0
        while True:
            await self.until_ready()
            try:
                answer = await request()
            except UnavailableError:
                if (tries := tries + 1) == _TRIES and self._failure is None:
                    raise
            else:
                self._faults = 0
                return answer

    async def until_ready(self, shards: int = 1) -> None:
        while self._failure is None and len(self.router.shard_keys) < shards:
            await asyncio.sleep(POLL_S if self._groups or not self._faults else 1)
        if self._failure is not None:
            raise copy(self._failure)  # a traceback would hold its callers as long as this lives

    def _make_router(self) -> Router:
        folder = Path(self.settings.model)
        with same_files(self.settings, folder):
            return Router(self.settings, folder, Ledger().record, local=True, private=True)

    async def _keep(self, number: int) -> None:
        try:
            while True:
                fault = await self._run_group(ChildGroup(self.settings, number))
                self._faults += 1
                if self._faults >= _MAX_FAULTS:
                    raise MoesaicError(f"{fault}\nThat is {self._faults} failures in a row.")
                logger.error("%s\nIts group will be replaced.", fault)
        except Exception as error:
            await self._fail(error)

    async def _run_group(self, group: ChildGroup) -> str:
        try:
            addresses = await group.start()
            self._groups[group.name] = group_metadata(self.settings, addresses, group.secret)
            self._publish()
            return await group.wait_for_fault()
        finally:
            self._groups.pop(group.name, None)
            self._publish()
            await group.close()

    def _publish(self) -> None:
        if self._watcher is not None:
            self._watcher.update({} if self._failure else dict(self._groups))

    async def _fail(self, error: Exception) -> None:
        """End all open and later requests. They raise the first error that was given here."""
        self._failure = self._failure or error
        if self._watcher is not None:
            self._publish()
            await self.router.close()
