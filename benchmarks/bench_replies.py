"""The host's time for an output token, by API and option: python -m benchmarks.bench_replies MODEL

It counts the process's time from a shard's frame to the reply's bytes, with no socket on either
side, and apart from that the shard's time to make the frame. MODEL gives the tokenizer.
"""

import argparse
import asyncio
import gc
import inspect
import json
import random
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, cast

import numpy as np
from starlette.types import Message

from benchmarks.bench_long_chats import InstantShard
from moesaic.bench.table import Report, as_table
from moesaic.checkpoint.hub import locate_model
from moesaic.core.sequence import FinishReason, SequenceRequest, SequenceUpdate, TokenLogprobs
from moesaic.core.settings import Settings
from moesaic.core.shard import ShardKey
from moesaic.router.api.http import create_app
from moesaic.router.dispatch.connection import SequenceListener, ShardConnection
from moesaic.router.metrics.ledger import Ledger
from moesaic.router.router import Router
from moesaic.rpc import frames
from moesaic.rpc.internal.shard_pb2 import ShardFrame
from moesaic.rpc.public_service import PublicService
from moesaic.rpc.v1 import inference_pb2 as pb
from moesaic.text.tokenizer import read_tokenizer

Json = dict[str, Any]

_MESSAGES = [{"role": "user", "content": "Hello"}]
_TOOL = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}
_CHAT = "chat/completions"
CASES: dict[str, tuple[str, Json]] = {
    "completions": ("completions", {"prompt": "Hello"}),
    "completions_top_5": ("completions", {"prompt": "Hello", "logprobs": 5}),
    "chat": (_CHAT, {"messages": _MESSAGES}),
    "chat_stop": (_CHAT, {"messages": _MESSAGES, "stop": ["\nUser:", "</answer>", "####"]}),
    "chat_tools": (_CHAT, {"messages": _MESSAGES, "tools": [_TOOL]}),
    "chat_top_0": (_CHAT, {"messages": _MESSAGES, "logprobs": True}),
    "chat_top_5": (_CHAT, {"messages": _MESSAGES, "logprobs": True, "top_logprobs": 5}),
    "chat_top_20": (_CHAT, {"messages": _MESSAGES, "logprobs": True, "top_logprobs": 20}),
    "responses": ("responses", {"input": "Hello"}),
    "messages": ("messages", {"messages": _MESSAGES}),
    "grpc": ("grpc", {"text": "Hello"}),
    "grpc_top_0": ("grpc", {"text": "Hello", "logprobs": 0}),
    "grpc_top_20": ("grpc", {"text": "Hello", "logprobs": 20}),
}


class SteppedShard(InstantShard):
    """Answers every sequence with the same text, a token a step."""

    def __init__(self, text_ids: Sequence[int]) -> None:
        super().__init__()
        self.text_ids = text_ids
        self.open: dict[str, tuple[SequenceRequest, SequenceListener]] = {}

    def submit(self, requests: Sequence[SequenceRequest], listener: SequenceListener) -> None:
        self.open |= {request.id: (request, listener) for request in requests}

    def updates(self, step: int, *, last: bool) -> list[SequenceUpdate]:
        reason = FinishReason.LENGTH if last else None
        return [
            SequenceUpdate(id_, (self.text_ids[step],), self._logprobs(request), reason)
            for id_, (request, _) in self.open.items()
        ]

    def deliver(self, frame: bytes) -> None:
        for update in frames.decode_step(ShardFrame.FromString(frame).step):
            self.open[update.id][1].on_update(update)

    def _logprobs(self, request: SequenceRequest) -> tuple[TokenLogprobs, ...]:
        if (top := request.sampling.logprobs) is None:
            return ()
        sampled, *values = np.log(np.random.rand(1 + top)).astype(np.float32).tolist()
        ids = random.sample(self.text_ids, top)
        return (TokenLogprobs(sampled, tuple(zip(ids, values, strict=True))),)


def http_call(router: Router) -> Callable[[str, Json], Coroutine[Any, Any, None]]:
    app = create_app(router)

    async def call(route: str, body: Json) -> None:
        inbox = asyncio.Queue[Message]()
        inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message: Message) -> None:
            if message.get("status", 200) != 200:
                raise SystemExit(f"{route} gave {message['status']}")

        scope = {"type": "http", "method": "POST", "path": f"/v1/{route}", "query_string": b""}
        await app(scope | {"headers": [(b"host", b"localhost")]}, inbox.get, send)

    return call


class _Context:
    """As much of a gRPC call's context as one that succeeds will use."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *_: () if name == "invocation_metadata" else None


async def grpc_call(router: Router, body: Json, *, stream: bool) -> None:
    service, request = PublicService(router), pb.GenerateRequest(**body)
    if not stream:
        (await service.Generate(request, cast(Any, _Context()))).SerializeToString()
        return
    async for message in service.GenerateStream(request, cast(Any, _Context())):
        message.SerializeToString()


async def time_case(
    router: Router, shard: SteppedShard, case: str, streams: int, tokens: int, *, stream: bool
) -> tuple[float, float]:
    """Return the router's microseconds a token, and the shard's."""
    (route, body), post = CASES[case], http_call(router)
    body = body | {"max_output_tokens" if route == "responses" else "max_tokens": tokens}
    calls = [
        asyncio.create_task(
            grpc_call(router, body, stream=stream)
            if route == "grpc"
            else post(route, body | {"stream": stream})
        )
        for _ in range(streams)
    ]
    while len(shard.open) < streams and not any(call.done() for call in calls):
        await asyncio.sleep(0.01)
    told, routing, framing = dict.fromkeys(shard.open, 0), 0.0, 0.0
    for step in range(tokens):
        updates = shard.updates(step, last=step == tokens - 1)
        start = time.process_time()
        frame = frames.encode_step(updates, told).SerializeToString()
        framed = time.process_time()
        shard.deliver(frame)
        await (asyncio.gather(*calls) if step == tokens - 1 else asyncio.sleep(0))
        routing, framing = routing + time.process_time() - framed, framing + framed - start
    shard.open.clear()
    return 1e6 * routing / (streams * tokens), 1e6 * framing / (streams * tokens)


async def measure(args: argparse.Namespace) -> list[Report]:
    settings = Settings(model=args.model)
    folder = locate_model(settings, with_weights=False)
    if (loaded := read_tokenizer(folder)) is None:
        raise SystemExit(f"{args.model} has no tokenizer.")
    shard = SteppedShard(loaded.tokenizer.encode(inspect.getsource(argparse)).ids)
    router = Router(settings, folder, Ledger().record)
    router.add_shard(ShardKey("a"), cast(ShardConnection, shard))
    gc.freeze()  # as a serving router does
    rows: list[Report] = [{"us_a_token": name} for name in ("streamed", "whole", "shard")]
    for case in args.cases:
        for row, stream in zip(rows, (True, False), strict=False):
            rounds = [
                await time_case(router, shard, case, args.streams, args.tokens, stream=stream)
                for _ in range(args.rounds)
            ]
            row[case], rows[2][case] = map(min, zip(*rounds, strict=True))
    await router.close()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="The least time counts.")
    print(as_table({"workloads": asyncio.run(measure(parser.parse_args()))}))


if __name__ == "__main__":
    main()
