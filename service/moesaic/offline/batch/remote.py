"""Answers a batch with a running server, and waits for one that is away."""

import asyncio
import json
import logging
import random
import socket
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp

from moesaic.cluster.connections import allow_all_files
from moesaic.core.errors import MoesaicError
from moesaic.offline.batch.identity import SHAPING, Identity
from moesaic.offline.batch.lines import Answer
from moesaic.offline.batch.run import Connection
from moesaic.text.json_values import to_json

logger = logging.getLogger(__name__)

FIRST_WAIT_S = 0.25
_LONGEST_WAIT_S = 8.0
_TRIES = 7  # of a line that fails while the server says that it is healthy
_ASK_S = 10
_AWAY = (502, 503)  # a 504 is the request's own `timeout`, or a proxy's


class RemoteTarget:
    def __init__(self, url: str, headers: Mapping[str, str], room: int, patience_s: float) -> None:
        url = url if "://" in url else f"http://{url}"
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json", **headers}
        self._room, self._patience_s = room, patience_s
        self._probing, self._healthy_at = asyncio.Lock(), 0.0

    async def identity(self) -> Identity:
        """Another kind of server tells only its model's name."""
        async with self._open_session() as self._session:
            try:
                await self._ask("GET", "/health")
                await self._until_healthy()
                models = await self._ask("GET", "/v1/models")
                name = json.loads(models.body)["data"][0]["id"]
                info = await self._ask("GET", "/server_info")
                return _identity(name, json.loads(info.body) if info.status == 200 else {})
            except (aiohttp.ClientError, TimeoutError) as error:
                raise MoesaicError(f"No server answers at {self._url}: {error}") from None
            except (ValueError, LookupError, TypeError, AttributeError):
                raise MoesaicError(f"{self._url} does not speak OpenAI's API.") from None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        allow_all_files()
        async with self._open_session() as self._session:
            yield Connection(self._send, self._room)

    def _open_session(self) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, socket_factory=_probed_socket)
        return aiohttp.ClientSession(connector=connector, headers=self._headers)

    async def _send(self, url: str, body: bytes) -> Answer:
        wait_s, tries = FIRST_WAIT_S, 0
        while True:
            try:
                answer = await self._ask("POST", url, body)
                # Parsed in any case, or one bad body would spoil the output.
                if answer.status == 200 and _is_aborted(json.loads(answer.body)):
                    answer = _failure(503, "aborted", "The server aborted the reply.")
                if answer.status not in (429, *_AWAY):
                    return answer
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                answer = _failure(502, "no_reply", f"The server gave no reply: {error}")
            if answer.status != 429:
                await self._until_healthy()
                if (tries := tries + 1) == _TRIES:
                    return answer
            await asyncio.sleep(wait_s * random.uniform(0.5, 1.5))
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)

    async def _ask(self, method: str, path: str, body: bytes | None = None) -> Answer:
        # A reply may take hours, so only a broken connection ends the wait for one.
        timeout = aiohttp.ClientTimeout(None if body else _ASK_S, sock_connect=_ASK_S)
        async with self._session.request(
            method, self._url + path, data=body, timeout=timeout, allow_redirects=False
        ) as response:
            if response.status == 401 and path != "/health":
                raise MoesaicError(f"{self._url} needs a valid key. Set MOESAIC_API_KEY.")
            return Answer(response.status, await response.read())

    async def _until_healthy(self) -> None:
        """Return once the server has been seen healthy. One caller asks for all who wait."""
        began, told = time.monotonic(), False
        async with self._probing:
            while self._healthy_at < began:
                with suppress(aiohttp.ClientError, TimeoutError):
                    if (await self._ask("GET", "/health")).status < 500:
                        self._healthy_at = time.monotonic()
                        return
                if time.monotonic() - began > self._patience_s:
                    raise MoesaicError(
                        f"{self._url} is away after {self._patience_s:g} s (--recovery-timeout)."
                    )
                if not told:
                    told = True
                    logger.warning("%s is not ready. Waiting for it.", self._url)
                await asyncio.sleep(2 * FIRST_WAIT_S)


def _identity(name: str, info: Mapping[str, Any]) -> Identity:
    revision = min((shard["revision"] for shard in info.get("shards", ())), default=name)
    shaping = sorted(item for item in info.get("settings", {}).items() if item[0] in SHAPING)
    return Identity((revision, info.get("updated_weights"), shaping), info.get("adapters", {}))


def _failure(status: int, code: str, message: str) -> Answer:
    return Answer(status, to_json({"error": {"code": code, "message": message}}).encode())


def _is_aborted(reply: object) -> bool:
    """A server that pauses or sleeps cuts its replies short, and still says 200."""
    match reply:
        case {"choices": [*choices]}:
            return any(isinstance(x, dict) and x.get("finish_reason") == "abort" for x in choices)
        case {"stop_reason": "pause_turn"} | {"status": "incomplete", "incomplete_details": None}:
            return True
    return False


def _probed_socket(address: Any) -> socket.socket:
    """Make a socket that notices within two minutes if the server's machine has vanished."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10)):
        made.setsockopt(socket.IPPROTO_TCP, option, value)
    return made
