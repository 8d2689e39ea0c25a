"""Qwen3.5's format, in which each argument has a tag, and only the schema tells its type."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from moesaic.router.chats import TOOL_NAME, Tool, ToolCall
from moesaic.router.tools.arguments import (
    arguments_grammar,
    is_quoted,
    json_string,
    schemas_of,
    spelt,
)
from moesaic.router.tools.cursor import Cursor, Emit, Reading, discard
from moesaic.router.tools.format import Calls, TaggedFormat
from moesaic.router.tools.lark import Lark, literal, one_of
from moesaic.router.tools.schemas import (
    JSON_TYPES,
    branches,
    listed_values,
    standing_alone,
    types_of,
)

_END = "\n</parameter>\n"
_NEXT_TAGS = ("<parameter=", "</function>")
# What a model without a grammar may write instead, each with the part that is to be read again.
_LOOSE_ENDS = {
    f"{before}</parameter>{after}{tag}": tag
    for tag in _NEXT_TAGS
    for before, after in (("", ""), ("\n", ""), ("", "\n"))
} | {"\n</function>\n</tool_call>": "</function>\n</tool_call>"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as its template writes them


class Qwen3Coder(TaggedFormat):
    def _read_call(self, calls: Calls) -> Reading[bool]:
        cursor, out = calls.cursor, calls.out
        if not (yield from cursor.take("<function=")):
            return False
        name, end = yield from cursor.collect(">", "\n")
        if end != ">" or not TOOL_NAME.fullmatch(name):
            return False
        out.begin_call(name)
        tool, separator = calls.tools.get(name, Tool(name)), ""
        out.add_arguments("{")
        tags = *_NEXT_TAGS, self.closer
        while (tag := (yield from cursor.until(tags, discard))) == "<parameter=":
            key, _ = yield from cursor.collect(">")
            out.add_arguments(f"{separator}{json_string(key)}: ")
            separator = ", "
            yield from _read_value(cursor, out.add_arguments, tool, key)
        if tag is not None:
            out.add_arguments("}")
            out.end_call()
        cursor.forget()
        return True

    def _call_grammar(self, lark: Lark, tools: Sequence[Tool]) -> str:
        return lark.rule(one_of(_function_grammar(lark, tool) for tool in tools))

    def _write_call(self, call: ToolCall) -> str:
        arguments = "".join(
            f"<parameter={key}>\n{spelt(value)}{_END}" for key, value in call.arguments.items()
        )
        return f"<function={call.name}>\n{arguments}</function>"


def _read_value(cursor: Cursor, emit: Emit, tool: Tool, key: str) -> Reading[None]:
    def until_its_end(emit: Emit) -> Reading[bool]:
        end = yield from cursor.until((_END,) if tool.strict else (_END, *_LOOSE_ENDS), emit)
        cursor.unread = _LOOSE_ENDS.get(end or "", "") + cursor.unread
        return end is not None

    options = schemas_of(tool, key)
    types, quoted = types_of(options), is_quoted(tool, options)
    yield from cursor.take("\n")
    if types == {"string"} and not quoted:  # it may be a whole file, so pass it on as it comes
        emit('"')
        if (yield from until_its_end(lambda text: emit(json_string(text)[1:-1]))):
            emit('"')
        return
    pieces: list[str] = []
    yield from until_its_end(pieces.append)
    text = "".join(pieces)
    with suppress(ValueError, RecursionError):
        value = json.loads(as_json := _PYTHON_WORDS.get(text.strip(), text.strip()))
        json.dumps(value, allow_nan=False)
        if quoted or "string" not in types or (JSON_TYPES[type(value)] - {"string"}) & types:
            emit(as_json)
            return
    emit(json_string(text))


def _function_grammar(lark: Lark, tool: Tool) -> str:
    def argument(key: str | None, schema: Any) -> str:
        tag = r"/<parameter=[^<>\n]+>\n/" if key is None else literal(f"<parameter={key}>\n")
        return lark.rule(f"{tag} {_value_grammar(lark, tool, schema)}")

    opener, closer = literal(f"<function={tool.name}>\n"), literal("</function>\n")
    return f"{opener} {arguments_grammar(tool, argument)} {closer}"


def _value_grammar(lark: Lark, tool: Tool, schema: Any) -> str:
    options = branches(schema, tool.parameters)
    if (values := listed_values(options)) is not None:
        return one_of(literal(spelt(value) + _END) for value in values)
    if "string" in types_of(options) and not is_quoted(tool, options):
        return lark.text_through(_END)
    alone = standing_alone(schema, tool.parameters or {})
    return f"{lark.json(alone, strict=tool.strict)} {literal(_END)}"
