"""Reads the body of /v1/responses. Nothing is stored, so each request brings its whole history."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

from moesaic.core.errors import InvalidRequestError
from moesaic.router.chats import (
    Chat,
    Content,
    ImagePart,
    Message,
    ToolCall,
    join_parts,
    thinking_values,
)
from moesaic.router.json_values import as_text
from moesaic.router.lengths import require_few_messages
from moesaic.router.openai.chats import read_arguments, read_tool_choice
from moesaic.router.openai.formats import read_format
from moesaic.router.openai.response_replies import ResponseReply
from moesaic.router.openai.response_tools import CUSTOM_ARGUMENT, full_name, read_tools
from moesaic.router.request import GenerationRequest
from moesaic.router.web.calls import Call
from moesaic.router.web.fields import Fields
from moesaic.router.web.options import (
    HARMLESS,
    read_handling,
    read_sampling,
    read_stopping,
    read_template_values,
)

# The reply repeats these, with these defaults.
_REPEATED: dict[str, object] = {
    "instructions": None,
    "max_output_tokens": None,
    "parallel_tool_calls": True,
    "temperature": None,
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_NEUTRAL: dict[str, Sequence[object]] = {
    "background": [False],
    "include": [[], ["reasoning.encrypted_content"]],  # reasoning is returned as plain text
    "top_logprobs": [0],
    "truncation": ["disabled", "auto"],
}
_HARMLESS_IN_ITEM = ("id", "status", "phase", "parsed_arguments", "encrypted_content")
_ITEM_TYPES = (
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
_FIELD_NAMES = {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens"}


def read_response(body: Fields, context: int) -> Call:
    for name in ("previous_response_id", "conversation"):
        if body.peek(name) is not None:
            raise InvalidRequestError(name, "nothing is stored here; send the history as input")
    given = {name: body.peek(name) for name in _REPEATED}
    repeated = _REPEATED | {name: value for name, value in given.items() if value is not None}
    reasoning, text = body.nested("reasoning"), body.nested("text")
    offered = list(read_tools(body))
    chat = Chat(
        _read_input(body, context),
        thinking_values(reasoning.take("effort", str)) | read_template_values(body),
        tuple(each.tool for each in offered),
        read_tool_choice(body),
    )
    request = GenerationRequest(
        prompts=(chat,),
        sampling=read_sampling(body),
        max_tokens=body.take("max_output_tokens", int),
        constraint=read_format(text.nested("format")),
        handling=read_handling(body),
        **read_stopping(body),
    )
    for name, value in given.items():  # the reply repeats them, unread parts too
        as_text(name, value)
    stream = bool(body.take("stream", bool))
    reasoning.finish(["summary", "generate_summary"])
    text.finish(["verbosity"])
    body.finish([*HARMLESS, "stream_options", "client_metadata", "max_tool_calls"], _NEUTRAL)
    return Call(request, stream, partial(ResponseReply, repeated, offered), _FIELD_NAMES)


def _read_input(body: Fields, context: int) -> tuple[Message, ...]:
    instructions = body.take("instructions", str)
    messages = [Message("system", instructions)] if instructions else []
    if isinstance(body.peek("input"), str):
        return (*messages, Message("user", body.require("input", str)))
    if body.peek("input") == [] and not messages:
        raise InvalidRequestError("input", "must not be empty")
    require_few_messages(body.peek("input", list) or (), context)
    for item in body.objects("input", required=True):
        messages.append(_read_item(item))
        item.finish(_HARMLESS_IN_ITEM)
    # A reply is several items, and templates want one message.
    runs = ((role, list(run)) for role, run in groupby(messages, lambda message: message.role))
    return tuple(
        message
        for role, run in runs
        for message in ([_joined(run)] if role in ("assistant", "system") else run)
    )


def _read_item(item: Fields) -> Message:
    match kind := item.choose("type", *_ITEM_TYPES):
        case "function_call" | "custom_tool_call":
            name = full_name(item.take("namespace", str), item.require("name", str))
            arguments = (
                read_arguments(item)
                if kind == "function_call"
                else {CUSTOM_ARGUMENT: item.require("input", str)}
            )
            call = ToolCall(item.require("call_id", str), name, arguments)
            return Message("assistant", "", tool_calls=(call,))
        case "function_call_output" | "custom_tool_call_output":
            return Message(
                "tool", _read_content(item, "output"), tool_call_id=item.require("call_id", str)
            )
        case "reasoning":
            summary, content = item.objects("summary"), item.objects("content")
            texts = (part.require("text", str) for part in content or summary)
            return Message("assistant", "", reasoning="\n".join(texts) or None)
    role = item.choose("role", "user", "assistant", "system", "developer", required=True)
    return Message("system" if role == "developer" else role, _read_content(item, "content"))


def _joined(run: Sequence[Message]) -> Message:
    return Message(
        run[0].role,
        join_parts(part for message in run for part in message.parts if part),
        reasoning="\n".join(message.reasoning for message in run if message.reasoning) or None,
        tool_calls=tuple(call for message in run for call in message.tool_calls),
    )


def _read_content(item: Fields, name: str) -> Content:
    if isinstance(item.peek(name), list):
        return join_parts(map(_read_part, item.objects(name)))
    return item.require(name, str)


def _read_part(part: Fields) -> str | ImagePart:
    read: str | ImagePart
    if part.choose("type", "input_text", "output_text", "input_image") == "input_image":
        read = ImagePart(part.path("image_url"), part.require("image_url", str))
    else:
        read = part.require("text", str)
    part.finish(["annotations", "logprobs", "parsed", "detail"])
    return read
