"""The format of Kimi-K2, which names a function only in its call's id: functions.NAME:NUMBER."""

import re
from collections.abc import Iterator, Sequence

from moesaic.text.calls.cursor import Cursor, Reading
from moesaic.text.calls.history import renumbered
from moesaic.text.chats import Message, ToolCall
from moesaic.text.dialects.separated import SeparatedFormat
from moesaic.text.grammar.lark import Lark, literal

_ID = re.compile(r"(?:functions\.)?(.+):[0-9]+|functions\.(.+)")


class KimiK2(SeparatedFormat):
    openers, closer = ("<|tool_calls_section_begin|>",), "<|tool_calls_section_end|>"
    call_opener, call_closer = "<|tool_call_begin|>", "<|tool_call_end|>"
    separator = "<|tool_call_argument_begin|>"
    after_reasoning = ""

    def fitted(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Give calls Kimi's ids. The model would imitate a client's, and name no function."""
        return renumbered(messages, _id)

    def _head(self, call: ToolCall) -> str:
        return (call.id or _id(call.name, 0)) + self.separator

    def _head_grammar(self, lark: Lark, name: str) -> str:
        return f"{literal(_id(name, ''))} /[0-9]{{1,6}}/ {lark.tag(self.separator)}"

    def _read_head(self, cursor: Cursor) -> Reading[str]:
        found = _ID.fullmatch((yield from self._read_name(cursor)))
        return found[1] or found[2] if found else ""


def _id(name: str, number: int | str) -> str:
    return f"functions.{name}:{number}"
