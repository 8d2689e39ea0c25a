"""Qwen3.5's format, in which each argument has a tag, and only the schema tells its type."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from moesaic.router.chats import TOOL_NAME, Tool, ToolCall
from moesaic.router.tools.cursor import Reading, discard
from moesaic.router.tools.format import Calls, TaggedFormat
from moesaic.router.tools.lark import Lark, literal, one_of

_VALUE_ENDS = ("\n</parameter>", "</parameter>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as its template writes them
_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_MAX_BRANCHES = 64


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
        tags = "<parameter=", "</function>", self.closer
        while (tag := (yield from cursor.until(tags, discard))) == "<parameter=":
            key, _ = yield from cursor.collect(">")
            out.add_arguments(f"{separator}{_string(key)}: ")
            separator = ", "
            yield from _read_value(calls, _types(_branches(tool, _properties(tool).get(key))))
        if tag is not None:
            out.add_arguments("}")
            out.end_call()
        cursor.forget()
        return True

    def _call_grammar(self, lark: Lark, tools: Sequence[Tool]) -> str:
        return lark.rule(one_of(_function_grammar(lark, tool) for tool in tools))

    def _write_call(self, call: ToolCall) -> str:
        arguments = "".join(
            f"<parameter={key}>\n"
            + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            + "\n</parameter>\n"
            for key, value in call.arguments.items()
        )
        return f"<function={call.name}>\n{arguments}</function>"


def _read_value(calls: Calls, types: set[str]) -> Reading[None]:
    cursor, emit = calls.cursor, calls.out.add_arguments
    yield from cursor.take("\n")
    if types == {"string"}:  # these can be whole files, so they are passed on as they come
        emit('"')
        if (yield from cursor.until(_VALUE_ENDS, lambda text: emit(_string(text)[1:-1]))):
            emit('"')
        return
    text, _ = yield from cursor.collect(*_VALUE_ENDS)
    with suppress(ValueError, RecursionError):
        value = json.loads(spelt := _PYTHON_WORDS.get(text.strip(), text.strip()))
        json.dumps(value, allow_nan=False)
        if "string" not in types or (_TYPES[type(value)] - {"string"}) & types:
            emit(spelt)
            return
    emit(_string(text))


def _function_grammar(lark: Lark, tool: Tool) -> str:
    root, pieces = tool.parameters or {}, [literal(f"<function={tool.name}>\n")]
    required = root.get("required")
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    for key, schema in _properties(tool).items():
        branches, end = _branches(tool, schema), "\n</parameter>\n"
        if (values := _listed_values(branches)) is not None:
            texts = (each if isinstance(each, str) else json.dumps(each) for each in values)
            value = one_of(literal(text + end) for text in texts)
        elif "string" in _types(branches) or not isinstance(schema, dict):
            value = lark.text_through(end)
        else:
            value = f"{lark.json(schema | definitions, strict=tool.strict)} {literal(end)}"
        argument = lark.rule(literal(f"<parameter={key}>\n") + " " + value)
        pieces.append(argument + "?" * (not isinstance(required, list) or key not in required))
    return " ".join([*pieces, literal("</function>\n")])


def _properties(tool: Tool) -> Mapping[str, Any]:
    properties = (tool.parameters or {}).get("properties")
    return properties if isinstance(properties, dict) else {}


def _branches(tool: Tool, schema: Any) -> list[Mapping[str, Any]]:
    """Return the schemas that a value may match, with references and unions opened."""
    found, pending = list[Mapping[str, Any]](), [schema]
    for _ in range(_MAX_BRANCHES):  # references may form a loop
        if not pending:
            return found
        each = pending.pop()
        if not isinstance(each, dict):
            found.append({})
        elif isinstance(path := each.get("$ref"), str):
            target: Any = tool.parameters
            for key in path.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            pending.append(target)
        elif isinstance(union := each.get("anyOf") or each.get("oneOf") or each.get("allOf"), list):
            pending += union
        else:
            found.append(each)
    return [{}]


def _listed_values(branches: Sequence[Mapping[str, Any]]) -> list[Any] | None:
    """Return every value that is allowed, if the schemas list them."""
    values: list[Any] = []
    for each in branches:
        if isinstance(listed := each.get("enum"), list):
            values += listed
        elif "const" in each or each.get("type") == "null":
            values.append(each.get("const"))
        else:
            return None
    return values or None


def _types(branches: Sequence[Mapping[str, Any]]) -> set[str]:
    types: set[str] = set()
    for each in branches:
        if kind := each.get("type"):
            types.update(map(str, kind if isinstance(kind, list) else [kind]))
        else:
            listed = _listed_values([each])
            types.update(*(_TYPES[kind] for kind in (map(type, listed) if listed else _TYPES)))
    return types


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
