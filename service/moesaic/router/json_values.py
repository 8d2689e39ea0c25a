"""Reads and checks the JSON that clients send, wherever in a request it stands."""

import json
from typing import Any

from moesaic.core.errors import InvalidRequestError

MAX_JSON_DEPTH = 100
MAX_JSON_BRACKETS = 2**19  # the parser holds the GIL, and takes longest over lists and objects

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def parse_json(name: str, text: str | bytes) -> Any:
    data = text if isinstance(text, bytes) else text.encode(errors="replace")
    if (brackets := data.count(b"[") + data.count(b"{")) > MAX_JSON_BRACKETS:
        raise InvalidRequestError(name, f"has over {MAX_JSON_BRACKETS} opening brackets")
    too_deep = InvalidRequestError(name, f"is nested more than {MAX_JSON_DEPTH} deep")
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InvalidRequestError(name, f"is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if brackets <= MAX_JSON_DEPTH:  # as in most requests, which then need no walk
        return value
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        if not (containers := [each for each in level if type(each) in (dict, list)]):
            return value
        level = []
        for container in containers:
            members = container.values() if isinstance(container, dict) else container
            # Token ids can be millions, and this passes over them without a Python loop.
            if not {dict, list}.isdisjoint(map(type, members)):
                level += members
    raise too_deep


def parse_object(name: str, text: str) -> dict[str, Any]:
    """Empty text is an empty object."""
    if not isinstance(value := parse_json(name, text.strip() or "{}"), dict):
        raise InvalidRequestError(name, "must be a JSON object")
    return value


def parse_arguments(text: str) -> dict[str, Any]:
    """A model may write anything as a call's arguments, and its chat must still go on."""
    try:
        as_text("arguments", arguments := parse_object("arguments", text))
    except InvalidRequestError:
        return {"invalid_json": text}
    return arguments


def as_text(name: str, value: object) -> str:
    """Return it as JSON, or refuse what Python's parser lets through and JSON does not allow."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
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
