"""Reads text that arrives in pieces as if it were whole.

Each method is a generator that yields when it needs more text. None decides on less than it needs,
so the result is the same wherever the pieces were cut.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from moesaic.router.stop_strings import scan

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

_IN_STRING, _OUTSIDE_STRING = re.compile(r'["\\\x00-\x1f]'), re.compile(r'["{}\[\]<]')
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_PART_OF_AN_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{0,3})?")


def discard(text: str) -> None:
    """An `Emit` for text that nobody needs."""


class Cursor:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.record: list[str] | None = None  # if set, it gets all that is read

    def until(self, markers: Sequence[str], emit: Emit) -> Reading[str | None]:
        """Emit up to the first marker, and pass and return that. None if the text ends first."""
        while True:
            before, marker, _ = scan(self.unread, markers)
            emit(self._advance(len(before)))
            if marker:
                return self._advance(len(marker))
            if self.ended:
                emit(self._advance(len(self.unread)))
                return None
            yield

    def collect(self, *markers: str) -> Reading[tuple[str, str | None]]:
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def sees(self, text: str) -> Reading[bool]:
        while len(self.unread) < len(text) and text.startswith(self.unread) and not self.ended:
            yield
        return self.unread.startswith(text)

    def take(self, text: str) -> Reading[bool]:
        if found := (yield from self.sees(text)):
            self._advance(len(text))
        return found

    def skip_space(self, emit: Emit = discard) -> Reading[None]:
        while True:
            emit(self._advance(len(self.unread) - len(self.unread.lstrip())))
            if self.unread or self.ended:
                return
            yield

    def take_after_space(self, text: str) -> Reading[bool]:
        yield from self.skip_space()
        return (yield from self.take(text))

    def look(
        self, pattern: re.Pattern[str], enough: re.Pattern[str]
    ) -> Reading[re.Match[str] | None]:
        """Match `pattern` here, once `enough` does. That must settle whether it matches."""
        while not enough.match(self.unread) and not self.ended:
            yield
        return pattern.match(self.unread)

    def json_value(self, emit: Emit, depth: int = 0) -> Reading[bool]:
        """Emit up to the bracket that closes the value. False if a tag or the end comes first.

        Models forget to escape line breaks and backslashes in strings, so that is done here.
        """
        in_string = False
        while True:
            found = (_IN_STRING if in_string else _OUTSIDE_STRING).search(self.unread)
            emit(self._advance(found.start() if found else len(self.unread)))
            if found is None or _PART_OF_AN_ESCAPE.fullmatch(self.unread):
                if self.ended:
                    emit(self._advance(len(self.unread)))
                    return False
                yield
            elif found[0] == "<":
                return False
            elif escape := _ESCAPE.match(self.unread):
                emit(self._advance(escape.end()))
            elif in_string and found[0] != '"':
                emit(json.dumps(self._advance(1))[1:-1])
            else:
                emit(self._advance(1))
                in_string ^= found[0] == '"'
                depth += (found[0] in "{[") - (found[0] in "}]")
                if depth <= 0 and not in_string:
                    return True

    def forget(self) -> None:
        """What has been read so far is no longer needed."""
        self.record = []

    def _advance(self, count: int) -> str:
        read, self.unread = self.unread[:count], self.unread[count:]
        if self.record is not None:
            self.record.append(read)
        return read
