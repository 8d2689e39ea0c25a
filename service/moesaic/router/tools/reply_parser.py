"""Takes a chat's reply apart, into reasoning, the answer and tool calls."""

from enum import Enum, auto

from moesaic.router.chats import Chat
from moesaic.router.tools.cursor import Cursor, Reading
from moesaic.router.tools.format import Calls, ToolFormat
from moesaic.router.tools.parts import PartWriter

THINK, END_THINK = "<think>", "</think>"


class Thinking(Enum):
    """Where a prompt leaves the model."""

    NO = auto()
    MAY_BEGIN = auto()
    BEGUN = auto()


def after_reasoning(tool_format: ToolFormat | None) -> str:
    return (tool_format or ToolFormat).after_reasoning


class ReplyParser:
    def __init__(self, chat: Chat, thinking: Thinking, tool_format: ToolFormat | None) -> None:
        tools = {tool.name: tool for tool in chat.callable_tools}
        self._format = tool_format if tools else None
        self.out = PartWriter(" \t\r\n" if tools else "")
        self.tags: tuple[str, ...] = (THINK, END_THINK)
        if self._format:
            self.tags += self._format.openers + self._format.inner_tags
        self._after_reasoning = after_reasoning(tool_format)
        self.is_reasoning = thinking is Thinking.BEGUN
        self.is_done = False  # it has the one call that is allowed
        self._cursor = Cursor()
        self._calls = Calls(self._cursor, self.out, tools, chat.tool_choice.parallel)
        self._thoughts, self._after_thoughts = Cursor(), list[str]()
        self._thinking, self._reading = self._think(thinking), self._read()

    def without_reasoning(self, text: str, *, last: bool) -> str:
        """Keep the reasoning, and return what follows it. Stop strings apply to that alone."""
        self._thoughts.unread += text
        self._thoughts.ended = last
        next(self._thinking, None)
        rest = "".join(self._after_thoughts)
        self._after_thoughts.clear()
        return rest

    def feed(self, text: str, *, last: bool = False) -> None:
        """Take text from after the reasoning."""
        self._cursor.unread += text
        self._cursor.ended = last
        next(self._reading, None)

    def close(self) -> None:
        """A generator that has not ended would keep this object in a cycle."""
        self._thinking.close()
        self._reading.close()

    def _think(self, thinking: Thinking) -> Reading[None]:
        cursor = self._thoughts
        if thinking is Thinking.MAY_BEGIN:
            self.is_reasoning = yield from cursor.take(THINK)
        if self.is_reasoning:
            yield from cursor.until([END_THINK], self.out.reasoning.write)
            self.is_reasoning = False
            for blank in self._after_reasoning:
                yield from cursor.take(blank)
        yield from cursor.until((), self._after_thoughts.append)

    def _read(self) -> Reading[None]:
        cursor, out, tool_format = self._cursor, self.out, self._format
        if tool_format and not tool_format.needs_opener:
            yield from cursor.skip_space(out.answer.write)
            if (yield from cursor.sees("{")):
                yield from self._read_calls(tool_format, "")
        openers = tool_format.openers if tool_format else ()
        while not self.is_done and (opener := (yield from cursor.until(openers, out.answer.write))):
            assert tool_format is not None
            yield from self._read_calls(tool_format, opener)
        out.answer.flush()

    def _read_calls(self, tool_format: ToolFormat, opener: str) -> Reading[None]:
        """What looked like a call and was none stays in the answer, so that nothing is lost."""
        cursor, out = self._cursor, self.out
        before = out.calls_begun
        cursor.record = [opener * tool_format.needs_opener]
        yield from tool_format.read(self._calls)
        unused, cursor.record = "".join(cursor.record), None
        if out.calls_begun == before or "{" in unused:
            out.answer.write(unused)
        elif self._calls.parallel:
            yield from cursor.skip_space()
        else:
            self.is_done = True
