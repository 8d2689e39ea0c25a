"""The requests that every API builds for a pooling model. Building one checks it."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, Literal

from moesaic.core.errors import InvalidRequestError
from moesaic.router.request.generation_request import Handling, Prompt

MAX_INPUTS = 16384
MAX_INPUT_TOKENS = 2**24  # of a request. Its size is no bound, as a query joins every document.


@dataclass(frozen=True, slots=True)
class Truncation:
    """How a long input is cut. Without `tokens` it is refused."""

    tokens: int | None = None  # -1 is the context
    side: Literal["right", "left"] = "right"  # that loses tokens

    def __post_init__(self) -> None:
        if self.tokens is not None and self.tokens < 1 and self.tokens != -1:
            raise InvalidRequestError(
                "truncate_prompt_tokens",
                f"must be at least 1, or -1 for all that fit, got {self.tokens}",
            )

    def within(self, context: int) -> int | None:
        if self.tokens is not None and self.tokens > context:
            raise InvalidRequestError(
                "truncate_prompt_tokens",
                f"may be at most the context, {context}, got {self.tokens}",
            )
        return context if self.tokens == -1 else self.tokens


@dataclass(frozen=True, slots=True)
class EmbeddingRequest:
    """A request for each input's vector: its embedding, or a classifier's score of each label."""

    inputs: tuple[Prompt, ...]
    dimensions: int | None = None
    normalize: bool | None = None  # or for a classifier, whether logits become scores
    prompt_name: str | None = None  # one of the checkpoint's prompts, to put before each text
    add_special_tokens: bool = True  # to texts
    wraps_chats: bool = False  # in the same tokens, besides their template's
    truncation: Truncation = Truncation()
    handling: Handling = field(default_factory=Handling)
    model: str = ""

    def __post_init__(self) -> None:
        require_some("input", self.inputs)
        if self.prompt_name is not None and not all(isinstance(each, str) for each in self.inputs):
            raise InvalidRequestError("prompt_name", "is only for texts, not token ids or chats")


@dataclass(frozen=True, slots=True)
class ScoringRequest:
    """A request for each document's score, against the one query or against its own."""

    queries: tuple[str, ...]
    documents: tuple[str, ...]
    use_activation: bool | None = None
    prompt_name: str | None = None
    instruction: str | None = None  # a prompt of the client's own
    template_values: Mapping[str, Any] = field(default_factory=dict)
    max_tokens_per_query: int = 0  # 0 is no limit
    max_tokens_per_doc: int = 0
    truncation: Truncation = Truncation()
    handling: Handling = field(default_factory=Handling)
    model: str = ""

    def __post_init__(self) -> None:
        require_some("queries", self.queries)
        require_some("documents", self.documents)
        if len(self.queries) not in (1, len(self.documents)):
            raise InvalidRequestError(
                "queries",
                f"must be one, or one for each of the {len(self.documents)} documents, "
                f"got {len(self.queries)}",
            )
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            if getattr(self, name) < 0:
                raise InvalidRequestError(name, "must not be negative")
        if self.instruction is not None and self.prompt_name is not None:
            raise InvalidRequestError("instruction", "cannot go with prompt_name")


def require_some(name: str, entries: Sized) -> None:
    if not 1 <= len(entries) <= MAX_INPUTS:
        raise InvalidRequestError(name, f"must have 1 to {MAX_INPUTS} entries, got {len(entries)}")
