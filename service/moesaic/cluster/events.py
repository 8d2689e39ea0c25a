"""What the actors of a local server tell its terminal, apart from all that Ray prints.

Events are lines appended to one file, so a slow terminal never blocks an actor.
On a cluster there is no such file.
"""

import json
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path

from moesaic.core.errors import StartupError

PATH_VARIABLE = "MOESAIC_EVENTS_FILE"


class Event(StrEnum):
    LOG = "log"
    READY = "ready"
    FAILED = "failed"


def send(event: Event, text: str = "") -> None:
    if path := os.environ.get(PATH_VARIABLE):
        with open(path, "ab", buffering=0) as file:  # one write, so lines never interleave
            file.write(json.dumps([event, text]).encode() + b"\n")


@contextmanager
def reporting_failure() -> Iterator[None]:
    """Report a failed start at once, before Serve wraps the error and tries again."""
    try:
        yield
    except StartupError as error:
        send(Event.FAILED, str(error))
        raise
    except Exception:
        send(Event.FAILED, f"The server could not start.\n{traceback.format_exc()}")
        raise


class EventReader:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._path = path
        self._offset = 0

    def read(self) -> list[tuple[Event, str]]:
        """Return the events that are new since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        return [(Event(event), text) for event, text in map(json.loads, lines)]
