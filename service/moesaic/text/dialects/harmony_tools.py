"""Lists tools as the TypeScript that gpt-oss was trained on. Schemas may be malformed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moesaic.text.grammar.schemas import Schema, listed, named


def harmony_tools(tools: Sequence[Mapping[str, Any]]) -> str:
    lines = ["# Tools", "", "## functions", "", "namespace functions {", ""]
    for function in (tool["function"] for tool in tools):
        description = function.get("description", "").replace("\r\n", "\n")
        lines += [
            f"// {line}" for line in description.removesuffix("\n").split("\n") if description
        ]
        taken = f"_: {_type(function['parameters'], '')}" if "parameters" in function else ""
        lines += [f"type {function['name']} = ({taken}) => any;", ""]
    return "\n".join([*lines, "} // namespace functions"])


def _type(schema: Any, indent: str) -> str:
    if not isinstance(schema, dict):
        return "any"
    if isinstance(variants := schema.get("oneOf"), list):
        return "".join(f"\n{_variant(each, indent)}" for each in variants)
    if kinds := [each for each in listed(schema, "type") if isinstance(each, str)]:
        return " | ".join("number" if each == "integer" else each for each in kinds)
    match schema.get("type"):
        case "object":
            lines = [*_comment(schema, "description", indent), "{"]
            required = {key for key in listed(schema, "required") if isinstance(key, str)}
            for key, each in named(schema, "properties").items():
                name = key + "?" * (key not in required)
                lines += _property(name, each if isinstance(each, dict) else {}, indent)
            return "\n".join([*lines, indent + "}"])
        case "array":
            return _type(schema["items"], indent) + "[]" if "items" in schema else "Array<any>"
        case "string":
            texts = [f'"{each}"' for each in listed(schema, "enum") if isinstance(each, str)]
            return " | ".join(texts) or "string"
        case "number" | "integer":
            return "number"
        case "boolean":
            return "boolean"
    return "any"


def _property(name: str, schema: Schema, indent: str) -> Iterator[str]:
    for title in _comment(schema, "title", indent):
        yield from (title, f"{indent}//")
    if "oneOf" not in schema:
        yield from _comment(schema, "description", indent)
    if examples := listed(schema, "examples"):
        yield f"{indent}// Examples:"
        yield from (f'{indent}// - "{each}"' for each in examples if isinstance(each, str))
    default = _default(schema)
    if not isinstance(variants := schema.get("oneOf"), list):
        comment = f" // {default}" if default and "oneOf" not in schema else ""
        yield f"{indent}{name}: {_nullable(schema, indent + '    ')},{comment}"
        return
    said = _description(schema)
    is_said_above = said is not None and not (variants and _description(variants[0]) == said)
    yield from _comment(schema, "description", indent) if is_said_above else ()
    yield from [f"{indent}// {default}"] if default else ()
    yield f"{indent}{name}:"
    for number, each in enumerate(variants):
        is_quiet = _description(each) == said or (is_said_above and not number)
        yield _variant(each, indent, is_described=not is_quiet)
    yield f"{indent},"


def _variant(given: Any, indent: str, *, is_described: bool = True) -> str:
    schema = given if isinstance(given, dict) else {}
    notes = (_description(schema) if is_described else None, _default(schema))
    said = [each for each in notes if each is not None]
    comment = " // " + " ".join(said) if said else ""
    return f"{indent} | {_nullable(schema, indent + '   ')}{comment}"


def _nullable(schema: Schema, indent: str) -> str:
    text = _type(schema, indent)
    return text + " | null" * (schema.get("nullable") is True and "null" not in text)


def _default(schema: Schema) -> str | None:
    if "default" not in schema:
        return None
    if isinstance(value := schema["default"], str):
        return f"default: {value}" if listed(schema, "enum") else f'default: "{value}"'
    return "default: " + json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _description(schema: Any) -> str | None:
    text = schema.get("description") if isinstance(schema, dict) else None
    return text if isinstance(text, str) else None


def _comment(schema: Schema, word: str, indent: str) -> list[str]:
    return [f"{indent}// {text}"] if isinstance(text := schema.get(word), str) else []
