"""The HTTP status of each error, and the error in each API's shape."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from moesaic.core.errors import ContextLengthError, InvalidRequestError, UnavailableError
from moesaic.router import errors
from moesaic.text.json_values import to_json

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # as nginx logs it
_TOO_LONG = "context_length_exceeded"
_RETRY_SOON = {"Retry-After": str(errors.OverloadedError.retry_after_s)}
_NO_RETRY = {"X-Should-Retry": "false"}  # OpenAI's and Anthropic's clients would, after any 5xx
_KINDS: tuple[tuple[type[Exception], int, str | None, Mapping[str, str]], ...] = (
    (errors.UnauthenticatedError, 401, "invalid_api_key", {"WWW-Authenticate": "Bearer"}),
    (errors.ForeignPageError, 403, "origin_not_allowed", {}),
    (errors.UploadTimeoutError, 408, "upload_timeout", {"Connection": "close"}),
    (errors.UnknownModelError, 404, "model_not_found", {}),
    (errors.NoAdminKeyError, 404, None, {}),
    (errors.RequestTooLargeError, 413, "request_too_large", {}),
    (ContextLengthError, 400, _TOO_LONG, {}),
    (InvalidRequestError, 400, None, {}),  # after its subclasses
    (errors.OverloadedError, 429, "rate_limit_exceeded", _RETRY_SOON),
    (errors.AbandonedError, 500, "abandoned", _NO_RETRY),
    (UnavailableError, 503, "unavailable", _RETRY_SOON),
    (errors.DeadlineError, 504, "timeout", _NO_RETRY),
    (errors.ClientLeftError, CLIENT_LEFT, None, {}),
)
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Failure(NamedTuple):
    """An error as an HTTP client is told of it, before it takes an API's shape."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    @classmethod
    def of(cls, error: Exception, scope: Scope) -> "Failure":
        """Describe an exception. An unexpected one is logged, and not shown."""
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {scope['method']} {scope['path']}"
            return cls(error.status_code, message, headers=error.headers)
        for kind, status, code, headers in _KINDS:
            if isinstance(error, kind):
                field = getattr(error, "field", "request")
                param = None if field in ("request", "authorization", "origin") else field
                message = str(error)
                if isinstance(error, ContextLengthError):  # clients look for these very words
                    message += f". This model's maximum context length is {error.context} tokens."
                return cls(status, message, param, code, headers)
        logger.error("A request failed", exc_info=error)
        return cls(500, "Internal error. See the server's log.")

    def response(self, shape: "ErrorShape") -> Response:
        return Response(to_json(shape(self)), self.status, self.headers, "application/json")


ErrorShape = Callable[[Failure], dict[str, Any]]


def openai_error(failure: Failure) -> dict[str, Any]:
    status, message, param, code, _ = failure
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error(failure: Failure) -> dict[str, Any]:
    usual = "invalid_request_error" if failure.status < 500 else "api_error"
    kind = _ANTHROPIC_TYPES.get(failure.status, usual)
    message = "prompt is too long. " * (failure.code == _TOO_LONG) + failure.message
    return {"type": "error", "error": {"type": kind, "message": message}}


def shape_for(path: str) -> ErrorShape:
    return anthropic_error if "/v1/messages" in path else openai_error
