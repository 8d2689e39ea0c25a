"""Records a rank's steps with torch's profiler."""

import os
import socket
import time
from pathlib import Path

from torch import profiler

from moesaic.core.control import ServerState
from moesaic.core.errors import InvalidRequestError
from moesaic.engine.control import Change


class Profiler:
    """Writes a trace, which Perfetto opens, each time that profiling ends."""

    def __init__(self, folder: str | None, rank: int) -> None:
        self._folder, self._rank = Path(folder).expanduser() if folder else None, rank
        self._running: profiler.profile | None = None

    def prepare(self, old: ServerState, new: ServerState) -> Change | None:
        if new.profiling == old.profiling:
            return None
        if not self._folder:
            raise InvalidRequestError("request", "needs a server with --torch-profiler-dir")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidRequestError("request", f"{self._folder}: {error.strerror}") from None
        return self._start if new.profiling else self._stop

    def _start(self) -> None:
        self._running = profiler.profile()
        self._running.start()

    def _stop(self) -> None:
        running, self._running = self._running, None
        assert running is not None
        assert self._folder
        running.stop()
        name = f"rank{self._rank}.{socket.gethostname()}_{os.getpid()}.{time.time_ns()}"
        running.export_chrome_trace(str(self._folder / f"{name}.pt.trace.json"))
