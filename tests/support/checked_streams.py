"""Streams over HTTP and gRPC, each compared with an undisturbed reply."""

import asyncio
import json
import random
import secrets
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
import grpc

from moesaic.client import AsyncClient
from tests.support.ray_cluster import KEY

SAMPLINGS = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
    {"temperature": 1, "n": 2, "presence_penalty": 0.5},
)


class StreamError(Exception):
    pass


@dataclass(eq=False)
class Stream:
    node: int
    salt: str = field(default_factory=lambda: secrets.token_hex(8))
    tokens: dict[int, list[int]] = field(default_factory=dict)
    struck: list = field(default_factory=list)  # the faults that were open while it was
    error: str = ""

    def add(self, choice, token_ids):
        self.tokens.setdefault(choice, []).extend(token_ids)


def draw_request(seed):
    rng = random.Random(seed)
    prompt = rng.choices(range(3, 256), k=rng.choice([8, 100, 300]))
    limits = {"max_tokens": rng.choice([16, 64, 200]), "ignore_eos": True, "seed": seed}
    return {"prompt": prompt} | limits | SAMPLINGS[seed % len(SAMPLINGS)]


async def over_http(api, request, stream):
    body = request | {"stream": True, "return_token_ids": True, "cache_salt": stream.salt}
    async with (
        aiohttp.ClientSession(api.url, headers=api.headers) as session,
        session.post("/v1/completions", json=body) as response,
    ):
        if response.status != 200:
            raise StreamError(f"{response.status} {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
                    raise StreamError(chunk["error"]["message"])
                for choice in chunk["choices"]:
                    stream.add(choice["index"], choice["token_ids"])


async def over_grpc(api, request, stream):
    async with AsyncClient(api.grpc_address, api_key=KEY) as client:
        async for reply in client.stream(**request, cache_salt=stream.salt):
            for choice in reply.choices:
                stream.add(choice.index, choice.token_ids)


class CheckedStreams:
    def __init__(self, apis, count):
        self.open, self.failed, self.wrong = set(), [], []
        self.whole = Counter()  # by node
        self.fault = None
        self.stopping = False
        self._apis, self._requests = apis, list(map(draw_request, range(count)))

    async def learn_replies(self):
        self._expected = [Stream(0) for _ in self._requests]
        for request, stream in zip(self._requests, self._expected, strict=True):
            await over_http(self._apis[0], request, stream)
            lengths = list(map(len, stream.tokens.values()))
            assert lengths == [request["max_tokens"]] * request.get("n", 1)

    def begin(self, fault):
        self.fault = fault
        for stream in self.open:
            stream.struck.append(fault)

    async def run(self):
        await asyncio.gather(*map(self._repeat, range(len(self._requests))))

    async def _repeat(self, number):
        rng, expected = random.Random(number), self._expected[number].tokens
        while not self.stopping:
            stream = Stream(rng.randrange(len(self._apis)))
            stream.struck += [self.fault] if self.fault else []
            self.open.add(stream)
            try:
                ask = rng.choice([over_http, over_grpc])
                await ask(self._apis[stream.node], self._requests[number], stream)
            except (StreamError, aiohttp.ClientError, grpc.RpcError) as error:
                stream.error = repr(error)
                self.failed.append(stream)
                if any(ids != expected[n][: len(ids)] for n, ids in stream.tokens.items()):
                    self.wrong.append(stream)
                await asyncio.sleep(0.5)
            else:
                self.whole[stream.node] += 1
                if stream.tokens != expected:
                    self.wrong.append(stream)
            self.open.remove(stream)
