"""What the router needs to know about one way of writing tool calls."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from moesaic.text.calls.cursor import Cursor, Reading
from moesaic.text.calls.parts import PartWriter
from moesaic.text.calls.shapes import Shape
from moesaic.text.chats import Message, Tool, ToolCall
from moesaic.text.grammar.lark import Lark, literal

_INSTRUCTION = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, reply in this form:\n{example}"
)
NAME = re.compile(r"[^<>\n]*")  # in a tag, which may lack its end
BARE_NAME = re.compile(r"[\w.:/-]*")
_EXAMPLE = ToolCall("", "function_name", {"argument_name": "value"})


class Calls(NamedTuple):
    """What a format reads calls with: its input, its output and the tools on offer."""

    cursor: Cursor
    out: PartWriter
    tools: Mapping[str, Tool]
    parallel: bool

    def shape_of(self, name: str) -> Shape:
        """The shape of a tool's arguments. Nothing is known of one that was not offered."""
        return Shape.of(self.tools[name].parameters if name in self.tools else None)


class CallSyntax(ABC):
    """What prompts and grammars need of a model's syntax for tool calls."""

    after_text = "\n"  # between a message's text and its calls

    def instruction(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Return what tells the model of these definitions, for a template that cannot."""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        return _INSTRUCTION.format(tools=listed, example=self.write([_EXAMPLE]))

    def fitted(self, messages: Sequence[Message]) -> Iterable[Message]:
        """Return a chat's messages, with calls and results as the model expects them."""
        return messages

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        """Return the grammar of a reply's calls, from after the first opener if they have one."""

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> str:
        """Return earlier calls as the model wrote them, for a template that cannot."""


class ToolFormat(CallSyntax):
    """A syntax in which calls stand within the reply's text, and how to find and read them."""

    openers: tuple[str, ...]  # the first is the one that we write
    closer: str
    bare_opener = ""  # what calls begin with if the model forgets the opener
    needs_opener = True  # if not, a reply may also begin with a call
    inner_tags: tuple[str, ...] = ()  # other tokens that it reads, even where they are special
    only_tokens = False  # a tag that ordinary tokens spell is text
    before_reply = ""  # which the model writes first, whatever follows
    after_reasoning = "\n\n"  # between the end of the reasoning and what follows

    @property
    def starts(self) -> tuple[str, ...]:
        """All that a call may begin with."""
        return (*self.openers, self.bare_opener) if self.bare_opener else self.openers

    def opening(self, lark: Lark) -> str:
        """Return the grammar of what opens a reply that has only calls."""
        return lark.tag(self.openers[0]) + "?" * (not self.needs_opener)

    @abstractmethod
    def read(self, calls: Calls) -> Reading[None]:
        """Read what follows an opener. If that begins no call, it counts as text."""

    def read_bare(self, calls: Calls) -> Reading[bool]:
        """Read from `bare_opener` on. Return whether what follows shows that calls were meant."""
        yield from self.read(calls)
        return True

    def bare_signs(self) -> tuple[str, ...]:
        """Return tags that every call without an opener holds. Strict tools keep them from text."""
        return self.starts[len(self.openers) :]

    def bare_grammar(self, lark: Lark, tools: Sequence[Tool], text: str) -> list[str]:
        """Return the grammars of `text` that goes on with such a call, where one is allowed."""
        return []


class TaggedFormat(ToolFormat):
    """A format in which each call stands between tags of its own."""

    openers = ("<tool_call>",)
    closer = "</tool_call>"
    inner_tags: tuple[str, ...] = (closer,)
    padding = "\n"  # between a call and each of its tags
    between_calls = "\n"

    def read(self, calls: Calls) -> Reading[None]:
        yield from calls.cursor.skip(*self.openers)
        if (yield from self._read_calls(calls)) and calls.parallel:
            yield from calls.cursor.skip(self.closer)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        padding, between = literal(self.padding), literal(self.between_calls)
        call = lark.rule(f"{padding} {self._call_grammar(lark, tools)} {lark.tag(self.closer)}")
        return call + f" ({between} {lark.tag(self.openers[0])} {call})*" * parallel

    def write(self, calls: Sequence[ToolCall]) -> str:
        return self.between_calls.join(
            self.padding.join([self.openers[0], self._write_call(call), self.closer])
            for call in calls
        )

    @abstractmethod
    def _read_calls(self, calls: Calls) -> Reading[bool]:
        """Read the calls in one pair of tags, which may be several. Return whether any began."""

    @abstractmethod
    def _call_grammar(self, lark: Lark, tools: Sequence[Tool]) -> str:
        """The grammar of one call, with the padding that follows it."""

    @abstractmethod
    def _write_call(self, call: ToolCall) -> str: ...


class BlockFormat(ToolFormat):
    """A format in which all the calls stand in one block, each after a tag of its own."""

    call_opener: str
    call_closer: str

    def read(self, calls: Calls) -> Reading[None]:
        cursor, tags = calls.cursor, (self.call_opener, self.closer, *self.openers)
        yield from cursor.skip(self.call_opener, *self.openers)
        while (yield from self._read_call(calls)):
            cursor.mark_used()
            if not calls.parallel:
                return
            yield from cursor.skip("}", "```", self.call_closer)
            passed, tag = yield from cursor.collect(*tags)
            if tag is None and cursor.turn_ended:  # it forgot the closer, and went on with text
                cursor.put_back(passed)
            if tag in (None, self.closer):
                cursor.mark_used()
                yield from cursor.skip(self.closer)
                return
            yield from cursor.skip(self.call_opener, *self.openers)

    @abstractmethod
    def _read_call(self, calls: Calls) -> Reading[bool]:
        """Read one call, and return whether it began. Its closing tag may stay unread."""


def read_tag_name(cursor: Cursor) -> Reading[str]:
    """Read the rest of a tag, and return the name that it gives."""
    name = yield from cursor.run(NAME)
    yield from cursor.take(">")
    return name.strip(" \"'")


def arguments_schema(tool: Tool) -> dict[str, Any]:
    nothing = {"properties": {}, "additionalProperties": False}
    return {**(tool.parameters or nothing), "type": "object"}
