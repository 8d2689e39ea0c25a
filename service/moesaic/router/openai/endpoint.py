"""Runs one generation request over HTTP. Plain ASGI, because every token passes through here."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moesaic.core.errors import InvalidRequestError
from moesaic.router.generation import Generation
from moesaic.router.openai.errors import describe_error
from moesaic.router.openai.fields import Fields
from moesaic.router.openai.replies import Reply
from moesaic.router.openai.requests import Call
from moesaic.router.router import Router

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or an nginx in front would hold tokens back
)


class GenerationEndpoint:
    def __init__(
        self, router: Router, read: Callable[[Fields, int], Call], reply: type[Reply]
    ) -> None:
        self._router = router
        self._read = read
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer in a task of its own, which is cancelled as soon as the client leaves."""
        if (body := await _receive_body(receive, self._router.max_request_bytes)) is None:
            return
        answer = asyncio.create_task(self._answer(body, _Exchange(scope, receive, send)))
        departure = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait((answer, departure), return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            answer.cancel()
        if answer.done():
            answer.result()

    async def _answer(self, body: bytes, exchange: "_Exchange") -> None:
        try:
            with self._router.metrics.track("http") as log:
                self._router.check_size(len(body))
                await self._generate(await self._read_body(body), exchange, log)
        except Exception as error:
            with suppress(OSError):  # the client has left
                await exchange.send_error(*describe_error(error))

    async def _read_body(self, body: bytes) -> Call:
        router = self._router
        fields = await router.lanes.read(len(body), partial(Fields.parse, body))
        router.check_model(fields.take("model", str))
        return await router.lanes.read(len(body), partial(self._read, fields, router.context))

    async def _generate(self, call: Call, exchange: "_Exchange", log: dict[str, Any]) -> None:
        router = self._router
        try:
            async with router.generate(call.request, log) as generation:
                reply = self._reply(call, generation, router.model_name, router.vocabulary)
                if call.stream:
                    await exchange.send_stream(generation, reply)
                else:
                    await exchange.send_json(200, reply.whole(await generation.whole()))
        except InvalidRequestError as error:
            name = call.field_names.get(error.field, error.field)
            raise InvalidRequestError(name, error.problem) from None


class _Exchange:
    """The sending side of one HTTP exchange."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._streaming = False

    async def send_json(self, status: int, body: bytes | str) -> None:
        response = Response(body, status, media_type="application/json")
        await response(self._scope, self._receive, self._send)

    async def send_stream(self, generation: Generation, reply: Reply) -> None:
        send = self._send
        self._streaming = True
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        while deltas := await generation.next_deltas():
            events, more = reply.events(deltas), not generation.finished
            await send({"type": "http.response.body", "body": events, "more_body": more})

    async def send_error(self, status: int, body: str) -> None:
        if self._streaming:  # without [DONE], so that no client takes the reply for complete
            await self._send({"type": "http.response.body", "body": f"data: {body}\n\n".encode()})
        else:
            await self.send_json(status, body)


async def _receive_body(receive: Receive, limit: int) -> bytes | None:
    """Stops reading once the body is over the limit. None if the client left."""
    chunks: list[bytes] = []
    size = 0
    while (message := await receive())["type"] == "http.request":
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size > limit or not message.get("more_body"):
            return b"".join(chunks)
    return None


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
