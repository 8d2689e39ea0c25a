"""The invalid requests that have a status of their own."""

from moesaic.core.errors import InvalidRequestError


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
