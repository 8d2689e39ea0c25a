"""The shards that a router can reach, and the choice among them."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest

from moesaic.core.errors import UnavailableError
from moesaic.core.shard import ShardInfo, ShardKey, ShardStats
from moesaic.router.connection import ShardConnection
from moesaic.router.prefixes import PrefixRecord, block_keys
from moesaic.router.shard_choice import Candidate, choose_shard

# Matching a thousand prompts against every shard would stall the event loop.
_MATCHED_PROMPTS = 8


@dataclass(frozen=True, slots=True)
class Route:
    connection: ShardConnection
    record: PrefixRecord
    blocks: Sequence[Sequence[int]]  # each prompt's keys

    def mark_sent(self) -> None:
        """Apart from the pick, because a request that is then refused fills no cache."""
        for keys in self.blocks:
            self.record.add(keys)


class ShardPool:
    def __init__(self, *, prefix_caching: bool) -> None:
        self._prefix_caching = prefix_caching
        self._active: dict[ShardKey, ShardConnection] = {}  # the least recently picked is first
        self._records: dict[ShardKey, PrefixRecord] = {}
        self._draining: list[ShardConnection] = []

    def add(self, key: ShardKey, connection: ShardConnection) -> None:
        self.remove(key)
        self._active[key] = connection
        self._records[key] = PrefixRecord(connection.info.cache_tokens)

    def remove(self, key: ShardKey) -> None:
        if (connection := self._active.pop(key, None)) is not None:
            del self._records[key]
            connection.drain()
            self._draining = [*(old for old in self._draining if not old.closed), connection]

    def accepting(self) -> dict[ShardKey, ShardConnection]:
        """Drops the connections that have broken or begun to drain."""
        for key in [key for key, connection in self._active.items() if not connection.accepting]:
            self.remove(key)
        return self._active

    @property
    def info(self) -> ShardInfo:
        return min(self._require_shards().values(), key=lambda shard: shard.load).info

    def _require_shards(self) -> dict[ShardKey, ShardConnection]:
        if not (active := self.accepting()):
            raise UnavailableError("No shard of the model is ready. Try again soon.")
        return active

    def pick(self, prompts: Sequence[tuple[int, ...]], n: int) -> Route:
        """One shard for all choices. Equals take turns, or idle routers would all pick the same."""
        active = self._require_shards()
        by_prefix = self._prefix_caching and len(active) > 1
        blocks = [block_keys(prompt) for prompt in prompts] if by_prefix else []
        longest = nlargest(_MATCHED_PROMPTS, blocks, key=len)
        candidates = [
            Candidate(
                key,
                load=shard.load,
                room=shard.info.max_num_seqs - shard.load,
                hit=sum(map(self._records[key].match, longest)),
            )
            for key, shard in active.items()
        ]
        key = choose_shard(candidates, len(prompts) * n)
        active[key] = active.pop(key)
        return Route(active[key], self._records[key], blocks)

    async def fetch_stats(self) -> dict[ShardKey, ShardStats]:
        """Leaves out shards that do not answer."""
        stats = {}

        async def fetch(key: ShardKey, connection: ShardConnection) -> None:
            with contextlib.suppress(UnavailableError):
                stats[key] = await connection.fetch_stats()

        await asyncio.gather(*(fetch(*entry) for entry in self.accepting().items()))
        return stats

    async def close(self) -> None:
        connections = [*self._active.values(), *self._draining]
        self._active, self._records, self._draining = {}, {}, []
        await asyncio.gather(*(connection.close() for connection in connections))
