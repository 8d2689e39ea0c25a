"""What the router needs to know about one way of writing tool calls."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from moesaic.router.chats import Message, Tool, ToolCall
from moesaic.router.tools.cursor import Cursor, Reading, discard
from moesaic.router.tools.lark import Lark, literal
from moesaic.router.tools.parts import PartWriter

_INSTRUCTION = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, reply in this form:\n{example}"
)
_EXAMPLE = ToolCall("", "function_name", {"argument_name": "value"})


class Calls(NamedTuple):
    """Where calls are read from and written to, and which may come."""

    cursor: Cursor
    out: PartWriter
    tools: Mapping[str, Tool]
    parallel: bool


class ToolFormat(ABC):
    openers: tuple[str, ...]  # the first is the one that we write
    needs_opener = True  # if not, a reply may also begin with a call
    inner_tags: tuple[str, ...] = ()  # other tokens that it reads, even where they are special
    after_text = "\n"  # between a message's text and its calls
    after_reasoning = "\n\n"  # between the end of the reasoning and what follows

    def opening(self, lark: Lark) -> str:
        """Return the grammar of what opens a reply that has only calls."""
        return lark.tag(self.openers[0]) + "?" * (not self.needs_opener)

    def instruction(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Return what tells the model of these definitions, for a template that cannot."""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        return _INSTRUCTION.format(tools=listed, example=self.write([_EXAMPLE]))

    def with_own_ids(self, messages: Sequence[Message]) -> Iterable[Message]:
        """Return a chat's messages, with the ids that the model expects of calls and results."""
        return messages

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


class BlockFormat(ToolFormat):
    """All the calls stand in one block, each after a tag of its own."""

    call_opener: str
    closer: str

    def read(self, calls: Calls) -> Reading[None]:
        cursor = calls.cursor
        more = yield from cursor.take_after_space(self.call_opener)
        while more and (yield from self._read_call(calls)):
            cursor.forget()
            if not calls.parallel:
                return
            tag = yield from cursor.until((self.call_opener, self.closer), discard)
            more = tag == self.call_opener

    @abstractmethod
    def _read_call(self, calls: Calls) -> Reading[bool]:
        """Return whether a call began. Its closing tag may stay unread."""


def arguments_schema(tool: Tool) -> dict[str, Any]:
    nothing = {"properties": {}, "additionalProperties": False}
    return {**(tool.parameters or nothing), "type": "object"}
