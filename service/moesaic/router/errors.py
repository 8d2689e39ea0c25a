"""The failures that have a status of their own."""

from moesaic.core.errors import InvalidRequestError, MoesaicError


class UnknownModelError(InvalidRequestError):
    """HTTP 404, or gRPC NOT_FOUND."""

    def __init__(self, asked: str, served: str) -> None:
        super().__init__("model", f"{asked[:200]!r} is not served here. The model is {served!r}")


class RequestTooLargeError(InvalidRequestError):
    """HTTP 413, or gRPC RESOURCE_EXHAUSTED."""

    def __init__(self, limit_bytes: int) -> None:
        super().__init__("request", f"is larger than the limit of {limit_bytes} bytes")


class UnauthenticatedError(InvalidRequestError):
    """HTTP 401, or gRPC UNAUTHENTICATED."""

    def __init__(self) -> None:
        super().__init__("authorization", "must be 'Bearer' and a valid API key")


class OverloadedError(MoesaicError):
    """HTTP 429, or gRPC RESOURCE_EXHAUSTED."""

    retry_after_s = 1

    def __init__(self, limit: int) -> None:
        super().__init__(f"The queue is full, at {limit} sequences. Try again soon.")


class DeadlineError(MoesaicError):
    """HTTP 504, or gRPC DEADLINE_EXCEEDED."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"timeout: the reply was not complete after {seconds:g} s")


class AbandonedError(MoesaicError):
    """HTTP 500, or gRPC ABORTED. Clients should not send it again by themselves."""

    def __init__(self, groups: int) -> None:
        super().__init__(
            f"{groups} groups failed while they held this request, so it is not tried again."
        )
