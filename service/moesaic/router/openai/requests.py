"""Reads the bodies of /v1/chat/completions and /v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from moesaic.core.errors import InvalidRequestError
from moesaic.core.sequence import MAX_TOP_LOGPROBS, require_room
from moesaic.router.openai.chats import read_chat_prompt
from moesaic.router.openai.formats import read_constraint
from moesaic.router.openai.replies import ChatReply, CompletionReply, Wishes
from moesaic.router.request import MAX_SEQUENCES, GenerationRequest, Prompt
from moesaic.router.web.calls import Call
from moesaic.router.web.fields import Fields, expect
from moesaic.router.web.options import (
    HARMLESS,
    read_handling,
    read_sampling,
    read_stopping,
    read_token_ids,
)

_DEFAULT_COMPLETION_TOKENS = 16

# Features that we lack, with the values that ask for none of them.
_NEUTRAL: dict[str, Sequence[object]] = {
    "add_special_tokens": [False],  # a chat's template adds its own
    "chat_template_kwargs": [{}],
    "bad_words": [[]],
    "documents": [[]],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "length_penalty": [1],
    "mm_processor_kwargs": [{}],
    "return_tokens_as_token_ids": [False],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "spaces_between_special_tokens": [True],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
}


def read_chat(body: Fields, context: int) -> Call:
    chat = read_chat_prompt(body, context)
    top_logprobs = body.take("top_logprobs", int) or 0
    if not 0 <= top_logprobs <= MAX_TOP_LOGPROBS:
        raise InvalidRequestError("top_logprobs", f"must be from 0 to {MAX_TOP_LOGPROBS}")
    wants_logprobs = body.take("logprobs", bool)
    if top_logprobs and not wants_logprobs:
        raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
    field_names = {"prompt": "messages"}
    request = _read_request(body, (chat,), top_logprobs if wants_logprobs else None)
    if (newer := body.take("max_completion_tokens", int)) is not None:
        request = replace(request, max_tokens=newer)
        field_names["max_tokens"] = "max_completion_tokens"
    last, echo = chat.messages[-1], ""
    if body.take("echo", bool) and (last.role == "assistant" or chat.ending != "reply"):
        echo = "".join(part for part in last.parts if isinstance(part, str))  # as vLLM does
    with_reasoning = body.take("include_reasoning", bool) is not False
    wishes = _read_wishes(body, request)._replace(opening=echo, with_reasoning=with_reasoning)
    return Call(request, wishes.stream, partial(ChatReply, wishes), field_names)


def read_completion(body: Fields, context: int) -> Call:
    default_max_tokens = None if body.is_null("max_tokens") else _DEFAULT_COMPLETION_TOKENS
    prompts, logprobs = _read_prompts(body.take_any("prompt"), context), body.take("logprobs", int)
    request = replace(
        _read_request(body, prompts, logprobs),
        default_max_tokens=default_max_tokens,
        echo=bool(body.take("echo", bool)),
        add_special_tokens=body.take("add_special_tokens", bool) is not False,
    )
    wishes, field_names = _read_wishes(body, request), {}
    if request.echo and logprobs is not None:
        request = replace(request, prompt_logprobs=max(logprobs, request.prompt_logprobs or 0))
        field_names["prompt_logprobs"] = "logprobs"
    return Call(request, wishes.stream, partial(CompletionReply, wishes), field_names)


def _read_request(
    body: Fields, prompts: tuple[Prompt, ...], logprobs: int | None
) -> GenerationRequest:
    n = body.take("n", int)
    return GenerationRequest(
        prompts=prompts,
        sampling=read_sampling(body, logprobs),
        n=1 if n is None else n,
        max_tokens=body.take("max_tokens", int),
        **read_stopping(body),
        constraint=read_constraint(body),
        prompt_logprobs=body.take("prompt_logprobs", int),
        handling=read_handling(body),
    )


def _read_wishes(body: Fields, request: GenerationRequest) -> Wishes:
    """These are the last fields, so any that is left is refused."""
    options = body.nested("stream_options")
    include_usage = bool(options.take("include_usage", bool))
    wishes = Wishes(
        request,
        stream=bool(body.take("stream", bool)),
        include_usage=include_usage,
        continuous_usage=bool(options.take("continuous_usage_stats", bool)) and include_usage,
        return_token_ids=bool(body.take("return_token_ids", bool)),
    )
    options.finish(["include_obfuscation"])
    body.finish(HARMLESS, _NEUTRAL | {"best_of": sorted({1, request.n})})
    return wishes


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
        return expect("prompt", value, str)
    if isinstance(value, list):
        require_room(len(value), context)
    return read_token_ids("prompt", value)
