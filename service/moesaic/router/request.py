"""The one request that every API builds. Building it checks all that needs no model."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field
from itertools import groupby

from moesaic.core.errors import InvalidRequestError
from moesaic.router.sampling import SamplingOptions

MAX_REQUEST_BYTES = 16 * 2**20  # by default
MAX_REQUEST_BYTES_WITH_IMAGES = 64 * 2**20
MAX_CHOICES = 128
MAX_SEQUENCES = 1024  # prompts times choices
MAX_STOPS = 32  # strings, and also token ids
MAX_STOP_CHARS = 256
ROLES = ("system", "developer", "user", "assistant")

Scalar = str | int | float | bool


@dataclass(frozen=True, slots=True)
class ImagePart:
    field: str  # what the client calls it, for errors
    source: bytes | str  # a file, or a URL


Content = str | tuple[str | ImagePart, ...]


def join_parts(parts: Iterable[str | ImagePart]) -> Content:
    """Neighbouring texts become the lines of one, so that no special token can span two."""
    joined: list[str | ImagePart] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += ["\n".join(map(str, run))] if is_text else run
    has_images = any(isinstance(part, ImagePart) for part in joined)
    return tuple(joined) if has_images else "".join(map(str, joined))


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: Content
    name: str | None = None

    @property
    def parts(self) -> tuple[str | ImagePart, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    template_values: Mapping[str, Scalar] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.messages:
            raise InvalidRequestError("messages", "must not be empty")
        for index, message in enumerate(self.messages):
            if message.role not in ROLES:
                raise InvalidRequestError(
                    f"messages[{index}].role", f"must be one of {', '.join(ROLES)}"
                )
            for part in message.parts:
                if isinstance(part, str):
                    _require_unicode(f"messages[{index}].content", part)
            _require_unicode(f"messages[{index}].name", message.name or "")
        for value in self.template_values.values():
            if isinstance(value, str):
                _require_unicode("chat_template_kwargs", value)

    @property
    def images(self) -> list[ImagePart]:
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if isinstance(part, ImagePart)]


Prompt = str | Chat | tuple[int, ...]


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """Choice c of prompt p has the index p * n + c."""

    prompts: tuple[Prompt, ...]
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    n: int = 1
    max_tokens: int | None = None
    # Applies without max_tokens, and is cut to fit the context. None fills the context.
    default_max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.n <= MAX_CHOICES:
            raise InvalidRequestError("n", f"must be from 1 to {MAX_CHOICES}, got {self.n}")
        if not self.prompts:
            raise InvalidRequestError("prompt", "must not be empty")
        if len(self.prompts) * self.n > MAX_SEQUENCES:
            raise InvalidRequestError(
                "prompt", f"the number of prompts times n may be at most {MAX_SEQUENCES}"
            )
        for prompt in self.prompts:
            if isinstance(prompt, str):
                _require_unicode("prompt", prompt)
        _require_few("stop_token_ids", self.stop_token_ids)
        _require_few("stop", self.stop)
        for stop in self.stop:
            _require_unicode("stop", stop)
            if not 1 <= len(stop) <= MAX_STOP_CHARS:
                raise InvalidRequestError(
                    "stop", f"each string must have 1 to {MAX_STOP_CHARS} characters"
                )


def _require_few(name: str, stops: Sized) -> None:
    if len(stops) > MAX_STOPS:
        raise InvalidRequestError(name, f"may have at most {MAX_STOPS} entries")


def _require_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            name, f"has a lone surrogate at character {error.start}"
        ) from None
