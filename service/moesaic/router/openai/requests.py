"""Reads the bodies of /v1/chat/completions and /v1/completions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moesaic.core.errors import InvalidRequestError
from moesaic.core.sequence import MAX_TOP_LOGPROBS, require_room
from moesaic.router.lengths import require_few_messages
from moesaic.router.openai.fields import Fields, expect
from moesaic.router.request import (
    MAX_SEQUENCES,
    Chat,
    GenerationRequest,
    ImagePart,
    Message,
    Prompt,
    Scalar,
    join_parts,
)
from moesaic.router.sampling import SamplingOptions

_DEFAULT_COMPLETION_TOKENS = 16
_TOKEN_ID = re.compile(r"-?[0-9]{1,18}")

# These never change the answer.
_HARMLESS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
    "request_id",
)
# Features that we lack, with the values that ask for none of them.
_NEUTRAL: dict[str, Sequence[object]] = {
    "add_generation_prompt": [True],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "min_tokens": [0],
    "modalities": [["text"]],
    "priority": [0],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
}
_NEUTRAL_IN_MESSAGE: dict[str, Sequence[object]] = {"tool_calls": [[]], "reasoning_content": [""]}


@dataclass(frozen=True, slots=True)
class Call:
    """A request, and how its client wants the reply."""

    request: GenerationRequest
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    # What the client called the fields that the router knows by other names.
    field_names: Mapping[str, str] = field(default_factory=dict)


def read_chat(body: Fields, context: int) -> Call:
    messages = body.require("messages", list)
    require_few_messages(messages, context)
    chat = Chat(
        tuple(_read_message(Fields(m, f"messages[{i}]")) for i, m in enumerate(messages)),
        _read_template_values(body.take("chat_template_kwargs", dict) or {}),
    )
    top_logprobs = body.take("top_logprobs", int) or 0
    if not 0 <= top_logprobs <= MAX_TOP_LOGPROBS:
        raise InvalidRequestError("top_logprobs", f"must be from 0 to {MAX_TOP_LOGPROBS}")
    wants_logprobs = body.take("logprobs", bool)
    if top_logprobs and not wants_logprobs:
        raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
    field_names = {"prompt": "messages"}
    max_tokens = body.take("max_tokens", int)
    if (newer := body.take("max_completion_tokens", int)) is not None:
        max_tokens, field_names["max_tokens"] = newer, "max_completion_tokens"
    logprobs = top_logprobs if wants_logprobs else None
    return _read_call(body, (chat,), logprobs, max_tokens, None, field_names)


def read_completion(body: Fields, context: int) -> Call:
    prompts = _read_prompts(body.take_any("prompt"), context)
    default_max_tokens = None if body.is_null("max_tokens") else _DEFAULT_COMPLETION_TOKENS
    max_tokens = body.take("max_tokens", int)
    return _read_call(body, prompts, body.take("logprobs", int), max_tokens, default_max_tokens, {})


def _read_call(
    body: Fields,
    prompts: tuple[Prompt, ...],
    logprobs: int | None,
    max_tokens: int | None,
    default_max_tokens: int | None,
    field_names: Mapping[str, str],
) -> Call:
    n = body.take("n", int)
    request = GenerationRequest(
        prompts=prompts,
        sampling=_read_sampling(body, logprobs),
        n=1 if n is None else n,
        max_tokens=max_tokens,
        default_max_tokens=default_max_tokens,
        stop=_read_stop(body.take_any("stop")),
        stop_token_ids=frozenset(
            _read_token_ids("stop_token_ids", body.take("stop_token_ids", list) or [])
        ),
        ignore_eos=bool(body.take("ignore_eos", bool)),
    )
    options = Fields(body.take("stream_options", dict) or {}, "stream_options")
    include_usage = bool(options.take("include_usage", bool))
    call = Call(
        request,
        stream=bool(body.take("stream", bool)),
        include_usage=include_usage,
        continuous_usage=bool(options.take("continuous_usage_stats", bool)) and include_usage,
        return_token_ids=bool(body.take("return_token_ids", bool)),
        field_names=field_names,
    )
    options.finish(["include_obfuscation"])
    neutral: dict[str, Sequence[object]] = {
        "best_of": sorted({1, request.n}),
        "add_special_tokens": [not isinstance(prompts[0], Chat)],  # a template adds its own
    }
    body.finish(_HARMLESS, _NEUTRAL | neutral)
    return call


def _read_sampling(body: Fields, logprobs: int | None) -> SamplingOptions:
    logit_bias = {}
    for key, bias in (body.take("logit_bias", dict) or {}).items():
        if not _TOKEN_ID.fullmatch(key):
            raise InvalidRequestError("logit_bias", "its keys must be token ids")
        logit_bias[int(key)] = expect("logit_bias", bias, float)
    return SamplingOptions(
        temperature=body.take("temperature", float),
        top_k=body.take("top_k", int),
        top_p=body.take("top_p", float),
        min_p=body.take("min_p", float),
        presence_penalty=body.take("presence_penalty", float),
        frequency_penalty=body.take("frequency_penalty", float),
        repetition_penalty=body.take("repetition_penalty", float),
        logit_bias=logit_bias,
        seed=body.take("seed", int),
        logprobs=logprobs,
    )


def _read_stop(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    stops = value if isinstance(value, list) else [value]
    if not all(isinstance(stop, str) for stop in stops):
        raise InvalidRequestError("stop", "must be a string or a list of strings")
    return tuple(filter(None, stops))


def _read_prompts(value: Any, context: int) -> tuple[Prompt, ...]:
    if value is None:
        raise InvalidRequestError("prompt", "is required")
    is_batch = isinstance(value, list) and bool(value) and isinstance(value[0], str | list)
    prompts = value if is_batch else [value]
    if len(prompts) > MAX_SEQUENCES:
        raise InvalidRequestError("prompt", f"may list at most {MAX_SEQUENCES} prompts")
    return tuple(_read_prompt(prompt, context) for prompt in prompts)


def _read_prompt(value: Any, context: int) -> Prompt:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        require_room(len(value), context)
    return _read_token_ids("prompt", value)


def _read_token_ids(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        either = "a string, a list of token ids, or a list of either"
        raise InvalidRequestError(name, f"must be {either if name == 'prompt' else 'token ids'}")
    return tuple(value)


def _read_template_values(values: Mapping[str, Any]) -> dict[str, Scalar]:
    if any(isinstance(value, list | dict) for value in values.values()):
        raise InvalidRequestError(
            "chat_template_kwargs", "its values must be strings, numbers, true or false"
        )
    return {name: value for name, value in values.items() if value is not None}


def _read_message(message: Fields) -> Message:
    role = message.require("role", str)
    path, content = message.path("content"), message.take_any("content")
    name = message.take("name", str)
    message.finish(
        ["annotations", "cache_control", "provider_specific_fields"], _NEUTRAL_IN_MESSAGE
    )
    if content is None and role == "assistant":
        content = ""
    elif isinstance(content, list):
        content = join_parts(_read_part(Fields(p, f"{path}[{i}]")) for i, p in enumerate(content))
    elif not isinstance(content, str):
        raise InvalidRequestError(path, "must be a string or a list of parts")
    return Message(role, content, name)


def _read_part(part: Fields) -> str | ImagePart:
    if (kind := part.require("type", str)) == "image_url":
        return _read_image(part)
    if kind != "text":
        raise InvalidRequestError(part.path("type"), "must be text or image_url")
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
