"""Reads a JSON object field by field, so that none can be ignored by accident."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

from moesaic.core.errors import InvalidRequestError
from moesaic.router.json_values import parse_json, require_unicode

T = TypeVar("T")

_TYPE_NAMES: dict[type, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


class Fields:
    """A null counts as absent. Errors name the field by its whole path."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise InvalidRequestError(path or "request", "must be a JSON object")
        self.name = path
        self._unread: dict[str, Any] = dict(value)
        self._prefix = f"{path}." if path else ""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return cls(parse_json("request", body))

    def path(self, name: str) -> str:
        return self._prefix + name

    def is_null(self, name: str) -> bool:
        """Whether it is present, as a null."""
        return self._unread.get(name, False) is None

    def peek(self, name: str, kind: type | None = None) -> Any:
        value = self._unread.get(name)
        return value if value is None or kind is None else expect(self.path(name), value, kind)

    def take_any(self, name: str) -> Any:
        return self._unread.pop(name, None)

    def take(self, name: str, kind: type[T]) -> T | None:
        value = self.take_any(name)
        return None if value is None else expect(self.path(name), value, kind)

    def require(self, name: str, kind: type[T]) -> T:
        if (value := self.take(name, kind)) is None:
            raise InvalidRequestError(self.path(name), "is required")
        return value

    def choose(self, name: str, *options: str, required: bool = False) -> str:
        """The first is the default."""
        value = self.require(name, str) if required else self.take(name, str)
        if value is not None and value not in options:
            *others, last = options
            raise InvalidRequestError(
                self.path(name), f"must be {', '.join(others)}{' or ' * bool(others)}{last}"
            )
        return value or options[0]

    def nested(self, name: str) -> "Fields":
        """One that is absent counts as empty."""
        return Fields(self.take(name, dict) or {}, self.path(name))

    def objects(self, name: str, *, required: bool = False) -> list["Fields"]:
        values = self.require(name, list) if required else self.take(name, list) or []
        return [Fields(each, f"{self.path(name)}[{n}]") for n, each in enumerate(values)]

    def finish(
        self, harmless: Sequence[str] = (), neutral: Mapping[str, Sequence[object]] | None = None
    ) -> None:
        """Refuse what was not read, unless it is harmless or has a value that changes nothing."""
        for name, value in self._unread.items():
            allowed = (neutral or {}).get(name, ())
            if value is not None and name not in harmless and value not in allowed:
                problem = "is not supported"
                if allowed:
                    problem += ", except as " + " or ".join(map(json.dumps, allowed))
                raise InvalidRequestError(self.path(name[:200]), problem)
        self._unread.clear()


def expect(path: str, value: Any, kind: type[T]) -> T:
    """Types are exact, so true is not 1. But an integer is a number, and 1.0 an integer."""
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise InvalidRequestError(path, f"must be {_TYPE_NAMES[kind]}")
    if kind is str:  # JSON can spell half a character, and protobuf cannot
        require_unicode(path, value)
    checked: T = value
    return checked
