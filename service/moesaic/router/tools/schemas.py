"""Reads and rewrites clients' JSON schemas, which may be malformed in any way."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Schema = dict[str, Any]

JSON_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_FORMATS = (
    "date-time",
    "date",
    "time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_VALUES = ("const", "enum", "default", "examples")
_MAX_BRANCHES = 64


def without_annotations(schema: Mapping[str, Any]) -> Schema:
    """Drop what llguidance would refuse and says next to nothing: odd formats and vast bounds."""

    def says_little(key: str, value: Any) -> bool:
        if key == "format":
            return value not in _FORMATS
        return key in _BOUNDS and isinstance(value, int | float) and abs(value) >= 2**53

    return _rewrite(schema, lambda each: {k: v for k, v in each.items() if not says_little(k, v)})


def standing_alone(part: Schema, root: Mapping[str, Any]) -> Schema:
    """Return a part of `root` as a schema of its own. If it has references, that holds `root`."""
    has_references = False

    def rebase(each: Schema) -> Schema:
        nonlocal has_references
        each.pop("$id", None)
        if isinstance(path := each.get("$ref"), str) and path.startswith("#"):
            each["$ref"], has_references = f"#/$defs/root{path[1:]}", True
        return each

    alone = _rewrite(part, rebase)
    return alone | {"$defs": {"root": _rewrite(root, rebase)}} if has_references else alone


def branches(schema: Any, root: Mapping[str, Any] | None) -> list[Schema]:
    """Return the schemas that a value may match, with references and unions opened."""
    found, pending = list[Schema](), [schema]
    for _ in range(_MAX_BRANCHES):  # references may form a loop
        if not pending:
            return found
        if not isinstance(each := pending.pop(), dict):
            found.append({})
        elif isinstance(path := each.get("$ref"), str):
            target: Any = root
            for key in path.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            pending.append(target)
        elif isinstance(union := each.get("anyOf") or each.get("oneOf") or each.get("allOf"), list):
            pending += union
        else:
            found.append(each)
    return [{}]


def listed_values(options: Sequence[Schema]) -> list[Any] | None:
    """Return every value that is allowed, if the schemas list them."""
    values: list[Any] = []
    for each in options:
        if isinstance(listed := each.get("enum"), list):
            values += listed
        elif "const" in each or each.get("type") == "null":
            values.append(each.get("const"))
        else:
            return None
    return values or None


def types_of(options: Sequence[Schema]) -> set[str]:
    types: set[str] = set()
    for each in options:
        if kind := each.get("type"):
            types.update(map(str, kind if isinstance(kind, list) else [kind]))
        else:
            listed = listed_values([each])
            types.update(
                *(JSON_TYPES[kind] for kind in (map(type, listed) if listed else JSON_TYPES))
            )
    return types


def _rewrite(schema: Mapping[str, Any], change: Callable[[Schema], Schema]) -> Schema:
    """Return a copy in which `change` has had every schema."""

    def within(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(within, value))
        return _rewrite(value, change) if isinstance(value, dict) else value

    copy = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: within(each) for name, each in value.items()}
        else:
            copy[key] = value if key in _VALUES else within(value)
    return change(copy)
