"""What every public gRPC method does first, and the status of each error."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import grpc

from moesaic.core.errors import InvalidRequestError, UnavailableError
from moesaic.router.errors import (
    AbandonedError,
    NoAdminKeyError,
    OverloadedError,
    RequestTooLargeError,
    UnauthenticatedError,
    UnknownModelError,
    UploadTimeoutError,
)
from moesaic.router.metrics.record import RequestRecord
from moesaic.router.router import Router
from moesaic.rpc.registration import Malformed

logger = logging.getLogger(__name__)

_MAX_DETAILS_CHARS = 500  # a status travels in a header, and clients refuse long ones
_STATUS_CODES = (  # subclasses first
    (UnauthenticatedError, grpc.StatusCode.UNAUTHENTICATED),
    (NoAdminKeyError, grpc.StatusCode.UNIMPLEMENTED),
    (UnknownModelError, grpc.StatusCode.NOT_FOUND),
    (RequestTooLargeError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (UploadTimeoutError, grpc.StatusCode.DEADLINE_EXCEEDED),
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
def serving(
    router: Router, context: StatusContext, method: str, *, admin: bool = False
) -> Iterator[RequestRecord]:
    """Check the key, give the block's error a status, and log the call.

    The error is raised on, since Serve can report OK for a stream that only sets a status.
    """
    record = RequestRecord("grpc", method, grpc.StatusCode.OK.name)
    metadata = dict(context.invocation_metadata())
    try:
        check_key(router, metadata, admin=admin)
        yield record
    except Exception as error:
        code, details = _status_of(error)
        set_status(context, code, details)
        record.fail(error, code.name)
        raise
    except BaseException as error:
        record.fail(error, grpc.StatusCode.CANCELLED.name)
        raise
    finally:
        if router.request_log.is_on:
            router.request_log.add(record, metadata)


def check_key(router: Router, metadata: Mapping[str, str], *, admin: bool = False) -> None:
    check = router.keys.check_admin if admin else router.keys.check
    check(metadata.get("authorization", ""), metadata.get("x-api-key", ""))


def admit(router: Router, request: Any) -> int:
    """Refuse a request that is malformed, too large or for another model. Return its size."""
    if isinstance(request, Malformed):
        raise InvalidRequestError("request", "is not a valid protobuf message for this method")
    # Serve's own limit is 2 GiB, and has no setting for each application.
    router.check_size(size := request.ByteSize())
    router.check_model(getattr(request, "model", None))
    return int(size)


def _status_of(error: Exception) -> tuple[grpc.StatusCode, str]:
    """An error's status code and details. An unexpected one is logged, and not shown."""
    for kind, code in _STATUS_CODES:
        if isinstance(error, kind):
            return code, str(error)
    logger.error("A request failed", exc_info=error)
    return grpc.StatusCode.INTERNAL, "Internal error. See the server's log."


def set_status(context: StatusContext, code: grpc.StatusCode, details: str) -> None:
    context.set_code(code)
    context.set_details(details[:_MAX_DETAILS_CHARS])
