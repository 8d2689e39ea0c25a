"""Drives a running server through its streamed completions route."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from moesaic.bench.workload import SAMPLINGS
from moesaic.core.errors import UnavailableError

LONGEST_LINE = 2**24  # a stream's first holds the prompt's ids


async def gather_streams(streams: Iterable[Coroutine[Any, Any, list[float]]]) -> list[list[float]]:
    """Run the streams together, begun a turn apart so that none waits for all to be encoded."""
    tasks = []
    for each in streams:
        tasks.append(asyncio.create_task(each))
        await asyncio.sleep(0)
    return await asyncio.gather(*tasks)


def root_of(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


@asynccontextmanager
async def connect(url: str, headers: Mapping[str, str]) -> AsyncIterator[aiohttp.ClientSession]:
    try:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            headers=headers,
            read_bufsize=LONGEST_LINE,
        ) as session:
            yield session
    except aiohttp.ClientError as error:
        raise UnavailableError(f"No answer from {url}: {error}") from None


async def stream(
    session: aiohttp.ClientSession, root: str, body: Mapping[str, Any], sampling: str
) -> tuple[list[float], list[int]]:
    """Return when each token arrived, and the ids if the body asks for them."""
    route, arrivals, ids = f"{root}/v1/completions", list[float](), list[int]()
    body = {"stream": True, "ignore_eos": True, **SAMPLINGS[sampling], **body}
    async with session.post(route, json=body) as response:
        if response.status != 200:
            raise UnavailableError(f"{route} gave {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                now = time.perf_counter()
                for choice in json.loads(line[6:]).get("choices", ()):
                    # A message holds several tokens when the client lags.
                    ids += (new := choice.get("token_ids") or ())
                    arrivals += [now] * (len(new) if body["return_token_ids"] else not arrivals)
    if len(arrivals) != (wanted := body["max_tokens"]):
        raise UnavailableError(f"A stream ended after {len(arrivals)} of {wanted} tokens.")
    return arrivals, ids


def run_round(
    url: str,
    headers: Mapping[str, str],
    model: str,
    prompts: list[list[int]],
    output_len: int,
    sampling: str = "greedy",
    spacing_s: float = 0.0,
) -> list[list[float]]:
    options = {"model": model, "max_tokens": output_len, "return_token_ids": True}

    async def timed(session: aiohttp.ClientSession, number: int, start: float) -> list[float]:
        if spacing_s:
            await asyncio.sleep(start + number * spacing_s - time.perf_counter())
        body = options | {"prompt": prompts[number]}
        arrivals, _ = await stream(session, root_of(url), body, sampling)
        return [arrival - start for arrival in arrivals]

    async def all_streams() -> list[list[float]]:
        async with connect(url, headers) as session:
            start = time.perf_counter()
            return await gather_streams(timed(session, n, start) for n in range(len(prompts)))

    return asyncio.run(all_streams())
