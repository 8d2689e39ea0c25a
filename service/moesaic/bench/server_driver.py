"""Drives a running server through its streamed completions route."""

import asyncio
import json
import time
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any

import aiohttp

from moesaic.bench.workload import SAMPLINGS
from moesaic.core.errors import UnavailableError


async def gather_streams(streams: Iterable[Coroutine[Any, Any, list[float]]]) -> list[list[float]]:
    """Run the streams together, begun a turn apart so that none waits for all to be encoded."""
    tasks = []
    for stream in streams:
        tasks.append(asyncio.create_task(stream))
        await asyncio.sleep(0)
    return await asyncio.gather(*tasks)


def run_round(
    url: str,
    headers: Mapping[str, str],
    model: str,
    prompts: list[list[int]],
    output_len: int,
    sampling: str = "greedy",
) -> list[list[float]]:
    route = url.rstrip("/").removesuffix("/v1") + "/v1/completions"
    options = {"model": model, "max_tokens": output_len, "stream": True, **SAMPLINGS[sampling]}
    options |= {"ignore_eos": True, "return_token_ids": True}

    async def stream(session: aiohttp.ClientSession, ids: list[int], start: float) -> list[float]:
        arrivals: list[float] = []
        async with session.post(route, json=options | {"prompt": ids}) as response:
            if response.status != 200:
                raise UnavailableError(f"{route} gave {response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data: {"):
                    for choice in json.loads(line[6:]).get("choices", ()):
                        # A message holds several tokens when the client lags.
                        count = len(choice.get("token_ids") or ())
                        arrivals += [time.perf_counter() - start] * count
        if len(arrivals) != output_len:
            raise UnavailableError(f"A stream ended after {len(arrivals)} of {output_len} tokens.")
        return arrivals

    async def all_streams() -> list[list[float]]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_connect=10)
        async with aiohttp.ClientSession(
            connector=connector, timeout=timeout, headers=headers
        ) as session:
            start = time.perf_counter()
            return await gather_streams(stream(session, ids, start) for ids in prompts)

    try:
        return asyncio.run(all_streams())
    except aiohttp.ClientError as error:
        raise UnavailableError(f"No answer from {route}: {error}") from None
