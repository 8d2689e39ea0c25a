"""What a router asks of a shard, and what it gets back: token ids, never text."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from moesaic.core.errors import ContextLengthError, InvalidRequestError
from moesaic.core.packed_ids import PackedIds

MAX_TOP_LOGPROBS = 20
LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for an impossible token, as JSON has no infinity

LogitBias = tuple[tuple[int, float], ...]  # by token id


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to pick each token. Building one checks it."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: LogitBias = ()
    # The router draws a seed if the client gave none, so a sequence can always be run again.
    seed: int = 0
    # None reports nothing, 0 the sampled token's logprob, and n also the n likeliest tokens.
    logprobs: int | None = None

    def __post_init__(self) -> None:
        require_range("temperature", self.temperature, 0, 100)
        require_range("top_k", self.top_k, 0, 2**31 - 1)
        require_range("top_p", self.top_p, 0, 1)
        require_range("min_p", self.min_p, 0, 1)
        require_range("presence_penalty", self.presence_penalty, -2, 2)
        require_range("frequency_penalty", self.frequency_penalty, -2, 2)
        require_range("repetition_penalty", self.repetition_penalty, 0.01, 100)
        require_range("seed", self.seed, -(2**63), 2**64 - 1)
        require_range("logprobs", self.logprobs or 0, 0, MAX_TOP_LOGPROBS)
        for _, bias in self.logit_bias:
            if not -100 <= bias <= 100:  # a call for each would be felt
                require_range("logit_bias", bias, -100, 100)

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def require_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # also true of NaN
        shown = "NaN" if isinstance(value, float) and math.isnan(value) else value
        raise InvalidRequestError(field, f"must be from {low} to {high}, got {shown}")


class Image(NamedTuple):
    """What the vision tower sees at once, and the run of a prompt's tokens that it stands for."""

    start: int
    rows: int  # of tokens
    columns: int
    digest: bytes = b""  # of its shape and its patches
    # 8-bit values, by token, then by the token's patches, then by channel, row and column.
    patches: bytes = b""

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


class ThinkingBudget(NamedTuple):
    """A limit on reasoning: an output still reasoning at `length` goes on with `closing_ids`."""

    length: int
    opening: str  # without this at its start, it does not reason
    end: str  # once it holds this, it has stopped
    closing_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class TokenRules:
    """What restricts the tokens beside a grammar. A request's sequences share one."""

    allowed_ids: tuple[int, ...] = ()  # empty allows all
    bad_words: tuple[tuple[int, ...], ...] = ()  # the output holds none of these runs
    thinking_budget: ThinkingBudget | None = None


@dataclass(frozen=True, slots=True)
class Lender:
    """A shard that has computed a request's prompts, and how to reach it."""

    address: str
    secret: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class SequenceRequest:
    """One choice of a request. A request with n choices becomes n of these."""

    id: str
    prompt_ids: Sequence[int]
    max_tokens: int
    sampling: SamplingParams = SamplingParams()
    choice: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    # Lengths of the prompt at which later prompts are likely to part from it.
    boundaries: Sequence[int] = ()
    images: Sequence[Image] = ()  # in order
    # What it has produced on an earlier shard. These count towards min_tokens and max_tokens.
    output_ids: Sequence[int] = ()
    has_moved: bool = False  # it has had its wait in a queue
    min_tokens: int = 0  # no stop token is sampled until there are this many
    grammar: str = ""  # in llguidance's Lark
    prompt_logprobs: int | None = None  # as `sampling.logprobs`, for all but the first token
    priority: int = 0  # lower runs first
    cache_salt: bytes = b""  # up to 16 bytes. Only equal salts share a prefix.
    rules: TokenRules | None = None
    adapter: str = ""  # by name
    # If set, it ends with no token, and a vector pooled over the prompt from this position on.
    pooled_from: int | None = None
    experts_from: int | None = None  # if set, it gets its routed experts, from this position on
    hands_over: bool = False  # it stops after one token, and another shard goes on
    lender: Lender | None = None  # the same for all that are submitted together
    lent_tokens: int = 0  # the prefix that the lender has
    # The server's count of aborts as of its last token. One that came since then ends it.
    aborts: int | None = None

    @property
    def is_guided(self) -> bool:
        return bool(self.grammar or self.rules)

    def shares_prompt(self, other: "SequenceRequest") -> bool:
        """Whether both have the very same prompt, as a request's choices do."""
        same = self.prompt_ids is other.prompt_ids and self.images is other.images
        return same and self.cache_salt == other.cache_salt and self.adapter == other.adapter

    def check(self, vocab_size: int, max_model_len: int, *, known_prompt: bool = False) -> None:
        """Raise InvalidRequestError unless a model with these limits can run this."""
        length = len(self.prompt_ids)
        if length == 0:
            raise InvalidRequestError("prompt", "must have at least one token")
        if self.pooled_from is not None:
            require_fitting("input", length, max_model_len)
            require_token_ids("input", self.prompt_ids, vocab_size)
            return
        require_room(length, max_model_len)
        if self.max_tokens < 1:
            raise InvalidRequestError("max_tokens", f"must be at least 1, got {self.max_tokens}")
        if length + self.max_tokens > max_model_len:
            raise ContextLengthError(
                "max_tokens",
                f"{self.max_tokens} after a prompt of {length} tokens "
                f"exceeds the context of {max_model_len}",
                max_model_len,
            )
        if not 0 <= self.min_tokens <= self.max_tokens:
            raise InvalidRequestError(
                "min_tokens", f"must be from 0 to max_tokens, {self.max_tokens} here"
            )
        if len(self.output_ids) >= self.max_tokens:
            raise InvalidRequestError("max_tokens", "is already reached")
        require_token_ids("prompt", () if known_prompt else self.prompt_ids, vocab_size)
        require_token_ids("prompt", self.output_ids, vocab_size)
        require_token_ids("logit_bias", [id_ for id_, _ in self.sampling.logit_bias], vocab_size)

    def check_images(self, max_tokens: int, token_bytes: int) -> None:
        """Raise InvalidRequestError unless a tower with these sizes can encode its images."""
        end = 0
        for image in self.images:
            if not 0 < image.tokens <= max_tokens:
                raise InvalidRequestError(
                    "prompt", f"has an image of {image.tokens} tokens; the limit is {max_tokens}"
                )
            fits = end <= image.start and image.end <= len(self.prompt_ids)
            if not fits or len(image.patches) != image.tokens * token_bytes:
                raise InvalidRequestError("prompt", "has an image that does not fit its tokens")
            end = image.end


def require_room(tokens: int, context: int) -> None:
    if tokens >= context:
        raise ContextLengthError(
            "prompt",
            f"has {tokens} tokens, which leaves no room for output in the context of {context}",
            context,
        )


def require_fitting(field: str, tokens: int, context: int) -> None:
    """An input that is pooled may fill the context."""
    if tokens > context:
        raise ContextLengthError(
            field,
            f"has {tokens} tokens, which exceeds the context of {context}; "
            "shorten it, or set truncate_prompt_tokens to -1",
            context,
        )


def require_token_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    if isinstance(ids, PackedIds) and ids:
        values = np.asarray(ids)
        ids = int(values.min()), int(values.max())
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise InvalidRequestError(
                field, f"token id {extreme} is outside the vocabulary, 0 to {vocab_size - 1}"
            )


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"  # a stop after calls, which only a router can tell
    ABORT = "abort"  # by an administrator. In logs and metrics, also any other early end.


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """Finite logprobs of the model's own distribution, before penalties and temperature."""

    sampled: float
    top: tuple[tuple[int, float], ...]  # (token id, logprob), likeliest first


class SequenceUpdate(NamedTuple):
    """The tokens that one step added to a sequence. A stop token is included."""

    id: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...] = ()  # one a token, if asked for
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    # Of the prompt's next tokens. An update may have these and no token.
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()
    grammar_error: str = ""  # which ends the sequence
    # Each of these is told once, with the next tokens.
    queue_seconds: float = 0.0  # from its arrival at the shard to its first step
    preemptions: int = 0
    vector: bytes = b""  # of float32s, in a pooled sequence's only update
    routed_experts: bytes = b""  # the records that it lacks, up to its last token but one
    lent_tokens: int | None = None  # if it has stopped to be handed over: the prefix on offer

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.grammar_error) or self.lent_tokens is not None
