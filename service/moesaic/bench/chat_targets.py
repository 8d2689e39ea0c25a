"""What chats are sent to: a server of the benchmark's own, one that runs, or a bare engine."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from itertools import count
from typing import TYPE_CHECKING

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from moesaic.bench import server_driver
from moesaic.bench.chats import Counts, Limits, Reply, Target
from moesaic.bench.own_server import own_server
from moesaic.core.errors import UnavailableError
from moesaic.core.sequence import SamplingParams, SequenceRequest, SequenceUpdate
from moesaic.core.settings import Settings
from moesaic.router.metrics.exposition import METRIC_NAMES

if TYPE_CHECKING:
    from moesaic.engine.engine import Engine


class ServerTarget:
    def __init__(self, session: aiohttp.ClientSession, url: str, limits: Limits) -> None:
        self._session, self._url, self.limits = session, url, limits

    async def counts(self) -> Counts:
        async with self._session.get(f"{self._url}/metrics", raise_for_status=True) as response:
            families = text_string_to_metric_families(await response.text())
        totals = {each.name: sum(sample.value for sample in each.samples) for each in families}
        return Counts(*(round(totals[METRIC_NAMES[field]]) for field in Counts._fields))

    async def generate(self, prompt: list[int], tokens: int) -> Reply:
        # With the ids comes the whole prompt, which would add to the time of a lone token.
        body = {"prompt": prompt, "max_tokens": tokens, "return_token_ids": tokens > 1}
        started = time.perf_counter()
        arrivals, ids = await server_driver.stream(self._session, self._url, body, "greedy")
        return Reply(arrivals[0] - started, ids)


@asynccontextmanager
async def running_server(url: str, headers: Mapping[str, str]) -> AsyncIterator[Target]:
    async with server_driver.connect(url, headers) as session:
        yield await _server_target(session, server_driver.root_of(url))


@asynccontextmanager
async def started_server(settings: Settings) -> AsyncIterator[Target]:
    async with own_server(settings) as server:
        await server.wait_for_groups(settings)
        try:
            yield await _server_target(server.session, "")
        except aiohttp.ClientError as error:
            await server.running_by_group()  # raises with its last words, if it has ended
            raise UnavailableError(f"No answer from the server: {error}") from None


async def _server_target(session: aiohttp.ClientSession, url: str) -> Target:
    async with session.get(f"{url}/server_info", raise_for_status=True) as response:
        shards = (await response.json())["shards"]
    if not shards:
        raise UnavailableError("No shard of the server is ready.")
    least = (min(shard[name] for shard in shards) for name in Limits._fields[:2])
    total = (sum(shard[name] for shard in shards) for name in Limits._fields[2:])
    return ServerTarget(session, url, Limits(*least, *total))


class EngineTarget:
    """Steps an engine on the event loop, for as long as a reply is awaited."""

    def __init__(self, engine: "Engine") -> None:
        self._engine, self._numbers = engine, count()
        self._updates: dict[str, asyncio.Queue[tuple[float, SequenceUpdate] | Exception]] = {}
        self._stepping: asyncio.Task[None] | None = None
        self.limits = Limits(*(getattr(engine.info, name) for name in Limits._fields))

    async def counts(self) -> Counts:
        stats = self._engine.stats()
        return Counts(*(getattr(stats, name) for name in Counts._fields))

    async def generate(self, prompt: list[int], tokens: int) -> Reply:
        id_, started = str(next(self._numbers)), time.perf_counter()
        self._engine.add([SequenceRequest(id_, prompt, tokens, SamplingParams(temperature=0))])
        updates = self._updates[id_] = asyncio.Queue()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step())
        ids, arrivals = list[int](), list[float]()
        while len(ids) < tokens:
            if isinstance(news := await updates.get(), Exception):
                raise news
            ids += news[1].token_ids
            arrivals += [news[0]] * len(news[1].token_ids)
        del self._updates[id_]
        return Reply(arrivals[0] - started, ids)

    async def _step(self) -> None:
        try:
            while self._engine.has_work:
                for update in self._engine.step():
                    self._updates[update.id].put_nowait((time.perf_counter(), update))
                await asyncio.sleep(0)
        except Exception as error:
            for updates in self._updates.values():
                updates.put_nowait(error)


@asynccontextmanager
async def bare_engine(settings: Settings) -> AsyncIterator[Target]:
    from moesaic.bench.engine_driver import load_engine  # only this target needs torch

    yield EngineTarget(load_engine(settings))
