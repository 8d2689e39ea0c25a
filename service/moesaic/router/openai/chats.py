"""Reads the messages and tools of /v1/chat/completions."""

from typing import Any, Literal

from moesaic.core.errors import InvalidRequestError
from moesaic.router.chats import (
    Chat,
    ImagePart,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
    join_parts,
    thinking_values,
)
from moesaic.router.json_values import parse_arguments
from moesaic.router.lengths import require_few_messages
from moesaic.router.web.fields import Fields
from moesaic.router.web.options import read_template_values

_HARMLESS_IN_MESSAGE = ("annotations", "cache_control", "provider_specific_fields", "parsed")


def read_chat_prompt(body: Fields, context: int) -> Chat:
    require_few_messages(body.peek("messages", list) or (), context)
    messages = tuple(map(_read_message, body.objects("messages", required=True)))
    values = thinking_values(body.take("reasoning_effort", str)) | read_template_values(body)
    tools = tuple(read_tool(each, "function") for each in body.objects("tools"))
    return Chat(messages, values, tools, read_tool_choice(body, "function"), _read_ending(body))


def read_tool(tool: Fields, under: str | None = None) -> Tool:
    """Chats have the function under a key of its own, and responses do not."""
    tool.choose("type", "function")
    function = tool.nested(under) if under else tool
    read = Tool(
        function.require("name", str),
        function.take("description", str),
        function.take("parameters", dict),
        bool(function.take("strict", bool)),
    )
    for each in (function, tool):
        each.finish(["cache_control", "defer_loading", "output_schema"])
    return read


def read_tool_choice(body: Fields, under: str | None = None) -> ToolChoice:
    parallel = body.take("parallel_tool_calls", bool) is not False
    if not isinstance(body.peek("tool_choice"), dict):
        mode: Any = body.choose("tool_choice", "auto", "none", "required")
        return ToolChoice(mode, None, parallel)
    choice = body.nested("tool_choice")

    def name_in(entry: Fields) -> str:
        return (entry.nested(under) if under else entry).require("name", str)

    if choice.choose("type", "function", "custom", "allowed_tools") != "allowed_tools":
        return ToolChoice("required", name_in(choice), parallel)
    allowed = choice.nested("allowed_tools") if under else choice
    mode = allowed.choose("mode", "auto", "required")
    return ToolChoice(mode, None, parallel, frozenset(map(name_in, allowed.objects("tools"))))


def _read_ending(body: Fields) -> Literal["reply", "closed", "open"]:
    opens_reply = body.take("add_generation_prompt", bool)
    if not body.take("continue_final_message", bool):
        return "closed" if opens_reply is False else "reply"
    if opens_reply:
        raise InvalidRequestError("continue_final_message", "cannot go with add_generation_prompt")
    return "open"


def _read_message(message: Fields) -> Message:
    role, content = message.require("role", str), message.peek("content")
    if isinstance(content, list):
        content = join_parts(map(_read_part, message.objects("content")))
    elif content is None and role in ("assistant", "tool"):
        content = ""
    elif isinstance(content, str):
        content = message.require("content", str)
    else:
        raise InvalidRequestError(message.path("content"), "must be a string or a list of parts")
    newer, older = message.take("reasoning", str), message.take("reasoning_content", str)
    read = Message(
        role,
        content,
        message.take("name", str),
        newer or older or None,
        tuple(map(_read_call, message.objects("tool_calls"))),
        message.take("tool_call_id", str),
    )
    message.finish(_HARMLESS_IN_MESSAGE, {"refusal": [""]})
    return read


def _read_call(call: Fields) -> ToolCall:
    call.choose("type", "function")
    function = call.nested("function")
    read = ToolCall(
        call.take("id", str) or "", function.require("name", str), read_arguments(function)
    )
    function.finish(["parsed_arguments"])
    call.finish(["index", "cache_control"])
    return read


def read_arguments(call: Fields) -> dict[str, Any]:
    if isinstance(call.peek("arguments"), dict):
        return call.require("arguments", dict)
    return parse_arguments(call.take("arguments", str) or "")


def _read_part(part: Fields) -> str | ImagePart:
    if part.choose("type", "text", "image_url", required=True) == "image_url":
        return _read_image(part)
    text = part.require("text", str)
    part.finish(["cache_control"], {"annotations": [[]]})
    return text


def _read_image(part: Fields) -> ImagePart:
    path, value = part.path("image_url"), part.take_any("image_url")
    part.finish(["cache_control", "uuid"])
    image = Fields({"url": value} if isinstance(value, str) else value, path)
    url = image.require("url", str)
    image.finish(["detail", "format"])  # hints; the model's processor sets the size
    return ImagePart(path, url)
