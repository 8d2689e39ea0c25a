"""Reads and checks the JSON that clients send, wherever in a request it stands."""

import gc
import json
from typing import Any

import orjson

from moesaic.core.errors import InvalidRequestError

MAX_JSON_DEPTH = 100
MAX_JSON_BRACKETS = 2**19  # the parser holds the GIL, and takes longest over lists and objects
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{"))
_TOO_DEEP = f"is nested more than {MAX_JSON_DEPTH} deep"

_to_text = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def output_json(value: object) -> str:
    """As `to_json`, but quicker, above all with floats. Its text must be valid Unicode."""
    text = orjson.dumps(value).decode()
    # Clients that read events with `str.splitlines` would cut a line at these.
    return text.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")


def parse_json(name: str, text: str | bytes) -> Any:
    data = text if isinstance(text, bytes) else text.encode(errors="replace")
    if (brackets := len(data.translate(None, _NOT_BRACKETS))) > MAX_JSON_BRACKETS:
        raise InvalidRequestError(name, f"has over {MAX_JSON_BRACKETS} opening brackets")
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InvalidRequestError(name, f"is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidRequestError(name, _TOO_DEEP) from None
    if brackets > MAX_JSON_DEPTH and _is_too_deep(value):  # most requests need no walk
        raise InvalidRequestError(name, _TOO_DEEP)
    return value


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        # The members of all its lists and objects. A Python loop would take as long as the parser.
        if not (level := gc.get_referents(*level)):
            return False
    return any(isinstance(each, dict | list) for each in level)


def parse_object(name: str, text: str) -> dict[str, Any]:
    """Parse a JSON object. Empty text is an empty object."""
    if not isinstance(value := parse_json(name, text.strip() or "{}"), dict):
        raise InvalidRequestError(name, "must be a JSON object")
    return value


def parse_arguments(text: str) -> dict[str, Any]:
    """Parse a call's arguments. Bad JSON is wrapped, since the chat must still go on."""
    try:
        as_text("arguments", arguments := parse_object("arguments", text))
    except InvalidRequestError:
        return {"invalid_json": text}
    return arguments


def as_text(name: str, value: object) -> str:
    """Return it as JSON, or refuse what Python's parser lets through and JSON does not allow."""
    try:
        text = _to_text(value)
    except ValueError:
        raise InvalidRequestError(name, "has a number that is not finite") from None
    require_unicode(name, text)
    return text


def require_unicode(name: str, text: str) -> None:
    if text.isascii():  # known without a scan, and an image's URL can be tens of megabytes
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            name, f"has a lone surrogate at character {error.start}"
        ) from None
