"""Reads the bodies of /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from moesaic.core.errors import InvalidRequestError
from moesaic.router.anthropic.replies import MessageReply
from moesaic.router.chats import (
    Chat,
    Content,
    ImagePart,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
    join_parts,
)
from moesaic.router.lengths import require_few_messages
from moesaic.router.request import Constraint, GenerationRequest, TextOptions
from moesaic.router.router import MAX_TOKENIZED, Router
from moesaic.router.web.calls import Call, Json
from moesaic.router.web.fields import Fields
from moesaic.router.web.options import (
    HARMLESS,
    read_handling,
    read_sampling,
    read_strings,
    read_template_values,
)

_HARMLESS = (*HARMLESS, "cache_control", "context_management")
_HARMLESS_IN_BLOCK = (
    "cache_control",
    "citations",
    "signature",
    "caller",
    "parsed_output",
    "is_error",
)
_TOOL_MODES: dict[str, Any] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_FIELD_NAMES = {"prompt": "messages", "stop": "stop_sequences"}


def read_message(body: Fields, context: int) -> Call:
    chat = _read_chat(body, context)
    if (max_tokens := body.require("max_tokens", int)) < 1:
        raise InvalidRequestError("max_tokens", f"must be at least 1, got {max_tokens}")
    request = GenerationRequest(
        prompts=(chat,),
        sampling=read_sampling(body),
        # Agents ask for tens of thousands whatever the context, and Anthropic cuts that to fit.
        default_max_tokens=max_tokens,
        text=TextOptions(tuple(filter(None, read_strings(body, "stop_sequences")))),
        constraint=_read_constraint(body),
        handling=read_handling(body),
    )
    stream = bool(body.take("stream", bool))
    body.finish(_HARMLESS)
    return Call(request, stream, MessageReply, _FIELD_NAMES)


async def count_tokens(router: Router, body: Fields, size: int) -> Json:
    chat = await router.read(size, partial(_read_chat, body, MAX_TOKENIZED))
    body.finish([*_HARMLESS, "output_config"])
    return {"input_tokens": len((await router.tokenize(chat)).ids)}


def _read_chat(body: Fields, context: int) -> Chat:
    require_few_messages(body.peek("messages", list) or (), context)
    turns = [each for turn in body.objects("messages", required=True) for each in _read_turn(turn)]
    system = _read_content(body, "system") if turns else ""
    thinking = body.nested("thinking")
    thinks = thinking.choose("type", "disabled", "enabled", "adaptive") != "disabled"
    thinking.finish(["budget_tokens", "display"])
    begun = bool(turns) and turns[-1].role == "assistant" and not turns[-1].tool_calls
    return Chat(
        (*[Message("system", system)] * bool(system), *turns),
        {"enable_thinking": thinks} | read_template_values(body),
        tuple(map(_read_tool, body.objects("tools"))),
        _read_tool_choice(body.nested("tool_choice")),
        "open" if begun else "reply",
    )


def _read_turn(turn: Fields) -> Iterator[Message]:
    """Each tool result becomes a message of its own, ahead of the rest."""
    role = turn.choose("role", "user", "assistant", "system", required=True)
    if not isinstance(turn.peek("content"), list):
        yield Message(role, turn.require("content", str))
        turn.finish()
        return
    parts, thoughts, calls, has_results = [], [], [], False
    for block in turn.objects("content"):
        match block.peek("type"):
            case "thinking" if role == "assistant":
                thoughts.append(block.require("thinking", str))
            case "redacted_thinking":
                continue  # only Anthropic can read it
            case "tool_use" if role == "assistant":
                names = block.require("id", str), block.require("name", str)
                calls.append(ToolCall(*names, block.take("input", dict) or {}))
            case "tool_result" if role == "user":
                has_results, id_ = True, block.require("tool_use_id", str)
                yield Message("tool", _read_content(block, "content"), tool_call_id=id_)
            case _:
                parts.append(_read_part(block))
        block.finish(["type", *_HARMLESS_IN_BLOCK])
    turn.finish()
    if parts or not has_results:
        yield Message(role, join_parts(parts), None, "\n".join(thoughts) or None, tuple(calls))


def _read_content(holder: Fields, name: str) -> Content:
    if isinstance(holder.peek(name), list):
        return join_parts(map(_read_part, holder.objects(name)))
    return holder.take(name, str) or ""


def _read_part(block: Fields) -> str | ImagePart:
    read: str | ImagePart
    if (kind := block.choose("type", "text", "image", "document", required=True)) == "text":
        read = block.require("text", str)
    elif kind == "document":
        source = block.nested("source")
        source.choose("type", "text", required=True)
        texts = block.take("title", str), block.take("context", str), source.require("data", str)
        read = "\n".join(filter(None, texts))
    else:
        source = block.nested("source")
        if source.choose("type", "base64", "url") == "url":
            read = ImagePart(source.name, source.require("url", str))
        else:  # the file itself tells its format
            read = ImagePart(source.name, "data:image/*;base64," + source.require("data", str))
        source.finish(["media_type"])
    block.finish(_HARMLESS_IN_BLOCK)
    return read


def _read_tool(tool: Fields) -> Tool:
    tool.choose("type", "custom")
    read = Tool(
        tool.require("name", str),
        tool.take("description", str),
        tool.take("input_schema", dict),
        bool(tool.take("strict", bool)),
    )
    tool.finish(
        ["cache_control", "eager_input_streaming", "input_examples"], {"defer_loading": [False]}
    )
    return read


def _read_tool_choice(choice: Fields) -> ToolChoice:
    kind = choice.choose("type", *_TOOL_MODES)
    name = choice.require("name", str) if kind == "tool" else None
    parallel = not choice.take("disable_parallel_tool_use", bool)
    choice.finish()
    return ToolChoice(_TOOL_MODES[kind], name, parallel)


def _read_constraint(body: Fields) -> Constraint | None:
    config = body.nested("output_config")
    holder, name = (config, "format") if config.peek("format") else (body, "output_format")
    given, wanted = holder.peek(name) is not None, holder.nested(name)
    config.finish(["effort"])
    if not given:
        return None
    wanted.choose("type", "json_schema")
    constraint = Constraint(wanted.path("schema"), wanted.require("schema", dict))
    wanted.finish()
    return constraint
