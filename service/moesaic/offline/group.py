"""A group whose ranks are children of this process. They live and die together."""

import asyncio
import logging
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe

from moesaic.cluster.timing import FAULT_SETTLE_S, HEARTBEAT_PERIOD_S, STEP_TIMEOUT_S
from moesaic.core.errors import StartupError
from moesaic.core.heartbeat import Reading, find_fault
from moesaic.core.rank_info import RankInfo
from moesaic.core.settings import Settings
from moesaic.host.ports import LOOPBACK
from moesaic.offline.messages import Order, Ready
from moesaic.parallel.links import listen

POLL_S = 0.02
_GIVE_UP_S = 60  # a process inside a stuck driver call ignores even SIGKILL
_STDERR = 2


class _Rank:
    """A rank's process, and the latest that it has said."""

    def __init__(self, order: Order) -> None:
        self.ready: Ready | None = None
        self.error: Exception | None = None
        self.dead = False
        self.reading, self.heard_at = Reading(order.rank_info.rank, 1, 0, 0, None), time.monotonic()
        self._pipe, theirs = Pipe()
        # Not multiprocessing's own start, which would run the user's script again.
        module = [sys.executable, "-P", "-m", "moesaic.offline.rank_process"]
        with theirs:
            self.process = subprocess.Popen(
                [*module, str(theirs.fileno())],
                env=os.environ | _environment(),
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # ours may be the results
                pass_fds=[fd for fd in (theirs.fileno(), order.store_fd) if fd is not None],
                start_new_session=True,  # Ctrl-C ends a call, and the model stays loaded
            )
        with suppress(OSError):  # it has died already, which the reader finds
            self._pipe.send(order)
        asyncio.get_running_loop().add_reader(self._pipe, self._read)

    def kill(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pipe)
        self._pipe.close()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def _read(self) -> None:
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            self.dead = True
            asyncio.get_running_loop().remove_reader(self._pipe)
            return
        self.heard_at = time.monotonic()
        match message:
            case Reading():
                self.reading = message
            case Ready():
                self.ready = message
            case logging.LogRecord():
                if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                    logger.handle(message)
            case _:
                self.error = message


class ChildGroup:
    def __init__(self, settings: Settings, number: int) -> None:
        """`number` counts the groups, each of which takes the next GPUs."""
        self.name, self.secret = secrets.token_hex(4), secrets.token_hex(16)
        self._settings, self._first_device = settings, number * settings.layout.size
        self._ranks: list[_Rank] = []

    async def start(self) -> list[str]:
        """Load the model, and return the gRPC address of each shard."""
        settings, nodes = self._settings, ("",) * self._settings.layout.size
        with listen(LOOPBACK) as store:
            where = nodes, LOOPBACK, store.getsockname(), secrets.token_bytes(16)
            for index in range(len(nodes)):
                info = RankInfo(index, *where, self._first_device + index)
                store_fd = store.fileno() if index == 0 and len(nodes) > 1 else None
                self._ranks.append(_Rank(Order(settings, info, self.secret, store_fd, os.getpid())))
        deadline = time.monotonic() + settings.startup_timeout
        while not all(rank.ready for rank in self._ranks):
            if time.monotonic() > deadline:
                raise StartupError(
                    f"The ranks were not ready after {settings.startup_timeout:g} s "
                    "(--startup-timeout)."
                )
            if self._start_failure():  # it may be only the effect of another's
                await asyncio.sleep(FAULT_SETTLE_S * (len(nodes) > 1))
            if failure := self._start_failure():
                raise failure
            await asyncio.sleep(POLL_S)
        return [rank.ready.address for rank in self._ranks if rank.ready and rank.ready.address]

    async def wait_for_fault(self) -> str:
        """Return a line that names the rank and the step, once one has died, failed or stalled."""
        while True:
            await asyncio.sleep(HEARTBEAT_PERIOD_S)
            if self._fault():  # it may be an effect, or this process has just woken from Ctrl-Z
                await asyncio.sleep(FAULT_SETTLE_S)
                if fault := self._fault():
                    return fault

    async def close(self) -> None:
        """End the ranks and wait, so that their GPU memory is free."""
        ranks, self._ranks = self._ranks, []
        for rank in ranks:
            rank.kill()
        deadline = time.monotonic() + _GIVE_UP_S
        while any(rank.process.poll() is None for rank in ranks) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)

    def _start_failure(self) -> Exception | None:
        for index, rank in enumerate(self._ranks):
            if rank.dead:
                return StartupError(
                    f"The process of rank {index} died while loading the model. "
                    "The usual cause is that the machine ran out of memory."
                )
        errors = [rank.error for rank in self._ranks if rank.error]
        return max(errors, key=lambda error: isinstance(error, StartupError), default=None)

    def _fault(self) -> str | None:
        ranks, now = dict(enumerate(self._ranks)), time.monotonic()
        assert ranks[0].ready is not None
        return find_fault(
            {index: rank.reading for index, rank in ranks.items()},
            {index: now - rank.heard_at for index, rank in ranks.items()},
            {index for index, rank in ranks.items() if rank.dead},
            self._settings.step_timeout or STEP_TIMEOUT_S[ranks[0].ready.device],
        )


def _environment() -> dict[str, str]:
    return {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "RES_OPTIONS": "attempts:0",  # torch would ask DNS for the name of 127.0.0.1, and wait
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
