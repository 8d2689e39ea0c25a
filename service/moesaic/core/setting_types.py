"""The types of settings that users spell in several ways. Each is read into one form."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator
from yarl import URL

from moesaic.core.hosts import host_of, read_entry


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None


def _words(value: Any) -> list[str]:
    """Read a list, or text that is a JSON list or has commas or spaces between its words."""
    if isinstance(value, list | tuple):
        return [word for each in value for word in _words(each)]
    if not isinstance(value, str):
        raise ValueError(f"{value!r} is not text")
    if re.match(r'\s*\[\s*["\]]', value):  # an IPv6 address starts with a bracket too
        return _words(_from_json(value))
    return value.replace(",", " ").split()


def _origin(text: str) -> str:
    """Return an origin as a browser sends it."""
    if text == "*":
        return text
    with suppress(ValueError):
        url = URL(text)
        host = host_of(url)
        if url.scheme and url.raw_path_qs == "/" and not (url.user or url.fragment):
            return f"{url.scheme}://{host}" + ("" if url.is_default_port() else f":{url.port}")
    raise ValueError(f"{text} is no origin, such as https://app.example.com:8443, nor *")


def _lora_modules(value: Any) -> Any:
    """Read a mapping from names to paths, or entries in either of vLLM's forms."""
    if isinstance(value, dict) and value.keys().isdisjoint({"name", "path"}):
        value = [{"name": name, "path": path} for name, path in value.items()]
    modules: dict[str, str] = {}
    for entry in value if isinstance(value, list | tuple) else [value]:
        match _from_json(entry) if str(entry).lstrip().startswith("{") else entry:
            case {"name": str(name), "path": str(path)} | [str(name), str(path)]:
                pass
            case str(text):
                name, _, path = text.partition("=")
            case _:
                name = path = ""
        if not name or not path:
            raise ValueError(f"{entry} is not NAME=PATH, nor JSON with a name and a path")
        if name in modules:
            raise ValueError(f"names {name} twice")
        modules[name] = path
    return tuple(modules.items())


def _names(value: Any) -> Any:
    if value == []:
        raise ValueError("holds no name")
    names = value if isinstance(value, list | tuple) else [value]
    if "" in names:
        raise ValueError("holds an empty name")
    return names[0] if len(names) == 1 else names


JsonObject = Annotated[dict[str, Any], BeforeValidator(_from_json)]
Names = Annotated[str | tuple[str, ...], BeforeValidator(_names)]
LoraModules = Annotated[tuple[tuple[str, str], ...], BeforeValidator(_lora_modules)]
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Hosts = Annotated[tuple[Annotated[str, AfterValidator(read_entry)], ...], BeforeValidator(_words)]
Origins = Annotated[tuple[Annotated[str, AfterValidator(_origin)], ...], BeforeValidator(_words)]
