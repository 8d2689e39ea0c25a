"""Soaks a server of its own in mixed requests, then overloads it: python -m scripts.soak

It serves a tiny hybrid model with drafts and images on the CPU, and fails if a reply is wrong,
anything stays in use, or memory grows.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import grpc

from moesaic.client import AsyncClient
from tests.support.server import serve, wait_until
from tests.support.tool_chats import TOOLS
from tests.support.vision import IMAGE, as_file, data_url, picture, save_vision_checkpoint

RUNNING, QUEUED, CLIENTS = 16, 32, 21
FLAGS = (
    "--device=cpu",
    f"--max-num-seqs={RUNNING}",
    f"--max-queued-seqs={QUEUED}",
    "--max-num-batched-tokens=256",
    "--kv-cache-tokens=2048",
    "--state-slots=24",
    "--speculative-tokens=2",
)
GAUGES = "sequences_waiting", "sequences_running", "cache_pages_used", "state_slots_used"
INVALID = {"top_p": 2}, {"seed": "x"}, {"unknown": 1}, {"max_tokens": 10**6}, {"guided_regex": "("}
MOST_GROWTH = 0.02
PICTURES = [data_url(as_file(picture(8 + n, 40 - n, n))) for n in range(30)]


def draw_request(rng):
    text = rng.choice(["", "A shared opening. " * 2]) + "".join(
        rng.choices("abc ", k=rng.randint(1, 24))
    )
    content = [{"type": "text", "text": text}]
    content += [{"type": "image_url", "image_url": {"url": rng.choice(PICTURES)}}] * (
        rng.random() < 0.1
    )
    chat, said = (
        {"messages": [{"role": "user", "content": content}]},
        [{"role": "user", "content": text}],
    )
    shared = {"stream": rng.random() < 0.5, "seed": rng.randrange(99), "priority": rng.randrange(3)}
    shared |= {"cache_salt": rng.choice(["", "a"]), "logit_bias": {str(IMAGE): -100}}
    limit = {"max_tokens": rng.randint(1, 8)}
    path, body = rng.choices(
        [
            ("/v1/chat/completions", chat | limit | {"stop": "a", "presence_penalty": 1}),
            (
                "/v1/chat/completions",
                chat | limit | {"guided_regex": f"[0-9]{{{rng.randint(1, 9999)}}}"},
            ),
            (
                "/v1/chat/completions",
                chat | limit | {"tools": TOOLS[1:], "tool_choice": "required"},
            ),
            ("/v1/completions", limit | {"prompt": text, "n": 2, "echo": True, "logprobs": 2}),
            ("/v1/responses", {"input": text, "max_output_tokens": limit["max_tokens"]}),
            ("/v1/messages", limit | {"messages": said}),
            ("grpc", limit | {"prompt": said}),
        ],
        [4, 2, 0.3, 2, 1, 1, 3],
    )[0]
    return path, body if path == "grpc" else body | shared


async def post(session, path, body):
    async with session.post(path, json=body) as response:
        text = await response.text()
        ends = '"finish_reason":"', '"stop_reason":"', '"input_tokens_details":'
        whole = any(end in text for end in ends) and '"error":{' not in text
        return "ok" if response.status == 200 and whole else f"{response.status} {text[-200:]}"


async def one_request(rng, session, client):
    """Return how it ended."""
    path, body = draw_request(rng)
    fate = rng.choices(["ok", "cancelled", "invalid"], [75, 20, 5])[0]
    if fate == "invalid":
        outcome = await post(session, "/v1/completions", {"prompt": "a"} | rng.choice(INVALID))
        return fate if outcome.startswith("400") else outcome
    if fate == "cancelled" and "max_tokens" in body and "tools" not in body:
        body |= {"max_tokens": 200}
    try:
        async with asyncio.timeout(rng.random() ** 2 if fate == "cancelled" else None):
            if path != "grpc":
                return await post(session, path, body)
            messages = [each async for each in client.stream(**body)]
            return "ok" if messages[-1].choices[0].finish_reason else "cut short"
    except TimeoutError:
        return "cancelled"
    except grpc.RpcError as error:
        return str(error)


async def soak(server, seeds):
    outcomes, seeds = Counter(), iter(seeds)

    async def work(session, client):
        for seed in seeds:
            outcome = await one_request(random.Random(seed), session, client)
            outcomes[outcome] += 1

    async with (
        aiohttp.ClientSession(server.url) as session,
        AsyncClient(server.grpc_address) as client,
    ):
        await asyncio.gather(*(work(session, client) for _ in range(CLIENTS)))
    return outcomes


async def overload(server, seconds):
    """Find the rate that it can serve, then offer ten times that."""
    body, times = {"prompt": [1, 2, 3], "max_tokens": 64, "ignore_eos": True}, {}

    async def timed(session):
        began = time.monotonic()
        outcome = await post(session, "/v1/completions", body)
        times.setdefault(outcome[:3], []).append(time.monotonic() - began)

    async with aiohttp.ClientSession(
        server.url, connector=aiohttp.TCPConnector(limit=0)
    ) as session:
        await asyncio.gather(*(timed(session) for _ in range(RUNNING + QUEUED)))
        rate, tasks, began = (RUNNING + QUEUED) / max(times.pop("ok")), [], time.monotonic()
        for number in range(round(10 * rate * seconds)):
            await asyncio.sleep(began + number / (10 * rate) - time.monotonic())
            tasks.append(asyncio.create_task(timed(session)))
        await asyncio.gather(*tasks)
    return {"served_per_s": round(rate, 1)} | {
        outcome: {
            "count": len(each),
            "median_s": round(statistics.median(each), 4),
            "longest_s": round(max(each), 4),
        }
        for outcome, each in times.items()
    }


def fill_word_cache(server):
    """The tokenizers package keeps its first 10,000 words, and here each prompt is one word."""
    for number in range(10_000):
        server.post("/tokenize", {"prompt": str(number)})


def wait_until_free(server):
    names = (*GAUGES, "requests_open")
    wait_until(lambda: not any(server.metric(f"moesaic_{name}") for name in names))


def resident_mib(server):
    return {
        name: round(server.processes_named(prefix)[0].memory_info().rss / 2**20)
        for name, prefix in (("router", "ray::ServeReplica:moesaic:Router"), ("rank", "ray::Rank"))
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    tenth, outcomes, sizes = parser.parse_args().requests // 10, Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        save_vision_checkpoint("qwen3_5", Path(folder))
        with serve(folder, *FLAGS) as server:
            fill_word_cache(server)
            for part in range(10):
                outcomes += asyncio.run(soak(server, range(part * tenth, (part + 1) * tenth)))
                wait_until_free(server)
                sizes.append(resident_mib(server))
                print(dict(outcomes), sizes[-1], file=sys.stderr)
            overloaded = asyncio.run(overload(server, 20))
            wait_until_free(server)
    print(json.dumps({"outcomes": outcomes, "resident_mib": sizes, "overload": overloaded}))
    assert outcomes.keys() == {"ok", "cancelled", "invalid"}
    assert overloaded.keys() == {"served_per_s", "ok", "429"}
    for name, warm in sizes[1].items():  # by then the caches are full
        assert sizes[-1][name] <= warm * (1 + MOST_GROWTH), f"the {name} has grown"


if __name__ == "__main__":
    main()
