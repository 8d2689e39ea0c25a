"""The bodies of /v1/chat/completions and /v1/completions."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from moesaic.core.errors import InvalidRequestError
from moesaic.core.sequence import MAX_TOP_LOGPROBS, require_range, require_room
from moesaic.router.api.adapter import ApiRequest, Json, count_messages
from moesaic.router.api.field_types import Integer, Items, Strings, texts_say, within
from moesaic.router.api.models import Lack, Model
from moesaic.router.api.openai.chats import ChatPrompt
from moesaic.router.api.openai.formats import ChatFormat
from moesaic.router.api.openai.replies import ChatReply, CompletionReply, ReplyOptions
from moesaic.router.api.options import Generating
from moesaic.router.api.unsupported import lacking_with
from moesaic.router.request.generation_request import (
    MAX_CHOICES,
    MAX_SEQUENCES,
    GenerationRequest,
    Prompt,
)

_DEFAULT_COMPLETION_TOKENS = 16
_OWN_NAMES = {"limit": "max_tokens", "stop": "stop", "format": "response_format"}

TopLogprobs = Annotated[Integer | None, within(0, MAX_TOP_LOGPROBS)]


class StreamOptions(Model):
    hints = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(Generating):
    """The fields that chat completions and completions share."""

    n: Annotated[Integer, within(1, MAX_CHOICES)] = 1
    best_of: Integer = 1
    max_tokens: Integer | None = None
    stop: Strings = ()
    response_format: ChatFormat | None = None
    echo: bool = False
    prompt_logprobs: TopLogprobs = None
    return_token_ids: bool = False
    return_routed_experts: bool | None = None
    routed_experts_prompt_start: Integer = 0
    stream_options: StreamOptions | None = None

    def choices(
        self, prompts: tuple[Prompt, ...], logprobs: int | None, **fields: Any
    ) -> GenerationRequest:
        if self.best_of not in (1, self.n):
            problem = "is not supported, except as n; use n, and compare the choices' logprobs"
            raise InvalidRequestError("best_of", problem)
        wanted = (
            self.response_format.constraint("response_format") if self.response_format else None
        )
        own = {"n": self.n, "max_tokens": self.max_tokens, "prompt_logprobs": self.prompt_logprobs}
        experts = self.return_routed_experts  # as in vLLM, a stream has none unasked
        fields["return_routed_experts"] = bool(experts) if self.stream else experts
        fields["routed_experts_prompt_start"] = self.routed_experts_prompt_start
        return self.request(prompts, self.stop, wanted, logprobs, **own | fields)

    def reply_options(self, request: GenerationRequest, **fields: Any) -> ReplyOptions:
        options = self.stream_options
        usage = options is not None and options.include_usage
        continuous = options is not None and options.continuous_usage_stats and usage
        return ReplyOptions(
            request, self.stream, usage, continuous, self.return_token_ids, **fields
        )


class ChatRequest(ChatPrompt, ChoicesRequest):
    """A reply to messages."""

    lacking = lacking_with(prompt="messages", system="a system message", **_OWN_NAMES)

    max_completion_tokens: Integer | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = None
    include_reasoning: bool = True


class CompletionRequest(ChoicesRequest):
    """A continuation of a prompt."""

    lacking = lacking_with(prompt="prompt", system="/v1/chat/completions", **_OWN_NAMES) | {
        "top_logprobs": Lack("give their number as logprobs", 0)
    }

    prompt: Annotated[
        Annotated[str | Items[int] | Items[str | Items[int]], Field(union_mode="left_to_right")],
        texts_say("must be a string, a list of token ids, or a list of either"),
    ]
    logprobs: TopLogprobs = None
    add_special_tokens: bool = True


def read_chat(body: Json, context: int) -> ApiRequest:
    count_messages(body, "messages", context)
    fields = ChatRequest.read(body)
    chat, top = fields.chat(), fields.top_logprobs or 0
    require_range("top_logprobs", top, 0, MAX_TOP_LOGPROBS)
    if top and not fields.logprobs:
        raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
    limits, field_names = fields.chat_limits(), {"prompt": "messages"}
    if fields.max_completion_tokens is not None:
        limits["max_tokens"] = fields.max_completion_tokens
        field_names["max_tokens"] = "max_completion_tokens"
    request = fields.choices((chat,), top if fields.logprobs else None, **limits)
    last, echo = chat.messages[-1], ""
    if fields.echo and (last.role == "assistant" or chat.ending != "reply"):
        echo = "".join(part for part in last.parts if isinstance(part, str))  # as vLLM does
    reply_options = fields.reply_options(
        request, opening=echo, with_reasoning=fields.include_reasoning
    )
    return ApiRequest(request, fields.stream, partial(ChatReply, reply_options), field_names)


def read_completion(body: Json, context: int) -> ApiRequest:
    _measure_prompts(body, context)
    fields = CompletionRequest.read(body)
    unlimited = body.get("max_tokens", 0) is None  # the one null that does not count as absent
    request = fields.choices(
        tuple(each if isinstance(each, str) else tuple(each) for each in _batch(fields.prompt)),
        fields.logprobs,
        default_max_tokens=None if unlimited else _DEFAULT_COMPLETION_TOKENS,
        echo=fields.echo,
        add_special_tokens=fields.add_special_tokens,
    )
    reply_options, field_names = fields.reply_options(request), {}
    if fields.echo and fields.logprobs is not None:
        top = max(fields.logprobs, request.prompt_logprobs or 0)
        request = replace(request, prompt_logprobs=top)
        field_names["prompt_logprobs"] = "logprobs"
    return ApiRequest(request, fields.stream, partial(CompletionReply, reply_options), field_names)


def _measure_prompts(body: Json, context: int) -> None:
    """Refuse what is too long before any entry is read."""
    if len(prompts := _batch(body.get("prompt"))) > MAX_SEQUENCES:
        raise InvalidRequestError("prompt", f"may list at most {MAX_SEQUENCES} prompts")
    for prompt in prompts:
        if isinstance(prompt, list) and body.get("truncate_prompt_tokens") is None:
            require_room(len(prompt), context)


def _batch(prompt: Any) -> list[Any]:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]
