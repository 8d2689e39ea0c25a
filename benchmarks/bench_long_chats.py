"""The router's time for a turn: python -m benchmarks.bench_long_chats MODEL [TEMPLATE ...]

It counts the process's time from a request's bytes to its reply's, with the frame to a shard, which
answers at once. MODEL gives the tokenizer. It gains the tags of each template, as added tokens.
"""

import argparse
import asyncio
import gc
import json
import random
import re
import shutil
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from starlette.types import Message

from moesaic.bench.table import Report, as_table
from moesaic.checkpoint.hub import locate_model
from moesaic.core.control import ServerState
from moesaic.core.sequence import FinishReason, SequenceRequest, SequenceUpdate
from moesaic.core.settings import Settings
from moesaic.core.shard import ShardInfo, ShardKey
from moesaic.router.api.http import create_app
from moesaic.router.dispatch.connection import SequenceListener, ShardConnection
from moesaic.router.dispatch.prefixes import PrefixRecord
from moesaic.router.metrics.ledger import Ledger
from moesaic.router.metrics.record import RequestRecord
from moesaic.router.router import Router
from moesaic.rpc.frames import encode_submit
from moesaic.rpc.public_requests import decode_request
from moesaic.rpc.v1 import inference_pb2 as pb
from moesaic.text.tokenizer import read_tokenizer

Json = dict[str, Any]

CHAT_TOKENS, TURN_TOKENS, TURNS = 100_000, 2000, 9
# Each shape's number of exchanges before the timed turns, and whether they are tool calls.
SHAPES = {"long": (10, False), "calls": (200, True)}
_TAG = re.compile(r"<[/|\uff5c]?[\w\u2581:\"]+[|\uff5c]?>|\[/?[A-Z_]{4,}\]|\]~!?b[\[\]]|\[e~\[")
_ARGUMENTS = {name: {"type": "string", "description": f"The {name}."} for name in ("path", "mode")}
_SCHEMA = {"type": "object", "properties": _ARGUMENTS, "required": ["path"]}
_TOOLS = [{"name": f"tool_{n}", "description": "It reads a file. " * 20} for n in range(20)]
_OPENING = "You are a coding agent.", "Find the fault."


class Exchange(NamedTuple):
    """What the model said, and the answer: a tool's result if there is a call, or else a user's."""

    said: str
    call_id: str
    answer: str

    @property
    def arguments(self) -> Json:
        return {"path": f"src/{self.call_id}.py", "mode": "whole"}

    @property
    def call(self) -> Json:
        return {"name": "tool_1", "arguments": json.dumps(self.arguments)}


def as_chat(exchanges: Sequence[Exchange]) -> Json:
    messages: list[Json] = [{"role": "system", "content": _OPENING[0]}]
    messages.append({"role": "user", "content": _OPENING[1]})
    for each in exchanges:
        said: Json = {"role": "assistant", "content": each.said}
        answer = {"role": "user", "content": each.answer}
        if each.call_id:
            said["tool_calls"] = [{"id": each.call_id, "type": "function", "function": each.call}]
            answer |= {"role": "tool", "tool_call_id": each.call_id}
        messages += said, answer
    tools = [{"type": "function", "function": tool | {"parameters": _SCHEMA}} for tool in _TOOLS]
    return {"messages": messages, "tools": tools}


def as_response(exchanges: Sequence[Exchange]) -> Json:
    items: list[Json] = [{"role": "user", "content": _OPENING[1]}]
    for each in exchanges:
        items.append({"role": "assistant", "content": [{"type": "output_text", "text": each.said}]})
        if id_ := each.call_id:
            items.append({"type": "function_call", "call_id": id_, **each.call})
            items.append({"type": "function_call_output", "call_id": id_, "output": each.answer})
        else:
            items.append({"role": "user", "content": each.answer})
    tools = [tool | {"type": "function", "parameters": _SCHEMA} for tool in _TOOLS]
    return {"instructions": _OPENING[0], "input": items, "tools": tools}


def as_messages(exchanges: Sequence[Exchange]) -> Json:
    turns: list[Json] = [{"role": "user", "content": _OPENING[1]}]
    for each in exchanges:
        said: list[Json] = [{"type": "text", "text": each.said}]
        answer = {"type": "text", "text": each.answer}
        if id_ := each.call_id:
            said.append({"type": "tool_use", "id": id_, "name": "tool_1", "input": each.arguments})
            answer = {"type": "tool_result", "tool_use_id": id_, "content": each.answer}
        turns += {"role": "assistant", "content": said}, {"role": "user", "content": [answer]}
    tools = [tool | {"input_schema": _SCHEMA} for tool in _TOOLS]
    return {"system": _OPENING[0], "messages": turns, "tools": tools, "max_tokens": 9}


def as_text(exchanges: Sequence[Exchange]) -> Json:
    return {"prompt": "".join(each.said + each.answer for each in exchanges)}


def as_grpc(exchanges: Sequence[Exchange]) -> bytes:
    messages = as_chat(exchanges)["messages"]
    for message in messages:
        message["tool_calls"] = [
            pb.ToolCall(id=call["id"], name="tool_1", arguments_json=call["function"]["arguments"])
            for call in message.get("tool_calls", ())
        ]
    tools = [tool | {"parameters_json": json.dumps(_SCHEMA)} for tool in _TOOLS]
    return pb.GenerateRequest(chat=pb.Chat(messages=messages, tools=tools)).SerializeToString()


ROUTES: dict[str, Callable[[Sequence[Exchange]], Json]] = {
    "chat/completions": as_chat,
    "responses": as_response,
    "messages": as_messages,
    "completions": as_text,
}


class InstantShard:
    """As much of a `ShardConnection` as a request that succeeds will use."""

    info = ShardInfo("Any", 2**20, 2**18, 256, 2**22, (0,), "bfloat16", "cpu")
    state = ServerState()
    load, others_load, accepting, prompt_tokens = 0, 0, True, 0

    def __init__(self) -> None:
        self.prefixes = PrefixRecord(self.info)

    def submit(self, requests: Sequence[SequenceRequest], listener: SequenceListener) -> None:
        encode_submit(requests).SerializeToString()
        InstantShard.prompt_tokens = len(requests[0].prompt_ids)
        update = SequenceUpdate(requests[0].id, (100,), finish_reason=FinishReason.LENGTH)
        asyncio.get_running_loop().call_soon(listener.on_update, update)

    def abort(self, ids: Sequence[str]) -> None: ...

    async def close(self) -> None: ...


class Client:
    """Calls a router that has two shards, with no socket between them."""

    def __init__(self, folder: Path) -> None:
        self.router = Router(Settings(model="any"), folder, Ledger().record)
        self._app = create_app(self.router)
        for name in "ab":
            self.router.add_shard(ShardKey(name), cast(ShardConnection, InstantShard()))

    async def milliseconds(self, route: str, exchanges: Sequence[Exchange]) -> float:
        is_grpc = route == "grpc"
        data = as_grpc(exchanges) if is_grpc else json.dumps(ROUTES[route](exchanges)).encode()
        start = time.process_time()
        await (self._call(data) if is_grpc else self._post(f"/v1/{route}", data))
        return 1e3 * (time.process_time() - start)

    async def _call(self, data: bytes) -> None:
        router, message = self.router, pb.GenerateRequest.FromString(data)
        request = await router.read(len(data), lambda: decode_request(message, router.context))
        async with router.generate(request, RequestRecord("grpc", None, "OK")) as generation:
            await generation.whole()

    async def _post(self, path: str, data: bytes) -> None:
        inbox, sent = asyncio.Queue[Message](), list[Message]()
        inbox.put_nowait({"type": "http.request", "body": data})

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
        await self._app(scope | {"headers": [(b"host", b"localhost")]}, inbox.get, send)
        if sent[0]["status"] != 200:
            raise SystemExit(f"{path} gave {sent[1]['body']}")


def grow_chat(source: str, characters_a_token: float, shape: str) -> Iterator[list[Exchange]]:
    """Yield a chat that no cache has met, then the chat after each further turn."""
    count, has_calls = SHAPES[shape]

    def text(tokens: int) -> str:
        start = random.randrange(len(source) // 2)
        words = source[start : start + round(tokens * characters_a_token)].split(" ")
        return " ".join(
            word + random.choice("abcde") * (n % 50 == 1) for n, word in enumerate(words)
        )

    def exchange(tokens: int) -> Exchange:
        call_id = f"call{random.randrange(10**5):05}" if has_calls else ""
        return Exchange(text(30), call_id, text(tokens - 30 - 50 * has_calls))

    history = (CHAT_TOKENS - TURNS * TURN_TOKENS // 2 - 3000) // count
    exchanges = [exchange(history) for _ in range(count)]
    for _ in range(1 + TURNS):
        yield exchanges
        exchanges = [*exchanges, exchange(TURN_TOKENS)]


async def measure(model: Path, template: Path | None, routes: Sequence[str]) -> list[Report]:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = "".join(path.read_text() for path in modules)
    if (loaded := read_tokenizer(model)) is None:
        raise SystemExit(f"{model} has no tokenizer.")
    tokenizer, sample = loaded.tokenizer, source[: len(source) // 2][-(10**5) :]
    characters_a_token = len(sample) / len(tokenizer.encode(sample))
    tokenizer.add_special_tokens(_TAG.findall(template.read_text()) if template else [])
    with tempfile.TemporaryDirectory() as folder:
        for path in (*model.glob("*config.json"), *model.glob("*.jinja")):
            shutil.copy(path, folder)
        tokenizer.save(f"{folder}/tokenizer.json")
        if template:
            shutil.copy(template, f"{folder}/chat_template.jinja")
        client = Client(Path(folder))
    gc.freeze()  # as a serving router does
    rows = []
    for shape in SHAPES:
        row: Report = {"shape": shape}
        for route in routes:
            chats = grow_chat(source, characters_a_token, shape)
            first, *turns = [await client.milliseconds(route, chat) for chat in chats]
            row |= {f"{route}_first_ms": first, f"{route}_turn_ms": statistics.mean(turns)}
            row.setdefault("last_prompt_tokens", InstantShard.prompt_tokens)
        rows.append(row)
    await client.router.close()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("templates", nargs="*", type=Path)
    parser.add_argument("--routes", nargs="+", default=[*ROUTES, "grpc"], choices=[*ROUTES, "grpc"])
    args = parser.parse_args()
    model = locate_model(Settings(model=args.model), with_weights=False)
    random.seed(0)
    for template in args.templates or [None]:
        rows = asyncio.run(measure(model, template, args.routes))
        print(as_table({"template": template and template.stem, "workloads": rows}), end="\n\n")


if __name__ == "__main__":
    main()
