"""A `moesaic serve` that a benchmark starts, watches and stops."""

import asyncio
import json
import os
import secrets
import socket
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from moesaic.core.errors import MoesaicError
from moesaic.core.settings import Settings
from moesaic.router.keys import KEYS_VARIABLE, client_headers


class OwnServer:
    def __init__(self, process: asyncio.subprocess.Process, session: aiohttp.ClientSession) -> None:
        self.session = session
        self._process = process
        self._groups: list[list[psutil.Process]] = []  # all that have been ready, by rank
        self._last_error = ""
        self._reading = asyncio.create_task(self._read_log())

    @property
    def groups(self) -> list[list[psutil.Process]]:
        """Those whose ranks all run, the oldest first."""
        return [ranks for ranks in self._groups if all(map(_runs, ranks))]

    async def running_by_group(self) -> dict[str, float]:
        """The sequences of each group that the router can reach."""
        running: dict[str, float] = defaultdict(float)
        for sample in await self._samples("moesaic_sequences_running"):
            running[sample.labels["group"]] += sample.value
        return running

    async def count(self, name: str) -> int:
        return round(sum(sample.value for sample in await self._samples(name)))

    async def _samples(self, name: str) -> list[Sample]:
        if self._reading.done():
            raise MoesaicError(f"The server has ended. {self._last_error}")
        with suppress(aiohttp.ClientError):  # it is not listening yet
            async with self.session.get("/metrics", raise_for_status=True) as response:
                families = text_string_to_metric_families(await response.text())
                return [
                    each for family in families if family.name == name for each in family.samples
                ]
        return []

    async def _read_log(self) -> None:
        assert self._process.stderr is not None
        async for line in self._process.stderr:
            try:
                pids = json.loads(line).get("rank_pids")
            except (ValueError, AttributeError):
                self._last_error = line.decode(errors="replace").strip().removeprefix("error: ")
                continue
            with suppress(psutil.NoSuchProcess):
                self._groups += [list(map(psutil.Process, pids))] if pids else []


@asynccontextmanager
async def own_server(settings: Settings) -> AsyncIterator[OwnServer]:
    """On free ports of the loopback address. It may not be ready yet."""
    port, grpc_port = _free_ports(2)
    given = settings.model_dump(exclude_unset=True, exclude={"model"})
    given |= {"port": port, "grpc_port": grpc_port, "log_format": "json"}
    key = secrets.token_hex(16)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "moesaic", "serve", settings.model),
        *(_flag(name, value) for name, value in given.items()),
        env=os.environ | {KEYS_VARIABLE: key},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        limit=2**24,
    )
    try:
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            connector=aiohttp.TCPConnector(limit=0),
            headers=client_headers(key),
            timeout=aiohttp.ClientTimeout(),
        ) as session:
            yield OwnServer(process, session)
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() not in ("zombie", "stopped")
    return False


def _flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]
