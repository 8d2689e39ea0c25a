"""The ledger as an actor. It outlives an update, so that no counter is reset by one."""

import asyncio
import os
import time
from collections.abc import Awaitable
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError

from moesaic.cluster.nodes import beside_routers
from moesaic.core.errors import UnavailableError
from moesaic.core.settings import Settings
from moesaic.router.metrics.ledger import Ledger, Report, Totals

_PATIENCE_S = 8.0  # within Prometheus's default limit for a scrape
_UNUSED_S = 600.0


class LedgerActor(Ledger):
    """The ledger's actor. Nothing owns it, so it ends itself once its application is gone."""

    def __init__(self) -> None:
        super().__init__()
        self._used_at = time.monotonic()
        self._ending = asyncio.get_event_loop().create_task(self._end_when_unused())

    async def record(self, report: Report) -> Totals:
        self._used_at = time.monotonic()
        return await super().record(report)

    async def _end_when_unused(self) -> None:
        while time.monotonic() - self._used_at < _UNUSED_S:
            await asyncio.sleep(_UNUSED_S / 10)
        os._exit(0)


class SharedLedger:
    """A router's handle on the ledger's actor, which it starts if there is none."""

    def __init__(self, application: str, settings: Settings) -> None:
        name = f"moesaic-ledger-{application}" + "-off-head" * bool(settings.router_nodes)
        self._options = {"name": name, "lifetime": "detached", **beside_routers(settings)}
        self._actor: asyncio.Task[Any] | None = None  # one search, which waits for the head

    async def record(self, report: Report) -> Totals:
        try:
            async with asyncio.timeout(_PATIENCE_S):
                if self._actor is None:
                    self._actor = asyncio.create_task(asyncio.to_thread(self._find_or_start))
                actor = await asyncio.shield(self._actor)
                totals: Awaitable[Totals] = actor.record.remote(report)
                return await totals
        except (RayError, TimeoutError, ValueError) as error:  # the last, if it died in between
            if not isinstance(error, TimeoutError | ActorUnavailableError):
                self._actor = None
            raise UnavailableError("The actor that adds up the metrics is not ready.") from error

    def _find_or_start(self) -> Any:
        return ray.remote(LedgerActor).options(get_if_exists=True, **self._options).remote()
