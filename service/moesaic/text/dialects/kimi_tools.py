"""Lists tools as TypeScript, which Kimi-K2.5's tokenizer does in code for its chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from moesaic.text.calls.values import to_json
from moesaic.text.grammar.schemas import Schema, listed, named

_IN_A_UNION = {"integer": "number", "object": "{}", "array": "Array<any>"}
_RULES = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


class _NoTypeError(ValueError):
    """A schema that Kimi's TypeScript cannot express."""


def kimi_tools(tools: Sequence[Mapping[str, Any]]) -> str:
    """Return the list. If a schema has no such form it is empty, and the template uses JSON."""
    try:
        functions = "\n".join(_Function(tool["function"]).text for tool in tools)
    except _NoTypeError:
        return ""
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


class _Function:
    def __init__(self, function: Mapping[str, Any]) -> None:
        schema = named(function, "parameters")
        self._defined, self._holds_itself = named(schema, "$defs"), False
        taken, lines = self._object(schema, ""), []
        if self._holds_itself:
            closed = {word: each for word, each in schema.items() if word != "additionalProperties"}
            taken, lines = "parameters", [f"interface parameters {self._object(closed, '')}"]
        for name, each in sorted(self._defined.items()):
            lines += [*_described(each, ""), f"interface {name} {self._type(each, '')}"]
        lines += [*_described(function, ""), f"type {function['name']} = (_: {taken}) => any;"]
        self.text = "\n".join(lines)

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if not isinstance(schema, dict):
            raise _NoTypeError
        if "$ref" in schema:
            return self._reference(str(schema["$ref"]))
        if options := listed(schema, "anyOf"):
            return " | ".join(self._type(each, indent) for each in options)
        if values := listed(schema, "enum"):
            return " | ".join(
                f'"{each}"' if isinstance(each, str) else str(each) for each in values
            )
        match schema.get("type"):
            case "object":
                return self._object(schema, indent)
            case "array":
                item, inner = schema.get("items") or {}, indent + "  "
                if notes := _notes(item, inner):
                    return "\n".join(
                        ["Array<", *notes, inner + self._type(item, inner), indent + ">"]
                    )
                return f"Array<{self._type(item, indent)}>"
            case list(kinds):
                return " | ".join(_IN_A_UNION.get(each, each) for each in map(str, kinds))
            case str(kind):
                return "number" if kind == "integer" else kind
        raise _NoTypeError

    def _reference(self, path: str) -> str:
        if path == "#":
            self._holds_itself = True
            return "parameters"
        if (name := path.removeprefix("#/$defs/")) not in self._defined:
            raise _NoTypeError
        return name

    def _object(self, schema: Schema, indent: str) -> str:
        properties, inner = named(schema, "properties"), indent + "  "
        required, members = set(map(str, listed(schema, "required"))), []
        for key in sorted(properties, key=lambda key: (key not in required, key)):
            each = properties[key]
            lines = _notes(each, inner)
            if isinstance(each, dict) and (default := each.get("default")) is not None:
                shown = default if isinstance(default, bool) else to_json(default)
                lines.append(f"{inner}// Default: {shown}")
            lines.append(f"{inner}{key}{'?' * (key not in required)}: {self._type(each, inner)}")
            members.append("\n".join(lines))
        if (others := schema.get("additionalProperties")) is not None:
            kind = "never" if others is False else self._type(others, inner)
            members.append(f"{inner}[k: string]: {kind}")
        return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"


def _described(schema: Any, indent: str) -> list[str]:
    text = schema.get("description") if isinstance(schema, Mapping) else None
    lines = text.split("\n") if text and isinstance(text, str) else []
    return [line and f"{indent}// {line}" for line in lines]


def _notes(schema: Any, indent: str) -> list[str]:
    """The comments above a value: its description, and its bounds."""
    notes = _described(schema, indent)
    if isinstance(schema, dict) and schema.keys().isdisjoint(("$ref", "anyOf", "enum")):
        words = _RULES.get(str(schema.get("type")), ())
        if rules := ", ".join(f"{word}: {schema[word]}" for word in words if word in schema):
            notes.append(f"{indent}// {rules}")
    return notes
