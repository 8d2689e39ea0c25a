"""The base of the requests' pydantic models. Errors name the field by its whole path."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import ErrorDetails

from moesaic.core.errors import InvalidRequestError
from moesaic.router.api.unknown_fields import MAX_UNKNOWN_FIELDS, log_ignored, near_misses
from moesaic.text.json_values import require_unicode

_PROBLEMS = {
    "missing": "is required",
    "bool_type": "must be true or false",
    "int_type": "must be an integer",
    "string_type": "must be a string",
    "list_type": "must be a list",
    "dict_type": "must be an object",
    "model_type": "must be an object",
    "too_long": "may have at most {max_length} entries",
    "string_too_long": "may have at most {max_length} characters",
    "literal_error": "must be {expected}",
    "value_error": "{error}",
}


class FieldError(ValueError):
    """An error in one field of the object that is being validated."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__()  # pydantic would fail on a message that quotes a lone surrogate
        self.name, self.problem = name, problem


class Lack:
    """A feature that we lack: what to do instead, and the values that ask for none of it."""

    def __init__(self, cure: str, *neutral: object, because: str = "is not supported") -> None:
        self.neutral = neutral
        unless = ", except as " + " or ".join(map(json.dumps, neutral)) if neutral else ""
        self.problem = f"{because}{unless}; {cure}"


class Model(BaseModel):
    """The base of request objects.

    Types are exact, so true is not 1, and null is absent. An undeclared field is ignored if in
    `hints`, refused if in `lacking` or misspelt, and otherwise logged as unknown.
    """

    # With a minimum length, pydantic also checks that a string is Unicode.
    model_config = ConfigDict(strict=True, str_min_length=0)

    hints: ClassVar[frozenset[str]] = frozenset()  # ignored
    lacking: ClassVar[Mapping[str, Lack]] = {}  # refused
    closed: ClassVar[bool] = False  # any field here would change the answer, even an unknown one
    names: ClassVar[frozenset[str]]
    _accepted: ClassVar[frozenset[str]]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls.names = frozenset(field.alias or name for name, field in cls.model_fields.items())
        cls._accepted = cls.names | cls.hints | {"cache_control", "prompt_cache_breakpoint"}

    @classmethod
    def read(cls, body: Mapping[str, Any]) -> Self:
        unknown: set[tuple[type[Model], str]] = set()
        try:
            fields = cls.model_validate(body, context=unknown)
        except ValidationError as error:
            raise _refusal(error.errors(include_url=False)[0]) from None
        for _, name in unknown:
            log_ignored(name)
        return fields

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, data: Any, info: ValidationInfo) -> Any:
        if type(data) is not dict:
            return data
        if None in data.values():
            data = {name: value for name, value in data.items() if value is not None}
        if not cls._accepted.issuperset(data):
            for name in data:
                if name not in cls._accepted:
                    cls._check_undeclared(name, data, info.context)
        return data

    @classmethod
    def _check_undeclared(cls, name: str, data: Mapping[str, Any], unknown: Any) -> None:
        if lack := cls.lacking.get(name):
            if data[name] not in lack.neutral:
                raise FieldError(name, lack.problem)
        elif (cls, name) not in unknown:
            meant = near_misses(name, cls.names.union(cls.lacking))
            if meant and meant.isdisjoint(data):
                raise FieldError(name, f"is not a field; did you mean {either(*sorted(meant))}?")
            if cls.closed and not cls.names:
                raise FieldError(name, "is not a field of this route")
            if cls.closed:
                raise FieldError(name, f"is not supported; use {either(*sorted(cls.names))}")
            if len(unknown) == MAX_UNKNOWN_FIELDS:
                raise FieldError(name, f"is one of over {MAX_UNKNOWN_FIELDS} unknown fields")
            unknown.add((cls, name))


def either(*options: str) -> str:
    *others, last = options
    return f"{', '.join(others)} or {last}" if others else last


def _refusal(error: ErrorDetails) -> InvalidRequestError:
    kind, details = error["type"], error.get("ctx", {})
    steps = [
        f"[{step}]" if isinstance(step, int) else f".{step}"
        for step in error["loc"]
        if not str(step).startswith("<")  # a union's tag
    ]
    problem = _PROBLEMS[kind].format_map(details) if kind in _PROBLEMS else error["msg"]
    if isinstance(cause := details.get("error"), FieldError):
        steps, problem = [*steps, f".{cause.name[:200]}"], cause.problem
    path = "".join(steps).removeprefix(".") or "request"
    if kind == "string_unicode":
        require_unicode(path, error["input"])
    return InvalidRequestError(
        path, problem.replace("'", "") if kind == "literal_error" else problem
    )
