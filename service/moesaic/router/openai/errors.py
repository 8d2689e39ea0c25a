"""Errors in OpenAI's shape."""

import logging

from moesaic.core.errors import InvalidRequestError, UnavailableError
from moesaic.router.errors import RequestTooLargeError, UnauthenticatedError, UnknownModelError
from moesaic.router.openai.replies import to_json

logger = logging.getLogger(__name__)


def describe_error(error: Exception) -> tuple[int, str]:
    """Return the HTTP status and the JSON body. An unexpected error is logged, and not shown."""
    if isinstance(error, UnauthenticatedError):
        return 401, error_body(401, str(error), code="invalid_api_key")
    if isinstance(error, UnknownModelError):
        return 404, error_body(404, str(error), error.field, "model_not_found")
    if isinstance(error, RequestTooLargeError):
        return 413, error_body(413, str(error), code="request_too_large")
    if isinstance(error, InvalidRequestError):
        return 400, error_body(400, str(error), None if error.field == "request" else error.field)
    if isinstance(error, UnavailableError):
        return 503, error_body(503, str(error), code="unavailable")
    logger.error("A request failed", exc_info=error)
    return 500, error_body(500, "Internal error. See the server's log.")


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> str:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return to_json({"error": {"message": message, "type": kind, "param": param, "code": code}})
