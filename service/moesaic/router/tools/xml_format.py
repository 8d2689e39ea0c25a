"""Qwen3.5's format, in which each argument has a tag, and only the schema tells its type."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from moesaic.core.errors import InvalidRequestError
from moesaic.router.chats import TOOL_NAME, Tool, ToolCall
from moesaic.router.tools.cursor import Cursor, Emit, Reading, discard
from moesaic.router.tools.format import Calls, TaggedFormat
from moesaic.router.tools.lark import Lark, literal, one_of
from moesaic.router.tools.schemas import (
    JSON_TYPES,
    Schema,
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
_STRING_RULES = ("pattern", "format", "minLength", "maxLength")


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
            out.add_arguments(f"{separator}{_string(key)}: ")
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
            f"<parameter={key}>\n{_spelt(value)}{_END}" for key, value in call.arguments.items()
        )
        return f"<function={call.name}>\n{arguments}</function>"


def _read_value(cursor: Cursor, emit: Emit, tool: Tool, key: str) -> Reading[None]:
    def until_its_end(emit: Emit) -> Reading[bool]:
        end = yield from cursor.until((_END,) if tool.strict else (_END, *_LOOSE_ENDS), emit)
        cursor.unread = _LOOSE_ENDS.get(end or "", "") + cursor.unread
        return end is not None

    root = _root(tool) or {}
    options = branches(
        _properties(root).get(key, root.get("additionalProperties")), tool.parameters
    )
    types, quoted = types_of(options), _is_quoted(tool, options)
    yield from cursor.take("\n")
    if types == {"string"} and not quoted:  # it may be a whole file, so pass it on as it comes
        emit('"')
        if (yield from until_its_end(lambda text: emit(_string(text)[1:-1]))):
            emit('"')
        return
    pieces: list[str] = []
    yield from until_its_end(pieces.append)
    text = "".join(pieces)
    with suppress(ValueError, RecursionError):
        value = json.loads(spelt := _PYTHON_WORDS.get(text.strip(), text.strip()))
        json.dumps(value, allow_nan=False)
        if quoted or "string" not in types or (JSON_TYPES[type(value)] - {"string"}) & types:
            emit(spelt)
            return
    emit(_string(text))


def _function_grammar(lark: Lark, tool: Tool) -> str:
    if (root := _root(tool)) is None and tool.strict:
        raise InvalidRequestError(
            "tools", f"{tool.name}: this model's format has no union of arguments"
        )
    root, pieces = root or {}, [literal(f"<function={tool.name}>\n")]
    required = root["required"] if isinstance(root.get("required"), list) else ()
    for key, schema in _properties(root).items():
        argument = lark.rule(
            literal(f"<parameter={key}>\n") + " " + _value_grammar(lark, tool, schema)
        )
        pieces.append(argument + "?" * (key not in required))
    others = root.get("additionalProperties", bool(tool.parameters) and "properties" not in root)
    if others is not False and not _properties(root):
        pieces.append(rf"(/<parameter=[^<>\n]+>\n/ {_value_grammar(lark, tool, others)})*")
    return " ".join([*pieces, literal("</function>\n")])


def _value_grammar(lark: Lark, tool: Tool, schema: Any) -> str:
    options = branches(schema, tool.parameters)
    if (values := listed_values(options)) is not None:
        return one_of(literal(_spelt(value) + _END) for value in values)
    if "string" in types_of(options) and not _is_quoted(tool, options):
        return lark.text_through(_END)
    alone = standing_alone(schema, tool.parameters or {})
    return f"{lark.json(alone, strict=tool.strict)} {literal(_END)}"


def _is_quoted(tool: Tool, options: Sequence[Schema]) -> bool:
    """A string's rules can be enforced only on JSON, so the grammar has the model quote it."""
    has_rules = any(rule in each for each in options for rule in _STRING_RULES)
    return tool.strict and has_rules and listed_values(options) is None


def _root(tool: Tool) -> Schema | None:
    """The schema of its arguments, or None if there are several."""
    if "properties" in (schema := dict(tool.parameters or {})):
        return schema
    options = branches(schema, schema)
    return options[0] if len(options) == 1 else None


def _properties(root: Schema) -> Schema:
    return properties if isinstance(properties := root.get("properties"), dict) else {}


def _spelt(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
