"""The shards that a router can reach, and the choice among them."""

import asyncio
import contextlib

from moesaic.core.errors import UnavailableError
from moesaic.core.shard import ShardInfo, ShardStats
from moesaic.router.connection import ShardConnection


class ShardPool:
    def __init__(self) -> None:
        self._active: dict[str, ShardConnection] = {}  # the least recently picked is first
        self._draining: list[ShardConnection] = []

    def add(self, key: str, connection: ShardConnection) -> None:
        self.remove(key)
        self._active[key] = connection

    def remove(self, key: str) -> None:
        if (connection := self._active.pop(key, None)) is not None:
            connection.drain()
            self._draining = [*(old for old in self._draining if not old.closed), connection]

    def accepting(self) -> dict[str, ShardConnection]:
        """Drops the connections that have broken or begun to drain."""
        for key in [key for key, connection in self._active.items() if not connection.accepting]:
            self.remove(key)
        return self._active

    @property
    def info(self) -> ShardInfo:
        return self._active[self._least_loaded()].info

    def _least_loaded(self) -> str:
        if not (active := self.accepting()):
            raise UnavailableError("No shard of the model is ready. Try again soon.")
        return min(active, key=lambda key: active[key].load)

    def pick(self) -> ShardConnection:
        """The least loaded shard. Equals take turns, or idle routers would all pick the same."""
        key = self._least_loaded()
        self._active[key] = self._active.pop(key)
        return self._active[key]

    async def fetch_stats(self) -> dict[str, ShardStats]:
        """Leaves out shards that do not answer."""
        stats = {}

        async def fetch(key: str, connection: ShardConnection) -> None:
            with contextlib.suppress(UnavailableError):
                stats[key] = await connection.fetch_stats()

        await asyncio.gather(*(fetch(*entry) for entry in self.accepting().items()))
        return stats

    async def close(self) -> None:
        connections = [*self._active.values(), *self._draining]
        self._active, self._draining = {}, []
        await asyncio.gather(*(connection.close() for connection in connections))
