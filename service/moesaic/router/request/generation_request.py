"""The one request that every API builds. Building it checks all that needs no model."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from moesaic.core.errors import InvalidRequestError
from moesaic.core.sequence import MAX_TOP_LOGPROBS, require_range
from moesaic.router.request.sampling import SamplingOptions
from moesaic.text.chats import Chat, ImagePart
from moesaic.text.json_values import as_text, require_unicode

MAX_REQUEST_BYTES = 16 * 2**20  # by default
MAX_REQUEST_BYTES_WITH_IMAGES = 64 * 2**20
MAX_CHOICES = 128
MAX_SEQUENCES = 1024  # prompts times choices
MAX_STOPS = 32  # strings, and also token ids
MAX_STOP_CHARS = 256
MAX_BAD_WORDS = 4096
MAX_BAD_WORD_CHARS = 128
MAX_ALLOWED_TOKEN_IDS = 2**20
MAX_CONSTRAINT_CHARS = 2**20
MAX_ROUTED_BYTES = 2**30  # of the prompts of all choices
MAX_PROMPT_LOGPROBS = 2**22  # entries, over all choices
MAX_TIMEOUT_S = 7 * 86400

Prompt = str | Chat | tuple[int, ...]


def _require_few(name: str, entries: Sized, most: int) -> None:
    if len(entries) > most:
        raise InvalidRequestError(name, f"may have at most {most} entries")


def _require_short(name: str, texts: Iterable[str], most: int) -> None:
    if not all(1 <= len(text) <= most for text in texts):
        raise InvalidRequestError(name, f"each string must have 1 to {most} characters")


@dataclass(frozen=True, slots=True)
class Constraint:
    """What the answer must match. Exactly one of its four forms is set."""

    field: str  # what the client calls it, for errors
    schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    strict: bool = True  # if not, a schema's keywords that cannot be enforced are ignored
    grammar: str | None = None  # in GBNF or Lark

    def __post_init__(self) -> None:
        forms = [self.schema, self.regex, self.choices, self.grammar]
        if len(as_text(self.field, forms)) > MAX_CONSTRAINT_CHARS:
            raise InvalidRequestError(self.field, f"is over {MAX_CONSTRAINT_CHARS} characters")
        if self.choices == ():
            raise InvalidRequestError(self.field, "must list at least one choice")

    @classmethod
    def any_object(cls, field: str) -> "Constraint":
        return cls(field, schema={"type": "object"})


@dataclass(frozen=True, slots=True)
class TextOptions:
    """How a choice's tokens become its text."""

    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    parses: bool = True  # if not, a chat's reasoning and calls stay in its text

    def __post_init__(self) -> None:
        _require_few("stop", self.stop, MAX_STOPS)
        _require_short("stop", self.stop, MAX_STOP_CHARS)


@dataclass(frozen=True, slots=True)
class Handling:
    """When a request runs, and whose cache it shares. None of it changes the answer."""

    priority: int = 0  # lower runs first
    timeout: float | None = None  # seconds
    cache_salt: str = ""
    request_id: str = ""  # the client's own name for it

    def __post_init__(self) -> None:
        require_range("priority", self.priority, -(2**31), 2**31 - 1)
        if self.timeout is not None:
            require_range("timeout", self.timeout, 0.001, MAX_TIMEOUT_S)

    @property
    def salt(self) -> bytes:
        # A hash of its own kind, or a chosen salt could equal the key of someone's page.
        digest = blake2b(self.cache_salt.encode(), digest_size=16, person=b"cache salt").digest()
        return digest if self.cache_salt else b""


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """A request for `n` choices of each prompt. Choice c of prompt p has the index p * n + c."""

    prompts: tuple[Prompt, ...]
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    n: int = 1
    max_tokens: int | None = None
    # Applies without max_tokens, and is cut to fit the context. None fills the context.
    default_max_tokens: int | None = None
    min_tokens: int = 0
    text: TextOptions = TextOptions()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    constraint: Constraint | None = None
    prompt_logprobs: int | None = None
    echo: bool = False  # like prompt_logprobs, it gives a meaning to a max_tokens of 0
    add_special_tokens: bool = True  # to a text. A chat's template adds its own.
    truncate_prompt_tokens: int | None = None  # -1 keeps as many as fit
    bad_words: tuple[str, ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    thinking_token_budget: int | None = None  # -1 is no limit
    images: tuple[ImagePart, ...] = ()  # for the markers in a text. A chat holds its own.
    min_pixels: int | None = None  # of each image
    max_pixels: int | None = None
    # None returns them if the server keeps them. The prompt's first tokens can be left out.
    return_routed_experts: bool | None = False
    routed_experts_prompt_start: int = 0
    handling: Handling = Handling()
    model: str = ""  # one of its names, or an adapter's

    def __post_init__(self) -> None:
        if not 1 <= self.n <= MAX_CHOICES:
            raise InvalidRequestError("n", f"must be from 1 to {MAX_CHOICES}, got {self.n}")
        if not self.prompts:
            raise InvalidRequestError("prompt", "must not be empty")
        if self.sequences > MAX_SEQUENCES:
            raise InvalidRequestError(
                "prompt", f"the number of prompts times n may be at most {MAX_SEQUENCES}"
            )
        _require_few("stop_token_ids", self.stop_token_ids, MAX_STOPS)
        require_range("prompt_logprobs", self.prompt_logprobs or 0, 0, MAX_TOP_LOGPROBS)
        if (keep := self.truncate_prompt_tokens) is not None and keep < 1 and keep != -1:
            raise InvalidRequestError(
                "truncate_prompt_tokens", f"must be at least 1, or -1 for all that fit, got {keep}"
            )
        if self.bad_words:
            _require_few("bad_words", self.bad_words, MAX_BAD_WORDS)
            _require_short("bad_words", self.bad_words, MAX_BAD_WORD_CHARS)
            require_unicode("bad_words", "".join(self.bad_words))
        if self.allowed_token_ids is not None:
            if not self.allowed_token_ids:
                raise InvalidRequestError("allowed_token_ids", "must not be empty")
            _require_few("allowed_token_ids", self.allowed_token_ids, MAX_ALLOWED_TOKEN_IDS)
        if self.thinking_token_budget is not None:
            require_range("thinking_token_budget", self.thinking_token_budget, -1, 2**31 - 1)
        if self.min_pixels is not None:
            require_range("min_pixels", self.min_pixels, 0, self.max_pixels or 2**31 - 1)
        if self.max_pixels is not None:
            require_range("max_pixels", self.max_pixels, 1, 2**63 - 1)

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.n

    @property
    def restricting_field(self) -> str:
        """The field to blame if a shard cannot restrict the tokens as asked."""
        if self.constraint is not None:
            return self.constraint.field
        if self.bad_words:
            return "bad_words"
        return "allowed_token_ids" if self.allowed_token_ids else "tools"

    @property
    def wants_only_prompt(self) -> bool:
        return self.max_tokens == 0 and (self.echo or self.prompt_logprobs is not None)
