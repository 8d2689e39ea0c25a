"""What the router needs to know about one way of writing tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from moesaic.router.chats import Tool, ToolCall
from moesaic.router.tools.cursor import Cursor, Reading
from moesaic.router.tools.lark import Lark, literal
from moesaic.router.tools.parts import PartWriter


class Calls(NamedTuple):
    """Where calls are read from and written to, and which may come."""

    cursor: Cursor
    out: PartWriter
    tools: Mapping[str, Tool]
    parallel: bool


class ToolFormat(ABC):
    openers: tuple[str, ...]  # the first is the one that we write
    needs_opener = True  # if not, a reply may also begin with a call

    @abstractmethod
    def read(self, calls: Calls) -> Reading[None]:
        """Read what follows an opener. If that begins no call, it counts as text."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        """Return what may follow the first opener."""

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> str:
        """Return earlier calls as the model wrote them, for a template that cannot."""


class TaggedFormat(ToolFormat):
    """Each call stands between tags of its own."""

    openers = ("<tool_call>",)
    closer = "</tool_call>"

    def read(self, calls: Calls) -> Reading[None]:
        yield from calls.cursor.skip_space()
        if (yield from self._read_call(calls)) and calls.parallel:
            yield from calls.cursor.take_after_space(self.closer)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        newline = literal("\n")
        call = lark.rule(f"{newline} {self._call_grammar(lark, tools)} {lark.tag(self.closer)}")
        return call + f" ({newline} {lark.tag(self.openers[0])} {call})*" * parallel

    def write(self, calls: Sequence[ToolCall]) -> str:
        opener = self.openers[0]
        return "\n".join(f"{opener}\n{self._write_call(call)}\n{self.closer}" for call in calls)

    @abstractmethod
    def _read_call(self, calls: Calls) -> Reading[bool]:
        """Return whether a call began."""

    @abstractmethod
    def _call_grammar(self, lark: Lark, tools: Sequence[Tool]) -> str:
        """With the line break that follows it."""

    @abstractmethod
    def _write_call(self, call: ToolCall) -> str: ...


def arguments_schema(tool: Tool) -> dict[str, Any]:
    nothing = {"properties": {}, "additionalProperties": False}
    return {**(tool.parameters or nothing), "type": "object"}
