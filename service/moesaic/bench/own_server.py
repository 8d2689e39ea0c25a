"""A `moesaic serve` that a benchmark starts, watches and stops."""

import asyncio
import json
import os
import secrets
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from moesaic.bench.server_driver import LONGEST_LINE
from moesaic.core.errors import MoesaicError
from moesaic.core.settings import Settings
from moesaic.host.ports import LOOPBACK, hold_port
from moesaic.router.api.keys import KEYS_VARIABLE, client_headers

POLL_S = 0.2


class OwnServer:
    def __init__(self, process: asyncio.subprocess.Process, session: aiohttp.ClientSession) -> None:
        self.session = session
        self._process = process
        self._groups: list[list[psutil.Process]] = []  # all that have been ready, by rank
        self._last_error = ""
        self._reading = asyncio.create_task(self._read_log())

    @property
    def groups(self) -> list[list[psutil.Process]]:
        """The processes of the groups whose ranks all run, the oldest first."""
        return [ranks for ranks in self._groups if all(map(_runs, ranks))]

    async def running_by_group(self) -> dict[str, float]:
        """The sequences of each group that the router can reach."""
        running: dict[str, float] = defaultdict(float)
        for sample in await self._samples("moesaic_sequences_running"):
            running[sample.labels["group"]] += sample.value
        return running

    async def wait_for_groups(self, settings: Settings, *, busy: bool = False) -> None:
        """Wait until every group serves, and if `busy`, until each has streams to lose."""
        try:
            async with asyncio.timeout(settings.startup_timeout):
                while True:
                    whole = settings.groups in (1, len(self.groups))  # a lone rank is not logged
                    running = await self.running_by_group()
                    serving = whole and len(running) == settings.groups
                    if serving and (all(running.values()) or not busy):
                        return
                    await asyncio.sleep(POLL_S)
        except TimeoutError:
            raise MoesaicError("The groups did not all serve within --startup-timeout.") from None

    async def count(self, name: str) -> int:
        return round(sum(sample.value for sample in await self._samples(name)))

    async def _samples(self, name: str) -> list[Sample]:
        if self._reading.done():
            code = self._reading.result()
            how = f"by signal {-code}" if code < 0 else f"with code {code}"
            raise MoesaicError(f"The server has ended {how}. {self._last_error}".strip())
        with suppress(aiohttp.ClientError):  # it is not listening yet
            async with self.session.get("/metrics", raise_for_status=True) as response:
                families = text_string_to_metric_families(await response.text())
                return [
                    each for family in families if family.name == name for each in family.samples
                ]
        return []

    async def _read_log(self) -> int:
        """Return the server's exit code."""
        assert self._process.stderr is not None
        async for line in self._process.stderr:
            try:
                fields = json.loads(line)
            except ValueError:  # it failed before it had a log
                self._last_error += line.decode(errors="replace").removeprefix("error: ")
                continue
            if fields.get("level") == "error":
                self._last_error = fields.get("exception", fields["message"])
            pids = fields.get("rank_pids")
            with suppress(psutil.NoSuchProcess):
                self._groups += [list(map(psutil.Process, pids))] if pids else []
        return await self._process.wait()


@asynccontextmanager
async def own_server(settings: Settings) -> AsyncIterator[OwnServer]:
    """Run a server on free ports of the loopback address. It may not be ready yet."""
    with hold_port(LOOPBACK) as port, hold_port(LOOPBACK) as grpc_port:
        async with _serving(settings, port, grpc_port) as server:
            yield server


@asynccontextmanager
async def _serving(settings: Settings, port: int, grpc_port: int) -> AsyncIterator[OwnServer]:
    given = settings.model_dump(exclude_unset=True, exclude={"model"})
    given |= {"port": port, "grpc_port": grpc_port, "log_format": "json", "log_level": "info"}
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
            f"http://{LOOPBACK}:{port}",
            connector=aiohttp.TCPConnector(limit=0),
            headers=client_headers(key),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=LONGEST_LINE,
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
