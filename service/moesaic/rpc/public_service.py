"""The public gRPC API, in the form that Ray Serve's gRPC ingress calls.

A deployment inherits from `PublicService`, and Serve is given
`gRPCOptions(grpc_servicer_functions=SERVICER_FUNCTIONS)`. gRPC cancels a call when its client
leaves or its deadline passes, and that cancellation aborts the call's sequences.
"""

import logging
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import grpc
from grpc_health.v1 import health_pb2

from moesaic.core.errors import InvalidRequestError, MoesaicError, UnavailableError
from moesaic.router.errors import RequestTooLargeError, UnauthenticatedError, UnknownModelError
from moesaic.router.request import GenerationRequest
from moesaic.router.router import Router
from moesaic.rpc import public_messages
from moesaic.rpc.registration import SERVICE, Malformed
from moesaic.rpc.v1 import inference_pb2 as pb

logger = logging.getLogger(__name__)

SERVICER_FUNCTIONS: list[str] = [
    "moesaic.rpc.registration.add_inference_service",
    "grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server",
]

_MAX_DETAILS_CHARS = 500  # a status travels in a header, and clients refuse long ones
_STATUS_CODES = (  # subclasses first
    (UnauthenticatedError, grpc.StatusCode.UNAUTHENTICATED),
    (UnknownModelError, grpc.StatusCode.NOT_FOUND),
    (RequestTooLargeError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (InvalidRequestError, grpc.StatusCode.INVALID_ARGUMENT),
    (UnavailableError, grpc.StatusCode.UNAVAILABLE),
)


class StatusContext(Protocol):
    """What Serve's context and gRPC's own have in common."""

    def invocation_metadata(self) -> Iterable[tuple[str, str]]: ...

    def set_code(self, code: grpc.StatusCode) -> None: ...

    def set_details(self, details: str) -> None: ...


class PublicService:
    """Serve passes the context only to a parameter that is named `grpc_context`."""

    def __init__(self, router: Router) -> None:
        self.__router = router

    async def Generate(
        self, request: pb.GenerateRequest, grpc_context: StatusContext
    ) -> pb.GenerateResponse:
        router = self.__router
        with self.__serving(grpc_context), router.metrics.track("grpc") as log:
            async with router.generate(await self.__read(request), log) as generation:
                choices = await generation.whole()
                return public_messages.encode_response(generation, choices, router.vocabulary)

    async def GenerateStream(
        self, request: pb.GenerateRequest, grpc_context: StatusContext
    ) -> AsyncIterator[pb.GenerateResponse]:
        router = self.__router
        with self.__serving(grpc_context), router.metrics.track("grpc") as log:
            async with router.generate(await self.__read(request), log) as generation:
                while deltas := await generation.next_deltas():
                    yield public_messages.encode_response(generation, deltas, router.vocabulary)

    async def Tokenize(
        self, request: pb.TokenizeRequest, grpc_context: StatusContext
    ) -> pb.TokenizeResponse:
        with self.__serving(grpc_context):
            self.__admit(request)
            decode = partial(public_messages.decode_prompt, request)
            prompt = await self.__router.lanes.read(request.ByteSize(), decode)
            [encoded] = await self.__router.tokenize([prompt])
            return pb.TokenizeResponse(token_ids=encoded.ids)

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, grpc_context: StatusContext
    ) -> pb.GetModelInfoResponse:
        with self.__serving(grpc_context):
            self.__admit(request)
            info = self.__router.info
            return pb.GetModelInfoResponse(
                model=self.__router.model_name,
                architecture=info.architecture,
                vocab_size=info.vocab_size,
                max_model_len=info.max_model_len,
                eos_token_ids=info.eos_token_ids,
                dtype=info.dtype,
            )

    async def Check(
        self, request: health_pb2.HealthCheckRequest, grpc_context: StatusContext
    ) -> health_pb2.HealthCheckResponse:
        if request.service not in ("", SERVICE.full_name):
            _set_status(grpc_context, grpc.StatusCode.NOT_FOUND, "service: no such service")
            raise MoesaicError("no such service")
        status = "SERVING" if self.__router.ready else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)

    async def Watch(
        self, request: health_pb2.HealthCheckRequest, grpc_context: StatusContext
    ) -> AsyncIterator[health_pb2.HealthCheckResponse]:
        """The health protocol tells clients to stop watching when they get UNIMPLEMENTED."""
        _set_status(grpc_context, grpc.StatusCode.UNIMPLEMENTED, "Use Check.")
        raise MoesaicError("grpc.health.v1.Health/Watch is not implemented")
        yield  # makes this a stream

    @contextmanager
    def __serving(self, context: StatusContext) -> Iterator[None]:
        with _status_of_errors(context):
            self.__router.keys.check(dict(context.invocation_metadata()).get("authorization", ""))
            yield

    async def __read(self, request: pb.GenerateRequest) -> GenerationRequest:
        self.__admit(request)
        decode = partial(public_messages.decode_request, request, self.__router.context)
        return await self.__router.lanes.read(request.ByteSize(), decode)

    def __admit(
        self, request: pb.GenerateRequest | pb.TokenizeRequest | pb.GetModelInfoRequest | Malformed
    ) -> None:
        if isinstance(request, Malformed):
            raise InvalidRequestError("request", "is not a valid protobuf message for this method")
        # Serve's own limit is 2 GiB, and has no setting for each application.
        self.__router.check_size(request.ByteSize())
        self.__router.check_model(request.model)


@contextmanager
def _status_of_errors(context: StatusContext) -> Iterator[None]:
    """Set the status and raise on: Serve can report OK for a stream that only sets one."""
    try:
        yield
    except Exception as error:
        for kind, code in _STATUS_CODES:
            if isinstance(error, kind):
                _set_status(context, code, str(error))
                break
        else:
            logger.error("A request failed", exc_info=error)
            _set_status(context, grpc.StatusCode.INTERNAL, "Internal error. See the server's log.")
        raise


def _set_status(context: StatusContext, code: grpc.StatusCode, details: str) -> None:
    context.set_code(code)
    context.set_details(details[:_MAX_DETAILS_CHARS])
