"""What is known of one request, for its line in the log and its trace. It holds no user's text."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.exceptions import HTTPException

from moesaic.core.errors import InvalidRequestError, UnavailableError
from moesaic.core.sequence import FinishReason
from moesaic.core.shard import ShardKey
from moesaic.router.errors import ClientLeftError, DeadlineError, OverloadedError

_FAILURES = (
    ("invalid", InvalidRequestError | HTTPException),
    ("overloaded", OverloadedError),
    ("unavailable", UnavailableError),
    ("timeout", DeadlineError),
    ("cancelled", asyncio.CancelledError | GeneratorExit | ClientLeftError),
)
OUTCOMES = ("ok", *(name for name, _ in _FAILURES), "error")


def outcome_of(error: BaseException) -> str:
    return next((name for name, kind in _FAILURES if isinstance(error, kind)), "error")


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int  # each prompt counts once, however many choices it has
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int


class ChoiceRun(NamedTuple):
    """How one choice ran. Times are monotonic, and None if it got no token."""

    prompt_tokens: int
    output_tokens: int
    finish_reason: FinishReason
    queue_seconds: float
    preemptions: int
    first_token_at: float | None
    last_token_at: float | None


class Run(NamedTuple):
    """How a request ran, from its submission to a shard."""

    reply_id: str
    submitted_at: float
    shard: ShardKey  # the last, if it was continued
    continuations: int
    usage: Usage
    choices: list[ChoiceRun]


@dataclass(slots=True)
class RequestRecord:
    """A request's route, status and timings, filled in as it goes."""

    api: str
    route: str | None  # None for a path that we do not have, since that is the client's text
    status: int | str  # HTTP's, or the name of gRPC's
    began: float = field(default_factory=time.monotonic)
    outcome: str = "ok"
    refused_field: str | None = None
    request_id: str = ""  # if the body gives one
    run: Run | None = None

    def fail(self, error: BaseException, status: int | str) -> None:
        self.outcome, self.status = outcome_of(error), status
        if isinstance(error, InvalidRequestError):
            self.refused_field = error.field
