"""The shards that a router can reach, and the choice among them."""

import asyncio
import contextlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from heapq import nlargest
from typing import NamedTuple

from moesaic.core.errors import UnavailableError
from moesaic.core.sequence import Image
from moesaic.core.shard import ShardInfo, ShardKey, ShardStats
from moesaic.router.dispatch.connection import ShardConnection
from moesaic.router.dispatch.prefixes import block_keys
from moesaic.router.dispatch.roles import can_swap, decoding, uncached_tokens, warn_if_apart
from moesaic.router.dispatch.shard_choice import Candidate, choose_shard, hit_worth_following

# Matching a thousand prompts against every shard would stall the event loop.
_MATCHED_PROMPTS = 8


@dataclass(frozen=True, slots=True)
class Route:
    """The shard that was picked for a request, and the prefix blocks that it will cache."""

    key: ShardKey
    connection: ShardConnection
    blocks: Sequence[Sequence[int]]  # each prompt's keys
    hands_over: bool = False  # the shard only computes the prompts

    @property
    def weight_version(self) -> str:
        """The shard's, as of the tokens that have arrived."""
        return self.connection.state.weights_of(self.connection.info.revision).version

    def mark_sent(self) -> None:
        """Record the prompts as cached. Not at the pick, as a refused request caches nothing."""
        for keys in self.blocks:
            self.connection.prefixes.add(keys)


class Needs(NamedTuple):
    """What a request that has begun asks of its next shard."""

    revision: str
    context: int
    avoided_groups: Container[str]  # unless there is no other
    lender: ShardInfo | None = None  # a shard that can use its pages is preferred

    def met_by(self, info: ShardInfo) -> bool:
        return info.revision == self.revision and info.max_model_len >= self.context


class ShardPool:
    def __init__(self, *, prefix_caching: bool, prefill_threshold: int = 0) -> None:
        self._prefix_caching, self._prefill_threshold = prefix_caching, prefill_threshold
        self._active: dict[ShardKey, ShardConnection] = {}  # the least recently picked is first
        self._draining: list[ShardConnection] = []
        self._changed = asyncio.Event()
        self._closed = False
        self._serial = 0  # of the server's latest state

    def add(self, key: ShardKey, connection: ShardConnection) -> None:
        self.remove(key)
        warn_if_apart(key, connection.info, self._active)
        self._active[key] = connection
        self._changed.set()

    def remove(self, key: ShardKey) -> None:
        if (connection := self._active.pop(key, None)) is not None:
            connection.drain()
            self._draining = [*(old for old in self._draining if not old.closed), connection]

    def require(self, serial: int) -> None:
        """Send requests only to shards that have this state of the server."""
        self._serial = serial
        self._changed.set()

    def accepting(self) -> dict[ShardKey, ShardConnection]:
        """The connections that take requests."""
        connected, serial = self.connected(), self._serial
        if not serial:
            return connected
        return {key: each for key, each in connected.items() if each.state.serial >= serial}

    def connected(self) -> dict[ShardKey, ShardConnection]:
        """Those, and any that are behind. It drops those that broke or began to drain."""
        for key in [key for key, connection in self._active.items() if not connection.accepting]:
            self.remove(key)
        return self._active

    @property
    def info(self) -> ShardInfo:
        return min(self._require_shards().values(), key=lambda shard: shard.load).info

    def _require_shards(self) -> Mapping[ShardKey, ShardConnection]:
        if not (active := self.accepting()):
            raise UnavailableError("No shard of the model is ready. Try again soon.")
        return decoding(active)

    def pick(
        self, prompts: Sequence[tuple[Sequence[int], Sequence[Image]]], n: int, salt: bytes = b""
    ) -> Route:
        """Pick one shard for all of a request's choices. A prompt is its ids and its images."""
        active = self._require_shards()
        # For a lone shard too, since another may join.
        blocks = [block_keys(*prompt, salt) for prompt in prompts] if self._prefix_caching else []
        return self._choose(active, blocks, len(prompts) * n)

    async def pick_again(self, last: Route, sequences: int, needs: Needs) -> Route:
        """Pick a request's next shard, waiting until one meets its needs."""
        while not (
            able := {
                key: shard for key, shard in self.accepting().items() if needs.met_by(shard.info)
            }
        ):
            if self._closed:
                raise UnavailableError("The request's router has stopped.")
            self._changed.clear()
            await self._changed.wait()
        fresh = {key: shard for key, shard in able.items() if key.group not in needs.avoided_groups}
        shards = decoding(fresh or able)
        if lender := needs.lender:
            shards = {key: x for key, x in shards.items() if can_swap(lender, x.info)} or shards
        return self._choose(shards, last.blocks, sequences)

    def pick_prefill(self, route: Route, sequences: int, needs: Needs) -> Route | None:
        """Pick a shard to compute the prompts first, unless the route's own has little to do."""
        own, longest = route.connection, nlargest(_MATCHED_PROMPTS, route.blocks, key=len)
        if uncached_tokens(own, longest) < self._prefill_threshold:
            return None
        able = {
            key: shard
            for key, shard in self.accepting().items()
            if shard.info.role == "prefill"
            and can_swap(shard.info, own.info)
            and needs.met_by(shard.info)
            and key.group not in needs.avoided_groups
        }
        if not able:
            return None
        return replace(self._choose(able, route.blocks, sequences), hands_over=True)

    def _choose(
        self,
        shards: Mapping[ShardKey, ShardConnection],
        blocks: Sequence[Sequence[int]],
        sequences: int,
    ) -> Route:
        """Choose among these shards. Equals take turns, or idle routers would pick alike."""
        longest = nlargest(_MATCHED_PROMPTS, blocks, key=len)
        candidates = [
            Candidate(
                key,
                load=shard.load + shard.others_load,
                room=shard.info.max_num_seqs - shard.load - shard.others_load,
                hit=hit_worth_following(map(shard.prefixes.match, longest)),
            )
            for key, shard in shards.items()
        ]
        key = choose_shard(candidates, sequences)
        self._active[key] = self._active.pop(key)
        return Route(key, self._active[key], blocks)

    async def fetch_stats(self) -> dict[ShardKey, ShardStats]:
        """The statistics of each shard that answers."""
        stats = {}

        async def fetch(key: ShardKey, connection: ShardConnection) -> None:
            with contextlib.suppress(UnavailableError):
                stats[key] = await connection.fetch_stats()

        await asyncio.gather(*(fetch(*entry) for entry in self.accepting().items()))
        return stats

    async def close(self) -> None:
        connections = [*self._active.values(), *self._draining]
        self._active, self._draining = {}, []
        self._closed = True
        self._changed.set()
        await asyncio.gather(*(connection.close() for connection in connections))
