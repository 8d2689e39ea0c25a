# ruff: noqa: RUF001
"""The formats of DeepSeek-V3, R1 and V3.1: a name, then the arguments as JSON, between tokens."""

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from moesaic.router.chats import TOOL_NAME, Tool, ToolCall
from moesaic.router.tools.cursor import Cursor, Reading
from moesaic.router.tools.format import BlockFormat, Calls, arguments_schema
from moesaic.router.tools.lark import Lark, literal, one_of

SEPARATOR = "<｜tool▁sep｜>"
_CALLS, _END_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _END_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"

# From the model card of V3.1, whose template lists no tools.
_V31_TOOL = "### {name}\nDescription: {description}\n\nParameters: {parameters}\n\n"
_V31_HEADING = "## Tools\nYou have access to the following tools:\n\n"
_V31_RULES = (
    "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
    f"{_CALLS}{_CALL}tool_call_name{SEPARATOR}tool_call_arguments{_END_CALL}"
    f"{{additional_tool_calls}}{_END_CALLS}\n\n"
    "Where:\n"
    "- `tool_call_name` must be an exact match to one of the available tools\n"
    "- `tool_call_arguments` must be valid JSON that strictly follows the tool's "
    "Parameters Schema\n"
    "- For multiple tool calls, chain them directly without separators or spaces"
)


class _DeepSeek(BlockFormat):
    openers = (_CALLS,)
    call_opener, closer = _CALL, _END_CALLS
    inner_tags = (_CALL, SEPARATOR, _END_CALL, _END_CALLS)
    after_text = ""
    between_calls: str
    after_arguments: str

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        options = one_of(self._function_grammar(lark, tool) for tool in tools)
        call = lark.rule(f"{lark.tag(_CALL)} {options} {lark.tag(_END_CALL)}")
        more = f" ({literal(self.between_calls)} {call})*" * parallel
        return f"{call}{more} {lark.tag(_END_CALLS)}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (
            f"{_CALL}{self._head(call.name)}{json.dumps(call.arguments, ensure_ascii=False)}"
            f"{self.after_arguments}{_END_CALL}"
            for call in calls
        )
        return f"{_CALLS}{self.between_calls.join(written)}{_END_CALLS}"

    def _read_call(self, calls: Calls) -> Reading[bool]:
        cursor, out = calls.cursor, calls.out
        if not TOOL_NAME.fullmatch(name := (yield from self._read_head(cursor))):
            return False
        yield from cursor.skip_space()
        if (yield from cursor.sees("{")):
            out.begin_call(name)
            if (yield from cursor.json_value(out.add_arguments)):
                out.end_call()
        elif (yield from cursor.sees(_END_CALL)):
            out.begin_call(name)
            out.add_arguments("{}")
            out.end_call()
        else:
            return False
        return True

    def _function_grammar(self, lark: Lark, tool: Tool) -> str:
        before, _, after = self._head(tool.name).partition(SEPARATOR)
        head = f"{literal(before)} {lark.tag(SEPARATOR)} {literal(after)}"
        arguments = lark.json(arguments_schema(tool), strict=tool.strict)
        return f"{head} {arguments} {literal(self.after_arguments)}"

    @abstractmethod
    def _head(self, name: str) -> str:
        """What stands before the arguments."""

    @abstractmethod
    def _read_head(self, cursor: Cursor) -> Reading[str]:
        """Return the name, which is empty if there is none."""


class DeepSeekV3(_DeepSeek):
    """R1 too. The arguments stand in a Markdown fence."""

    between_calls, after_arguments = "\n", "\n```"

    def _head(self, name: str) -> str:
        return f"function{SEPARATOR}{name}\n```json\n"

    def _read_head(self, cursor: Cursor) -> Reading[str]:
        if not (yield from cursor.take_after_space(f"function{SEPARATOR}")):
            return ""
        name, _ = yield from cursor.collect("\n")
        if (yield from cursor.take_after_space("```")):
            yield from cursor.take("json")
        return name.strip()


class DeepSeekV31(_DeepSeek):
    """V3.2-Exp too."""

    between_calls = after_arguments = after_reasoning = ""

    def instruction(self, tools: Sequence[Mapping[str, Any]]) -> str:
        listed = "".join(
            _V31_TOOL.format(
                name=each["name"],
                description=each.get("description", ""),
                parameters=json.dumps(each.get("parameters", {}), ensure_ascii=False),
            )
            for each in (tool["function"] for tool in tools)
        )
        return _V31_HEADING + listed + _V31_RULES

    def _head(self, name: str) -> str:
        return name + SEPARATOR

    def _read_head(self, cursor: Cursor) -> Reading[str]:
        name, end = yield from cursor.collect(SEPARATOR, "\n")
        return name.strip() if end == SEPARATOR else ""
