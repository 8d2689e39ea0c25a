"""Runs one request over HTTP. Plain ASGI, because every token passes through here."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from moesaic.core.errors import InvalidRequestError
from moesaic.router.api.action import Action
from moesaic.router.api.adapter import ApiRequest, Json, Reply, parse_body
from moesaic.router.api.errors import Failure
from moesaic.router.api.gate import RECORD
from moesaic.router.api.uploads import Upload
from moesaic.router.errors import ClientLeftError
from moesaic.router.metrics.record import RequestRecord
from moesaic.router.reply.generation import Generation
from moesaic.router.router import Router
from moesaic.text.json_values import to_json

_JSON_HEADER = b"content-type", b"application/json"
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or an nginx in front would hold tokens back
)


class _Exchange:
    """One request's body, and its reply."""

    def __init__(self, router: Router, scope: Scope, receive: Receive, send: Send) -> None:
        self.record: RequestRecord = scope[RECORD]
        self.upload: Upload = router.uploads.open()
        self.size, self.adapter = 0, ""
        self._router, self.scope, self._receive, self._send = router, scope, receive, send
        self._chunks: list[bytes] = []
        self._streamed: Reply | None = None

    @asynccontextmanager
    async def receive(self) -> AsyncIterator[None]:
        """Wait for the body. The block is then cancelled as soon as the client leaves."""
        with self.upload:
            await self._receive_body()
            try:
                async with asyncio.timeout(None) as presence:
                    watch = asyncio.create_task(self._expire_at_departure(presence))
                    try:
                        yield
                    finally:
                        watch.cancel()
            except TimeoutError:
                if not presence.expired():
                    raise
                raise ClientLeftError from None

    async def parse(self) -> Json:
        """Parse the body and drop its bytes, since the request may run for long."""
        body = await self._router.read(self.size, self.parse_now)
        self.adapter = self._router.adapter_for(body.get("model"))
        return body

    def parse_now(self) -> Json:
        chunks, self._chunks = self._chunks, []
        return parse_body(b"".join(chunks))

    async def send_json(self, pieces: list[bytes]) -> None:
        length = b"content-length", b"%d" % sum(map(len, pieces))
        headers = [length, _JSON_HEADER]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send_body(pieces, more=False)

    async def send_json_as_written(self, pieces: Iterator[bytes]) -> None:
        """Write each piece when the client has room for it, so a long reply is never held whole."""
        first, second = next(pieces), next(pieces, None)
        if second is None:
            await self.send_json([first])
            return
        await self._send({"type": "http.response.start", "status": 200, "headers": [_JSON_HEADER]})
        for piece in chain((first, second), pieces):
            await self._send_body([piece], more=True)
            await asyncio.sleep(0)  # a send to a quick client lets no other request run
        await self._send_body([b""], more=False)

    async def send_stream(self, generation: Generation, reply: Reply) -> None:
        router, send, more = self._router, self._send, True
        self._streamed = reply
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        while more:
            deltas = await generation.next_deltas()
            if deltas and generation.returns_prompt:
                events = await router.write(generation, deltas, partial(reply.events, deltas))
            else:
                events = reply.events(deltas) if deltas else ""
            more = not generation.finished
            await self._send_body(reply.pieces(events) if events else [reply.keep_alive], more=more)

    async def end_stream(self, error: Exception) -> bool:
        """End the stream with an error event. Return False if no stream has begun."""
        if self._streamed is None:
            return False
        failure = Failure.of(error, self.scope)
        self.record.fail(error, failure.status)
        body = self._streamed.failure(failure).encode()
        with suppress(OSError):  # the client has left
            await self._send({"type": "http.response.body", "body": body})
        return True

    async def _send_body(self, pieces: list[bytes], *, more: bool) -> None:
        for piece in pieces[:-1]:
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        await self._send({"type": "http.response.body", "body": pieces[-1], "more_body": more})

    async def _receive_body(self) -> None:
        async with self.upload.arriving():
            while (message := await self._receive())["type"] == "http.request":
                self._chunks.append(chunk := message.get("body", b""))
                self.size += len(chunk)
                self._router.check_size(self.size)
                self.upload.add(len(chunk))
                if not message.get("more_body"):
                    return
        raise ClientLeftError

    async def _expire_at_departure(self, presence: asyncio.Timeout) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        presence.reschedule(0)


class _Endpoint(ABC):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(self._router, scope, receive, send)
        try:
            await self._answer(exchange)
        except Exception as error:
            if not await exchange.end_stream(error):
                raise

    @abstractmethod
    async def _answer(self, exchange: _Exchange) -> None: ...


class GenerationEndpoint(_Endpoint):
    def __init__(self, router: Router, read: Callable[[Json, int], ApiRequest]) -> None:
        super().__init__(router)
        self._read = read

    async def _answer(self, exchange: _Exchange) -> None:
        router = self._router
        with router.metrics.track("http"):
            async with exchange.receive():
                asked = await router.read(
                    exchange.size, partial(self._read, await exchange.parse(), router.context)
                )
                try:
                    await self._generate(asked, exchange)
                except InvalidRequestError as error:
                    error.field = asked.field_names.get(error.field, error.field)
                    raise

    async def _generate(self, asked: ApiRequest, exchange: _Exchange) -> None:
        router, adapter = self._router, exchange.adapter
        request = replace(asked.request, model=adapter) if adapter else asked.request
        async with router.generate(request, exchange.record) as generation:
            exchange.upload.release()
            reply = asked.reply(generation, router.name_of(adapter), router.vocabulary)
            if asked.stream:
                await exchange.send_stream(generation, reply)
                return
            choices = await generation.whole()
            whole = await router.write(
                generation, choices, lambda: reply.pieces(reply.encode(reply.whole(choices)))
            )
            await exchange.send_json(whole)


class QueryEndpoint(_Endpoint):
    """An endpoint that needs no shard, such as /tokenize. `ask` gets the body and its size."""

    def __init__(self, router: Router, ask: Callable[[Router, Json, int], Awaitable[Json]]) -> None:
        super().__init__(router)
        self._ask = ask

    async def _answer(self, exchange: _Exchange) -> None:
        async with exchange.receive():
            answer = await self._ask(self._router, await exchange.parse(), exchange.size)
            await exchange.send_json([to_json(answer).encode()])


class AdminEndpoint(_Endpoint):
    """An endpoint that changes the server. Its fields may be in the query or in the body."""

    def __init__(self, router: Router, action: Action) -> None:
        super().__init__(router)
        self._action = action

    async def _answer(self, exchange: _Exchange) -> None:
        router, request = self._router, HTTPConnection(exchange.scope)
        headers, query = request.headers, request.query_params
        router.keys.check_admin(headers.get("authorization", ""), headers.get("x-api-key", ""))
        fields: Json = {
            name: query[name] if len(all_ := query.getlist(name)) == 1 else all_ for name in query
        }
        async with exchange.receive():
            if exchange.size:  # not by `Router.read`, since a full queue must not keep it out
                fields |= await router.executors.read(exchange.size, exchange.parse_now)
            answer = await self._action.run(router, self._action.fields.read(fields))
            await exchange.send_json([to_json(answer).encode()])


class PoolingEndpoint(_Endpoint):
    """An endpoint for embeddings or scores. `ask` returns the reply's JSON in pieces."""

    def __init__(
        self,
        router: Router,
        ask: Callable[[Router, Json, int, RequestRecord], Awaitable[Iterator[bytes]]],
    ) -> None:
        super().__init__(router)
        self._ask = ask

    async def _answer(self, exchange: _Exchange) -> None:
        with self._router.metrics.track("http"):
            async with exchange.receive():
                body = await exchange.parse()
                pieces = await self._ask(self._router, body, exchange.size, exchange.record)
                await exchange.send_json_as_written(pieces)
