"""A chat, the same from every API. Building one checks it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal

from moesaic.core.errors import InvalidRequestError
from moesaic.text.client_metadata import without_metadata
from moesaic.text.json_values import as_text

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_TOOLS = 1024
MAX_NAME_CHARS = 256
TOOL_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_NAME_CHARS}}}")


@dataclass(frozen=True, slots=True)
class ImagePart:
    field: str  # what the client calls it, for errors
    source: bytes | str  # a file, or a URL


Content = str | tuple[str | ImagePart, ...]


def join_parts(parts: Iterable[str | ImagePart]) -> Content:
    """Join neighbouring texts as lines, so that no special token can span two."""
    joined: list[str | ImagePart] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += ["\n".join(map(str, run))] if is_text else run
    has_images = any(isinstance(part, ImagePart) for part in joined)
    return tuple(joined) if has_images else "".join(map(str, joined))


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: Content
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None

    @property
    def parts(self) -> tuple[str | ImagePart, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content

    def check(self, path: str) -> int:
        """Check the message, and return about how many characters it has."""
        if self.role not in ROLES:
            raise InvalidRequestError(f"{path}.role", f"must be one of {', '.join(ROLES)}")
        if self.role != "assistant" and (self.tool_calls or self.reasoning):
            raise InvalidRequestError(path, "only an assistant has tool calls or reasoning")
        texts = [self.role, self.name, self.reasoning, self.tool_call_id, *self.parts]
        for call in self.tool_calls:
            texts.append(as_text(f"{path}.tool_calls", (call.id, call.name, call.arguments)))
        return sum(len(text) for text in texts if isinstance(text, str))


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    strict: bool = False
    listed: bool = True  # if not, only the chat's text tells the model of it

    @property
    def definition(self) -> dict[str, Any]:
        """The tool in OpenAI's shape, which chat templates expect."""
        given = {"name": self.name, "description": self.description, "parameters": self.parameters}
        function = {key: value for key, value in given.items() if value is not None}
        return {"type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # the only tool that may be called
    parallel: bool = True
    among: frozenset[str] | None = None  # or these


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    template_values: Mapping[str, Any] = field(default_factory=dict)
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    # What follows the last message: the opening of a reply, nothing, or more of that message.
    ending: Literal["reply", "closed", "open"] = "reply"
    characters: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        if not self.messages:
            raise InvalidRequestError("messages", "must not be empty")
        self._check_tools()
        characters = sum(each.check(f"messages[{n}]") for n, each in enumerate(self.messages))
        characters += len(as_text("chat_template_kwargs", self.template_values))
        characters += len(as_text("tools", [tool.definition for tool in self.tools]))
        object.__setattr__(self, "characters", characters)
        object.__setattr__(self, "messages", _without_metadata(self.messages))

    @property
    def callable_tools(self) -> list[Tool]:
        choice = self.tool_choice
        tools = () if choice.mode == "none" else self.tools
        allowed = choice.among if choice.name is None else {choice.name}
        return [tool for tool in tools if allowed is None or tool.name in allowed]

    @property
    def continues_a_reply(self) -> bool:
        return self.ending == "open" and self.messages[-1].role == "assistant"

    @property
    def enforces_calls(self) -> bool:
        """Whether a grammar holds every call to its schema."""
        is_required = self.tool_choice.mode == "required"
        return is_required or any(tool.strict for tool in self.callable_tools)

    def _check_tools(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequestError("tools", f"may have at most {MAX_TOOLS} entries")
        names: set[str] = set()
        for index, tool in enumerate(self.tools):
            if not TOOL_NAME.fullmatch(tool.name):
                raise InvalidRequestError(
                    f"tools[{index}]",
                    f"its name must be 1 to {MAX_NAME_CHARS} letters, digits or _ - . : /",
                )
            if tool.name in names:
                raise InvalidRequestError(f"tools[{index}]", f"{tool.name} is defined twice")
            names.add(tool.name)
        if self.tool_choice.mode == "required" and not self.callable_tools:
            raise InvalidRequestError("tool_choice", "asks for a tool that is not among the tools")


def images_in(messages: Iterable[Message]) -> list[ImagePart]:
    return [part for message in messages for part in message.parts if isinstance(part, ImagePart)]


def _without_metadata(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Strip clients' metadata from system messages. One that had nothing else is left out."""
    kept = []
    for message in messages:
        if message.role not in ("system", "developer"):
            kept.append(message)
            continue
        parts = [without_metadata(p) if isinstance(p, str) else p for p in message.parts]
        if tuple(parts) == message.parts:
            kept.append(message)
        elif any(parts):
            kept.append(replace(message, content=join_parts(filter(None, parts))))
    return tuple(kept) or (Message("system", ""),)


def thinking_values(effort: str | None) -> dict[str, Any]:
    """Return the template values that stand for a reasoning effort."""
    if effort is None:
        return {}
    return {"enable_thinking": effort != "none", "reasoning_effort": effort}
