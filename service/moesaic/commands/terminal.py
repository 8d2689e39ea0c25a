"""What a command that loads a model writes to its terminal."""

import json
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TextIO

from moesaic.commands.launch.flag import Launch
from moesaic.host.logs import formatter

_STREAMS = (1, 2)


@contextmanager
def logging_as_asked(launch: Launch) -> Iterator[str]:
    """Log as a launch line says, even one that has faults. Yields the format."""
    log_format = str(launch.settings.get("log_format")).lower()
    level = str(launch.settings.get("log_level")).upper()
    with logging_to_terminal(log_format, logging.getLevelNamesMapping().get(level, logging.INFO)):
        yield log_format


@contextmanager
def logging_to_terminal(log_format: str, level: int) -> Iterator[None]:
    """Log to the terminal at this level. Libraries keep to warnings, as more could show a key."""
    as_json = log_format == "json"
    handler = _OnANewLine() if as_json else logging.StreamHandler()
    handler.setFormatter(formatter(log_format))
    logging.getLogger("moesaic").setLevel(level)
    if as_json or level > logging.INFO:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with ExitStack() as undo:
        logger = logging.getLogger(None if as_json else "moesaic")
        logger.addHandler(handler)
        undo.callback(logger.removeHandler, handler)
        if as_json:
            logging.captureWarnings(True)
            undo.callback(logging.captureWarnings, False)
            undo.enter_context(_all_output_as_json())
        yield


class _OnANewLine(logging.StreamHandler[TextIO]):
    """A handler that starts a new line, in case one is unfinished. Empty ones are dropped."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n" + super().format(record)


@contextmanager
def _all_output_as_json() -> Iterator[None]:
    """Turn all output into JSON lines, at the descriptors, for native code and children too."""
    reader, writer = os.pipe()
    originals = [os.dup(stream) for stream in _STREAMS]
    relay = threading.Thread(target=_relay, args=(reader, os.dup(2)), daemon=True)
    relay.start()
    for stream in _STREAMS:
        os.dup2(writer, stream)
    os.close(writer)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for stream, original in zip(_STREAMS, originals, strict=True):
            os.dup2(original, stream)
            os.close(original)
        relay.join(5)  # it ends at once, unless a child still holds the pipe


def _relay(source: int, target: int) -> None:
    with open(source, errors="replace") as lines, open(target, "wb", buffering=0) as output:
        for line in lines:
            if text := line.rstrip():
                with suppress(OSError):  # a full disk must not block those who write
                    output.write(f"{_as_json(text)}\n".encode())


def _as_json(text: str) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict) and "level" in fields:
            return text
    record = logging.LogRecord("output", logging.WARNING, "", 0, text, None, None)
    return formatter("json").format(record)
