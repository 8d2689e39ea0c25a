"""The failures that have a status of their own."""

from collections.abc import Sequence

from moesaic.core.errors import InvalidRequestError, MoesaicError


class UnknownModelError(InvalidRequestError):
    """The request names a model that is not served: HTTP 404, or gRPC NOT_FOUND."""

    def __init__(self, asked: str, served: Sequence[str]) -> None:
        names = " or ".join(map(repr, served))
        super().__init__("model", f"{asked[:200]!r} is not served here. The model is {names}")


class UnknownAdapterError(UnknownModelError):
    def __init__(self, field: str, name: str) -> None:
        InvalidRequestError.__init__(self, field, f"the adapter {name[:200]!r} is not loaded")


class RequestTooLargeError(InvalidRequestError):
    """The body is over the size limit: HTTP 413, or gRPC RESOURCE_EXHAUSTED."""

    def __init__(self, limit_bytes: int) -> None:
        super().__init__("request", f"is larger than the limit of {limit_bytes} bytes")


class UnauthenticatedError(InvalidRequestError):
    """The API key is missing or wrong: HTTP 401, or gRPC UNAUTHENTICATED."""

    def __init__(self, kind: str = "API") -> None:
        super().__init__("authorization", f"must be 'Bearer' and a valid {kind} key")


class NoAdminKeyError(MoesaicError):
    """A call would change a server that has no admin key: 404, or UNIMPLEMENTED."""

    def __init__(self) -> None:
        super().__init__("This route needs a server with --admin-key, or MOESAIC_ADMIN_KEYS.")


class ForeignPageError(InvalidRequestError):
    """A web page of an origin that is not allowed sent the request: HTTP 403."""

    def __init__(self) -> None:
        super().__init__("origin", "is not among the server's --allowed-origins")


class UploadTimeoutError(InvalidRequestError):
    """The body arrived too slowly: HTTP 408, or gRPC DEADLINE_EXCEEDED."""

    def __init__(self, silence_s: float, whole_s: float) -> None:
        problem = f"its body paused for {silence_s:g} s, or took over {whole_s:g} s to arrive"
        super().__init__("request", problem)


class ClientLeftError(MoesaicError):
    """The client has disconnected, so nobody is there to get a status."""


class OverloadedError(MoesaicError):
    """The router has no room for the request: HTTP 429, or gRPC RESOURCE_EXHAUSTED."""

    retry_after_s = 1


class QueueFullError(OverloadedError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"The queue is full, at {limit} sequences. Try again soon.")


class UploadsFullError(OverloadedError):
    def __init__(self, budget: int) -> None:
        super().__init__(f"Uploads fill the router's {budget >> 20} MiB for them. Try again soon.")


class DeadlineError(MoesaicError):
    """The request's `timeout` has passed: HTTP 504. gRPC keeps its own deadlines."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"timeout: the reply was not complete after {seconds:g} s")


class AbandonedError(MoesaicError):
    """Too many groups failed under the request: HTTP 500, or gRPC ABORTED.

    Clients should not send it again by themselves.
    """

    def __init__(self, groups: int) -> None:
        super().__init__(
            f"{groups} groups failed while they held this request, so it is not tried again."
        )
