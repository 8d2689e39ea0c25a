"""Converts the public API's requests to the router's values."""

from collections.abc import Sequence
from typing import Any

from moesaic.core.errors import InvalidRequestError
from moesaic.core.sequence import require_room
from moesaic.router.request.generation_request import (
    Constraint,
    GenerationRequest,
    Handling,
    Prompt,
    TextOptions,
)
from moesaic.router.request.lengths import require_few_messages
from moesaic.router.request.sampling import SamplingOptions
from moesaic.router.request.truncation import most_messages
from moesaic.rpc.v1 import inference_pb2 as pb
from moesaic.text.chats import (
    Chat,
    ImagePart,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
    join_parts,
    thinking_values,
)
from moesaic.text.json_values import parse_arguments, parse_object

_ENDINGS: dict[int, Any] = {
    pb.CHAT_ENDING_UNSPECIFIED: "reply",
    pb.CHAT_ENDING_CLOSED: "closed",
    pb.CHAT_ENDING_OPEN: "open",
}
_TOOL_MODES: dict[int, Any] = {
    pb.TOOL_MODE_UNSPECIFIED: "auto",
    pb.TOOL_MODE_NONE: "none",
    pb.TOOL_MODE_REQUIRED: "required",
}


def optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def decode_request(request: pb.GenerateRequest, context: int) -> GenerationRequest:
    keep = optional(request, "truncate_prompt_tokens")
    prompt: Prompt = decode_ids(request.token_ids.ids, keep, context)
    if not request.HasField("token_ids"):
        prompt = decode_prompt(request, most_messages(context, keep))
    # ListFields gives only the fields that are set.
    sampling: dict[str, Any] = {field.name: value for field, value in request.sampling.ListFields()}
    sampling["logit_bias"] = dict(request.sampling.logit_bias)
    sampling["logprobs"] = optional(request, "logprobs")
    stop = tuple(filter(None, request.stop))
    return GenerationRequest(
        prompts=(prompt,),
        sampling=SamplingOptions(**sampling),
        n=request.n if request.HasField("n") else 1,
        max_tokens=optional(request, "max_tokens"),
        min_tokens=request.min_tokens,
        text=TextOptions(stop, request.include_stop_string, not request.keep_special_tokens),
        stop_token_ids=frozenset(request.stop_token_ids),
        ignore_eos=request.ignore_eos,
        constraint=decode_constraint(request),
        prompt_logprobs=optional(request, "prompt_logprobs"),
        echo=request.echo,
        return_routed_experts=request.return_routed_experts,
        routed_experts_prompt_start=request.routed_experts_prompt_start,
        add_special_tokens=not request.no_special_tokens_added,
        truncate_prompt_tokens=keep,
        bad_words=tuple(request.bad_words),
        allowed_token_ids=tuple(request.allowed_token_ids) or None,
        thinking_token_budget=optional(request, "thinking_token_budget"),
        min_pixels=optional(request, "min_pixels"),
        max_pixels=optional(request, "max_pixels"),
        handling=Handling(request.priority, None, request.cache_salt),  # gRPC keeps the deadline
        model=request.model,
    )


def decode_ids(ids: Sequence[int], keep: int | None, context: int) -> tuple[int, ...]:
    """Read no more ids than fit the context, as Python's integers take far more room."""
    if keep is None:
        require_room(len(ids), context)
    return tuple(ids[-context:])


def decode_constraint(message: Any) -> Constraint | None:
    """Read the oneof `constraint`, which VllmEngine has too."""
    match kind := message.WhichOneof("constraint"):
        case None:
            return None
        case "json_object":
            return Constraint.any_object(kind) if message.json_object else None
        case "json_schema":
            return Constraint(kind, parse_object(kind, message.json_schema))
        case "regex":
            return Constraint(kind, regex=message.regex)
        case "grammar":
            return Constraint(kind, grammar=message.grammar)
        case "choices":
            return Constraint(kind, choices=tuple(message.choices.texts))
        case "choice":
            return Constraint(kind, choices=tuple(message.choice.choices))
    raise InvalidRequestError(kind, "is not supported")


def decode_prompt(
    request: pb.GenerateRequest | pb.TokenizeRequest | pb.Input, context: int
) -> Prompt:
    if request.HasField("text"):
        return request.text
    if request.HasField("chat"):
        return _decode_chat(request.chat, context)
    raise InvalidRequestError("prompt", "is required")


def _decode_chat(chat: pb.Chat, context: int) -> Chat:
    require_few_messages(chat.messages, context)
    choice = chat.tool_choice
    if chat.ending not in _ENDINGS or choice.mode not in _TOOL_MODES:
        name = "ending" if chat.ending not in _ENDINGS else "tool_choice.mode"
        raise InvalidRequestError(name, "has a value that this server does not know")
    mode: Any = "required" if choice.name else _TOOL_MODES[choice.mode]
    return Chat(
        tuple(_decode_message(each, f"messages[{n}]") for n, each in enumerate(chat.messages)),
        thinking_values(chat.reasoning_effort or None)
        | parse_object("template_kwargs_json", chat.template_kwargs_json),
        tuple(_decode_tool(each, f"tools[{n}]") for n, each in enumerate(chat.tools)),
        ToolChoice(mode, choice.name or None, not choice.at_most_one_call),
        _ENDINGS[chat.ending],
    )


def _decode_tool(tool: pb.Tool, path: str) -> Tool:
    schema = tool.parameters_json
    parameters = parse_object(f"{path}.parameters_json", schema) if schema else None
    return Tool(tool.name, optional(tool, "description"), parameters, tool.strict)


def _decode_message(message: pb.ChatMessage, path: str) -> Message:
    if message.content and message.parts:
        raise InvalidRequestError(path, "may have content or parts, but not both")
    parts = (_decode_part(part, f"{path}.parts[{n}]") for n, part in enumerate(message.parts))
    calls = (
        ToolCall(call.id, call.name, parse_arguments(call.arguments_json))
        for call in message.tool_calls
    )
    return Message(
        message.role,
        message.content or join_parts(parts),
        message.name or None,
        message.reasoning or None,
        tuple(calls),
        message.tool_call_id or None,
    )


def _decode_part(part: pb.ContentPart, path: str) -> str | ImagePart:
    if (kind := part.WhichOneof("kind")) is None:
        raise InvalidRequestError(path, "must have a text, an image or an image_url")
    return part.text if kind == "text" else ImagePart(f"{path}.{kind}", getattr(part, kind))
