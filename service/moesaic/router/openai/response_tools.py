"""The tools of /v1/responses, which has more kinds than a model knows. Each becomes a function."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from moesaic.router.chats import Tool
from moesaic.router.openai.chats import read_tool
from moesaic.router.web.fields import Fields

CUSTOM_ARGUMENT = "input"
_ONE_TEXT = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}
# OpenAI runs these itself, and agents offer them by default. The model is not told of them.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "tool_search")


class Offered(NamedTuple):
    """A function, and what the client knows it as."""

    tool: Tool
    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes free text


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def read_tools(holder: Fields, namespace: str | None = None) -> Iterator[Offered]:
    for entry in holder.objects("tools"):
        kind = entry.peek("type", str) or "function"
        if kind == "namespace" and namespace is None:
            yield from read_tools(entry, entry.require("name", str))
        elif not kind.startswith(_HOSTED):
            entry.choose("type", "function", "custom", *["namespace"] * (namespace is None))
            tool = _read_custom(entry) if kind == "custom" else read_tool(entry)
            function = replace(tool, name=full_name(namespace, tool.name))
            yield Offered(function, tool.name, namespace, kind == "custom")


def _read_custom(entry: Fields) -> Tool:
    """Its grammar is shown to the model, and not enforced."""
    texts = entry.take("description", str), entry.nested("format").take("definition", str)
    return Tool(entry.require("name", str), "\n\n".join(filter(None, texts)) or None, _ONE_TEXT)
