"""Kills and freezes ranks under steady streams, and compares each reply with an undisturbed one."""

import asyncio
import json
import logging
import random
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import aiohttp
import psutil

from moesaic.bench.own_server import POLL_S, OwnServer, own_server
from moesaic.bench.workload import Workload
from moesaic.core.errors import MoesaicError
from moesaic.core.settings import Settings

logger = logging.getLogger(__name__)

Body = dict[str, Any]
Reply = dict[int, tuple[str, list[int]]]  # each choice's text and tokens

DEFAULTS = {"groups": 2, "tensor_parallel_size": 2, "dtype": "float32", "step_timeout": 10}
# Each with the rank that it strikes. A shard's first rank holds its scheduler.
_FAULTS: dict[str, tuple[int, Callable[[psutil.Process], None]]] = {
    "kill_rank": (-1, psutil.Process.kill),
    "kill_scheduler": (0, psutil.Process.kill),
    "freeze_rank": (-1, psutil.Process.suspend),
}
_SAMPLINGS: tuple[Body, ...] = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
    {"temperature": 1, "n": 2, "presence_penalty": 0.5},
)
_PROMPT_IDS = range(3, 256)  # within any vocabulary


class _LostError(MoesaicError):
    """A request ended without its whole reply."""


@dataclass(slots=True)
class _Tally:
    requests: int = 0
    lost: int = 0
    differing: int = 0
    pause_s: float = 0  # the longest since the last fault
    pauses_s: dict[str, float] = field(default_factory=dict)  # the longest, by kind of fault


def bench_faults(settings: Settings, work: Workload, faults: int) -> dict[str, Any]:
    return asyncio.run(_bench(settings, work, faults))


async def _bench(settings: Settings, work: Workload, faults: int) -> dict[str, Any]:
    bodies, tally = _bodies(work, work.input_len, work.output_len), _Tally()
    logger.info("Starting %d groups as %s", settings.groups, settings.layout)
    async with own_server(settings) as server:
        await server.wait_for_groups(settings)
        expected = await asyncio.gather(*(_ask(server, body, _Tally()) for body in bodies))
        # What a group prefills when it takes over another's streams, halfway through them.
        halfway, prefill = _bodies(work, work.input_len + work.output_len // 2, 1), _Tally()
        await asyncio.gather(*(_ask(server, body, prefill) for body in halfway))

        stopping = asyncio.Event()
        streams = asyncio.gather(
            *(
                _repeat(server, *each, tally, stopping)
                for each in zip(bodies, expected, strict=True)
            )
        )
        try:
            await server.wait_for_groups(settings, busy=True)
            for number, kind in enumerate(islice(cycle(_FAULTS), faults), 1):
                (rank, strike), tally.pause_s = _FAULTS[kind], 0
                strike(server.groups[0][rank])
                await asyncio.sleep(POLL_S)
                await server.wait_for_groups(settings, busy=True)
                tally.pauses_s[kind] = max(tally.pause_s, tally.pauses_s.get(kind, 0))
                logger.info("Fault %d, %s: a pause of %.2f s", number, kind, tally.pause_s)
            stopping.set()
            await streams
            continued = await server.count("moesaic_continuations")
        finally:
            streams.cancel()
            with suppress(asyncio.CancelledError):
                await streams
    return {
        "model": settings.model,
        "groups": settings.groups,
        "layout": str(settings.layout),
        "streams": work.streams,
        "faults": faults,
        "requests": tally.requests,
        "continued": continued,
        "lost": tally.lost,
        "differing": tally.differing,
        "prefill_s": prefill.pause_s,
        **{f"pause_s_{kind}": seconds for kind, seconds in tally.pauses_s.items()},
    }


def _bodies(work: Workload, input_len: int, output_len: int) -> list[Body]:
    rng = random.Random(input_len)
    shared = {
        "max_tokens": output_len,
        "ignore_eos": True,
        "stream": True,
        "return_token_ids": True,
    }
    return [
        shared | sampling | {"prompt": rng.choices(_PROMPT_IDS, k=input_len), "seed": seed}
        for seed, sampling in zip(range(work.streams), cycle(_SAMPLINGS))
    ]


async def _repeat(
    server: OwnServer, body: Body, expected: Reply, tally: _Tally, stopping: asyncio.Event
) -> None:
    while not stopping.is_set():
        tally.requests += 1
        try:
            reply = await _ask(server, body, tally)
            tally.differing += reply != expected
        except (_LostError, aiohttp.ClientError) as error:
            tally.lost += 1
            logger.error("%s", error)
            await asyncio.sleep(1)


async def _ask(server: OwnServer, body: Body, tally: _Tally) -> Reply:
    """Stream one reply. It has a new cache salt, so that no group has the prompt cached."""
    reply: Reply = {}
    last = time.monotonic()
    salted = body | {"cache_salt": secrets.token_hex(8)}
    async with server.session.post("/v1/completions", json=salted) as response:
        async for line in response.content:
            if line.startswith(b"data: [DONE]"):
                return reply
            if (event := line.removeprefix(b"data: ")).startswith(b"{"):
                if "error" in (chunk := json.loads(event)):
                    raise _LostError(f"A request failed: {chunk['error']['message']}")
                [choice], now = chunk["choices"], time.monotonic()
                text, ids = reply.get(choice["index"], ("", []))
                reply[choice["index"]] = text + choice["text"], ids + choice["token_ids"]
                tally.pause_s, last = max(tally.pause_s, now - last), now
    raise _LostError(f"A reply was cut short, with the status {response.status}.")
