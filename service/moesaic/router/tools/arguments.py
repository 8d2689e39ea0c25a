"""What the formats that give each argument a tag read from a tool's schema."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from moesaic.core.errors import InvalidRequestError
from moesaic.router.chats import Tool
from moesaic.router.tools.schemas import Schema, branches, listed_values

_STRING_RULES = ("pattern", "format", "minLength", "maxLength")


def arguments_grammar(tool: Tool, argument: Callable[[str | None, Any], str]) -> str:
    """`argument` makes a rule from a name, or None for any name, and the value's schema."""
    if (root := _root(tool)) is None and tool.strict:
        raise InvalidRequestError(
            "tools", f"{tool.name}: this model's format has no union of arguments"
        )
    root = root or {}
    required = root["required"] if isinstance(root.get("required"), list) else ()
    pieces = [
        argument(key, schema) + "?" * (key not in required)
        for key, schema in _properties(root).items()
    ]
    others = root.get("additionalProperties", bool(tool.parameters) and "properties" not in root)
    if others is not False and not pieces:
        pieces.append(argument(None, others) + "*")
    return " ".join(pieces)


def schemas_of(tool: Tool, key: str) -> list[Schema]:
    """Return the schemas that an argument may match."""
    root = _root(tool) or {}
    return branches(_properties(root).get(key, root.get("additionalProperties")), tool.parameters)


def is_quoted(tool: Tool, options: Sequence[Schema]) -> bool:
    """A string's rules can be enforced only on JSON, so the grammar has the model quote it."""
    has_rules = any(rule in each for each in options for rule in _STRING_RULES)
    return tool.strict and has_rules and listed_values(options) is None


def spelt(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _root(tool: Tool) -> Schema | None:
    """The schema of its arguments, or None if there are several."""
    if "properties" in (schema := dict(tool.parameters or {})):
        return schema
    options = branches(schema, schema)
    return options[0] if len(options) == 1 else None


def _properties(root: Schema) -> Schema:
    return properties if isinstance(properties := root.get("properties"), dict) else {}
