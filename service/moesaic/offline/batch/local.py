"""Answers a batch with a model of its own, through the server's routes but no socket."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from aiohttp import web
from starlette.types import ASGIApp, Message

from moesaic.core.errors import StartupError, UnavailableError
from moesaic.core.settings import Settings
from moesaic.offline.batch.identity import SHAPING, Identity
from moesaic.offline.batch.lines import Answer
from moesaic.offline.batch.run import Connection
from moesaic.offline.service import LocalService, fetch_model
from moesaic.router.api.http import create_app
from moesaic.router.router import Router


class LocalTarget:
    def __init__(self, settings: Settings, metrics_address: tuple[str, int] | None) -> None:
        self._settings, self._metrics_address = settings, metrics_address

    async def identity(self) -> Identity:
        self._pinned = pinned = fetch_model(self._settings)
        shaping = pinned.model_dump(mode="json", include=SHAPING, exclude_defaults=True)
        adapters = {name: each.digest for name, each in pinned.adapters.items()}
        return Identity((sorted(pinned.files.items()), shaping), adapters)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        async with AsyncExitStack() as stack:
            service = await stack.enter_async_context(LocalService(self._pinned))
            if self._metrics_address:
                await _serve_metrics(service.router, *self._metrics_address, stack)
            app = create_app(service.router)

            async def send(url: str, body: bytes) -> Answer:
                while (answer := await service.run(partial(_post, app, url, body))).status == 429:
                    await asyncio.sleep(1)  # large bodies have filled the router's budget for them
                return answer

            yield Connection(send, service.room)


async def _post(app: ASGIApp, url: str, body: bytes) -> Answer:
    """Call the application as a web server would."""
    unread: list[Message] = [{"type": "http.request", "body": body}]
    sent: list[Message] = []

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future()  # this client never leaves

    async def send(message: Message) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": url, "headers": [], "query_string": b""}
    await app(scope, receive, send)
    answer = Answer(sent[0]["status"], b"".join([message["body"] for message in sent[1:]]))
    if answer.status == 503:
        raise UnavailableError(answer.body.decode())
    return answer


async def _serve_metrics(router: Router, host: str, port: int, stack: AsyncExitStack) -> None:
    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=await router.render_metrics(), content_type="text/plain")

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        raise StartupError(f"Cannot serve metrics on {host}:{port}: {error.strerror}") from None
