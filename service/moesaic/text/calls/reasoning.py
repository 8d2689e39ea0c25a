"""Finds where reasoning begins and ends, and the calls that a model made without ending it."""

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from moesaic.text.calls.attempts import Attempt, attempt
from moesaic.text.calls.cursor import Cursor, Emit, Reading
from moesaic.text.calls.format import Calls, ToolFormat
from moesaic.text.chats import Chat

MAX_AFTER_DRAFT = 512  # characters of reasoning after a call, which then was only a draft


class Thinking(Enum):
    """Whether a prompt leaves the model reasoning, free to begin, or neither."""

    NO = auto()
    MAY_BEGIN = auto()
    BEGUN = auto()


class ThinkTags(NamedTuple):
    """What a model writes around its reasoning."""

    opener: str
    label: str  # follows the opener
    closer: str
    anywhere: bool = False  # they are never text, so reasoning may also come unasked, or late
    allowed: Callable[[str], bool] = lambda prompt: True  # whether a prompt lets it begin
    reopening: str = ""  # how the model would go on reasoning after a forced end

    def after(self, prompt: str, begun: str | None) -> Thinking:
        end, opening = prompt[-64:].rstrip(), (self.opener + self.label).rstrip()
        _, closed, rest = (begun or "").rpartition(self.closer)
        opens = re.search(f"(?<![`'\"]){re.escape(opening)}", rest)  # not one that is only named
        if opens or (end.endswith(opening) and not closed):
            return Thinking.BEGUN
        may_begin = begun is not None and not begun.strip() and not end.endswith(self.closer)
        return Thinking.MAY_BEGIN if may_begin and self.allowed(prompt) else Thinking.NO


THINK = ThinkTags("<think>", "", "</think>")


def begun_text(chat: Chat) -> str:
    """Return the text that the reply continues."""
    parts = chat.messages[-1].parts if chat.continues_a_reply else ()
    return parts[-1] if parts and isinstance(parts[-1], str) else ""


def after_reasoning(tool_format: ToolFormat | None) -> str:
    return (tool_format or ToolFormat).after_reasoning


class Drafts:
    """Holds back the tool calls near the end of reasoning, which may turn out to be meant."""

    def __init__(self, tool_format: ToolFormat, calls: Calls, emit: Emit) -> None:
        self.held: list[Attempt] = []
        self._format, self._calls, self._emit = tool_format, calls._replace(cursor=Cursor()), emit
        self._room = 0

    def read(self, thoughts: Cursor, closer: str) -> Reading[str | None]:
        """Read the rest of the reasoning. Return its closing tag, if it has one."""
        cursor, reading = self._calls.cursor, self._find_calls()

        def pass_on(text: str) -> None:
            cursor.unread += text
            next(reading, None)

        end = yield from thoughts.until([closer], pass_on)
        cursor.ended, cursor.turn_ended = True, end is None and thoughts.turn_ended
        pass_on("")
        return end

    def ends_with_a_call(self) -> bool:
        said = [each for each in self.held if each.text.strip()]
        return bool(said and said[-1].calls)

    def release(self) -> None:
        """Emit what was held as reasoning, since its calls were only drafts."""
        self._emit("".join(each.text for each in self.held))
        self.held = []

    def _find_calls(self) -> Reading[None]:
        tags = self._format.starts
        while tag := (yield from self._calls.cursor.until(tags, self._add_text)):
            found = yield from attempt(self._format, self._calls, tag)
            if found.calls:
                self.held.append(found)
                self._room = MAX_AFTER_DRAFT
            else:
                self._add_text(found.text)

    def _add_text(self, text: str) -> None:
        if not self.held:
            self._emit(text)
            return
        self.held.append(Attempt(text))
        self._room -= len(text)
        if self._room < 0:
            self.release()
