"""What every public gRPC method does first, and the status of each error."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import grpc

from moesaic.core.errors import InvalidRequestError, UnavailableError
from moesaic.router.errors import (
    AbandonedError,
    OverloadedError,
    RequestTooLargeError,
    UnauthenticatedError,
    UnknownModelError,
)
from moesaic.router.router import Router
from moesaic.rpc.registration import Malformed

logger = logging.getLogger(__name__)

_MAX_DETAILS_CHARS = 500  # a status travels in a header, and clients refuse long ones
_STATUS_CODES = (  # subclasses first
    (UnauthenticatedError, grpc.StatusCode.UNAUTHENTICATED),
    (UnknownModelError, grpc.StatusCode.NOT_FOUND),
    (RequestTooLargeError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (InvalidRequestError, grpc.StatusCode.INVALID_ARGUMENT),
    (OverloadedError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (AbandonedError, grpc.StatusCode.ABORTED),
    (UnavailableError, grpc.StatusCode.UNAVAILABLE),
)


class StatusContext(Protocol):
    """What Serve's context and gRPC's own have in common."""

    def invocation_metadata(self) -> Iterable[tuple[str, str]]: ...

    def set_code(self, code: grpc.StatusCode) -> None: ...

    def set_details(self, details: str) -> None: ...


@contextmanager
def serving(router: Router, context: StatusContext) -> Iterator[None]:
    """Check the key, and turn the block's error into a status."""
    with _status_of_errors(context):
        metadata = dict(context.invocation_metadata())
        router.keys.check(metadata.get("authorization", ""), metadata.get("x-api-key", ""))
        yield


def admit(router: Router, request: Any) -> int:
    """Return its size."""
    if isinstance(request, Malformed):
        raise InvalidRequestError("request", "is not a valid protobuf message for this method")
    # Serve's own limit is 2 GiB, and has no setting for each application.
    router.check_size(size := request.ByteSize())
    router.check_model(getattr(request, "model", None))
    return int(size)


@contextmanager
def _status_of_errors(context: StatusContext) -> Iterator[None]:
    """Set the status and raise on: Serve can report OK for a stream that only sets one."""
    try:
        yield
    except Exception as error:
        for kind, code in _STATUS_CODES:
            if isinstance(error, kind):
                set_status(context, code, str(error))
                break
        else:
            logger.error("A request failed", exc_info=error)
            set_status(context, grpc.StatusCode.INTERNAL, "Internal error. See the server's log.")
        raise


def set_status(context: StatusContext, code: grpc.StatusCode, details: str) -> None:
    context.set_code(code)
    context.set_details(details[:_MAX_DETAILS_CHARS])
