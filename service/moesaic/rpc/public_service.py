"""The public gRPC API, in the form that Ray Serve's gRPC ingress calls.

A deployment inherits from `PublicService`, and Serve is given
`gRPCOptions(grpc_servicer_functions=SERVICER_FUNCTIONS)`. gRPC cancels a call when its client
leaves or its deadline passes, and that cancellation aborts the call's sequences.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import grpc
from grpc_health.v1 import health_pb2

from moesaic.core.errors import MoesaicError
from moesaic.router.reply.generation import Generation
from moesaic.router.router import MAX_TOKENIZED, Router
from moesaic.rpc.admin_service import AdminService
from moesaic.rpc.calls import StatusContext, admit, serving, set_status
from moesaic.rpc.public_pooling import PoolingService
from moesaic.rpc.public_replies import ResponseEncoder
from moesaic.rpc.public_requests import decode_prompt, decode_request
from moesaic.rpc.registration import SERVICE
from moesaic.rpc.v1 import inference_pb2 as pb
from moesaic.rpc.vllm_engine.service import VllmEngineService

SERVICER_FUNCTIONS: list[str] = [
    "moesaic.rpc.registration.add_inference_service",
    "grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server",
]


class PublicService(VllmEngineService, AdminService, PoolingService):
    """The methods of the public gRPC API, and of the health service.

    Serve passes the context only to a parameter that is named `grpc_context`.
    """

    def __init__(self, router: Router) -> None:
        VllmEngineService.__init__(self, router)
        AdminService.__init__(self, router)
        PoolingService.__init__(self, router)
        self.__router = router

    async def Generate(
        self, request: pb.GenerateRequest, grpc_context: StatusContext
    ) -> pb.GenerateResponse:
        async with self.__generating(request, grpc_context, "Generate") as (generation, encoder):
            deltas = await generation.whole()
            return await self.__router.write(generation, deltas, partial(encoder.encode, deltas))

    async def GenerateStream(
        self, request: pb.GenerateRequest, grpc_context: StatusContext
    ) -> AsyncIterator[pb.GenerateResponse]:
        generating = self.__generating(request, grpc_context, "GenerateStream")
        async with generating as (generation, encoder):
            while not generation.finished:
                deltas = await generation.next_deltas()
                yield await self.__router.write(generation, deltas, partial(encoder.encode, deltas))

    async def Tokenize(
        self, request: pb.TokenizeRequest, grpc_context: StatusContext
    ) -> pb.TokenizeResponse:
        with serving(router := self.__router, grpc_context, "Tokenize"):
            prompt = await router.read(
                admit(router, request), partial(decode_prompt, request, MAX_TOKENIZED)
            )
            encoded = await router.tokenize(
                prompt, add_special_tokens=not request.no_special_tokens_added
            )
            return pb.TokenizeResponse(token_ids=encoded.ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, grpc_context: StatusContext
    ) -> pb.DetokenizeResponse:
        with serving(router := self.__router, grpc_context, "Detokenize"):
            admit(router, request)
            return pb.DetokenizeResponse(text=await router.detokenize(request.token_ids))

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, grpc_context: StatusContext
    ) -> pb.GetModelInfoResponse:
        with serving(self.__router, grpc_context, "GetModelInfo"):
            admit(self.__router, request)
            info = self.__router.info
            return pb.GetModelInfoResponse(
                model=self.__router.name_of(request.model),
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
            set_status(grpc_context, grpc.StatusCode.NOT_FOUND, "service: no such service")
            raise MoesaicError("no such service")
        status = "SERVING" if self.__router.ready else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)

    async def Watch(
        self, request: health_pb2.HealthCheckRequest, grpc_context: StatusContext
    ) -> AsyncIterator[health_pb2.HealthCheckResponse]:
        """Answer UNIMPLEMENTED, at which the health protocol has clients stop watching."""
        set_status(grpc_context, grpc.StatusCode.UNIMPLEMENTED, "Use Check.")
        raise MoesaicError("grpc.health.v1.Health/Watch is not implemented")
        yield  # makes this a stream

    @asynccontextmanager
    async def __generating(
        self, request: pb.GenerateRequest, context: StatusContext, method: str
    ) -> AsyncIterator[tuple[Generation, ResponseEncoder]]:
        with (
            serving(router := self.__router, context, method) as record,
            router.metrics.track("grpc"),
        ):
            size = admit(router, request)
            decoded = await router.read(size, partial(decode_request, request, router.context))
            async with router.generate(decoded, record) as generation:
                yield generation, ResponseEncoder(generation, router.vocabulary, echo=request.echo)
