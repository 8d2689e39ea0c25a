"""Keeps HAProxy running, from inside the Serve actor that starts it.

Serve alone takes half a minute to replace a failed HAProxy, and gives up on a config that it
could not write.
"""

import asyncio
import logging
import re
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from moesaic.cluster import ray_internals
from moesaic.cluster.haproxy_config import NO_ROUTER_RESPONSE, edited
from moesaic.cluster.notes import note
from moesaic.cluster.stalls import Stall, is_stopped

_LOOK_S = 0.5
_FROZEN_S = 4.0
_ALERT = re.compile(r"\[ALERT\] +\(\d+\) : (.*)")


def install() -> None:
    ray_internals.use_haproxy(WatchedHAProxy, edited)


class WatchedHAProxy(ray_internals.haproxy_api()):  # type: ignore[misc]
    """Serve's runner of HAProxy, extended to restart one that has ended or frozen."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        Path(str(self.cfg.error_file_path)).write_bytes(NO_ROUTER_RESPONSE.encode())
        self._turn = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        self._stalls: dict[int, Stall] = {}
        self._outdated = False  # the config has changed since it was written
        self._blocked = False

    async def start(self) -> None:
        await super().start()
        self._tasks = [asyncio.create_task(each) for each in (self._restart(), self._watch())]

    async def reload(self) -> None:
        self._outdated = True
        await self._apply()

    async def stop(self) -> None:
        async with self._turn:  # or a process that is just starting would be left running
            for task in self._tasks:
                task.cancel()
            await super().stop()

    async def is_running(self) -> bool:
        """Whether HAProxy is still watched. Only otherwise should Serve replace this actor."""
        return not any(task.done() for task in self._tasks)

    async def _restart(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_S)
            ended = self.process.returncode is not None
            if not self._turn.locked() and (self._blocked or ended):
                with suppress(Exception):  # it has been noted
                    await self._apply()

    async def _apply(self) -> None:
        """Reload or restart HAProxy. An unchanged config is not written, for a full disk's sake."""
        async with self._turn:
            if (code := self.process.returncode) is not None and not self._blocked:
                how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
                note(logging.ERROR, f"HAProxy has ended ({how}), and will be restarted.")
            try:
                if self._outdated:
                    self._outdated = False
                    self.write_config()
                if code is None:
                    await self.replace_process()
                else:
                    await self.start_process()
            except Exception as error:
                if not self._blocked:
                    why = " ".join(_ALERT.findall(str(error))) or str(error).partition("\n")[0]
                    note(logging.ERROR, f"A new HAProxy could not start, and is tried again: {why}")
                self._outdated = self._blocked = True
                raise
            if code is not None or self._blocked:
                note(logging.INFO, "HAProxy has started again.")
            self._blocked = False

    async def _watch(self) -> None:
        question = asyncio.create_task(super().is_running())
        while True:
            await asyncio.sleep(_LOOK_S)
            answered = question.done() and question.result()  # a late answer counts too
            if question.done():
                question = asyncio.create_task(super().is_running())
            stalls, self._stalls = self._stalls, {}
            for each in self.live_processes():
                # Only the one that has the admin socket can be asked.
                asked = each is self.process and Path(self.cfg.socket_path).exists()
                with suppress(psutil.NoSuchProcess):
                    self._stalls[each.pid] = stalls.get(each.pid) or Stall(each.pid, _FROZEN_S)
                    awake = answered if asked else not is_stopped(each.pid)
                    if fault := self._stalls[each.pid].look(_LOOK_S, answered=awake):
                        note(logging.ERROR, f"HAProxy {fault}, so it was killed.")
