"""Runs a service on a thread beside the program, which may have an event loop of its own."""

import asyncio
import os
import threading
import weakref
from collections.abc import Coroutine
from copy import copy
from functools import cache
from typing import Any, TypeVar

from moesaic.checkpoint.revision import PinnedSettings
from moesaic.core.errors import MoesaicError
from moesaic.offline.service import LocalService

T = TypeVar("T")

_THREAD = "moesaic"


class Background:
    """A started service. It stops when this is closed or dropped, or when Python exits."""

    def __init__(self, settings: PinnedSettings) -> None:
        self.service, self._pid = LocalService(settings), os.getpid()
        self.close = weakref.finalize(self, _stop, self.service, self._pid)
        try:
            self.call(self.service.__aenter__())
        except BaseException:
            self.close()
            raise

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for work on the service's thread. Ctrl-C cancels it, and the service stays."""
        if self._pid != os.getpid():
            work.close()
            raise MoesaicError("An LLM works only in the process that made it, and not in a fork.")
        future = asyncio.run_coroutine_threadsafe(work, _loop(self._pid))
        try:
            if isinstance(error := future.exception(), MoesaicError):
                raise copy(error)  # the original is in a cycle, which would keep the caller's LLM
            return future.result()
        finally:
            future.cancel()


def _stop(service: LocalService, pid: int) -> None:
    if pid == os.getpid():
        stopping = asyncio.run_coroutine_threadsafe(service.__aexit__(), _loop(pid))
        if threading.current_thread().name != _THREAD:  # a garbage collection may run there
            stopping.result()


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for all services, since gRPC's event loops in one process take each other's events."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return loop
