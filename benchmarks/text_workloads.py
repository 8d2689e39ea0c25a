"""Chats on which text drafts are measured. Their code is from Python's standard library."""

import bisect
import calendar
import colorsys
import fnmatch
import heapq
import inspect
import posixpath
import shlex
import shutil
import statistics
import string
import textwrap
from typing import NamedTuple

_FUNCTIONS = (
    *(bisect.bisect_left, colorsys.rgb_to_hls, colorsys.hsv_to_rgb, fnmatch.filter),
    *(heapq._siftdown, posixpath.join, posixpath.commonpath, posixpath.relpath),  # type: ignore[attr-defined]
    *(shlex.quote, shutil.copyfileobj, statistics.median, statistics.multimode),
    *(string.capwords, textwrap.indent, calendar.timegm, calendar.monthrange),
)
_EDITS = (
    "Add type annotations to this function.",
    "Rename this function's local variables so that they are clearer.",
    "Make this function log its arguments and its result with the logging module.",
    "Make this function check its arguments, and raise ValueError for bad ones.",
)
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "What were the causes of the French Revolution?",
    "How should I prepare for a first marathon?",
)
_TASK = "Write a Python class for a least-recently-used cache, with get and put methods."


class Chat(NamedTuple):
    workload: str
    text: str
    temperature: float = 0.0


def chats() -> list[Chat]:
    edits = [
        f"{_EDITS[index % len(_EDITS)]} Reply with the whole function.\n\n"
        f"```python\n{_source(function)}```"
        for index, function in enumerate(_FUNCTIONS)
    ]
    return [
        *(Chat("edits", text) for text in edits),
        *(Chat("prose", text, 0.7) for text in _QUESTIONS),
        *[Chat("one task, sampled again", _TASK, 0.7)] * 6,
    ]


def _source(function: object) -> str:
    """Return a function's Python source, even if its module has replaced it with one in C."""
    module = __import__(function.__module__.lstrip("_"))
    text = inspect.getsource(module)
    start = text.index(f"def {function.__name__}(")  # type: ignore[attr-defined]
    return "".join(inspect.getblock(text[start:].splitlines(keepends=True)))
