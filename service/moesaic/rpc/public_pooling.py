"""The public gRPC methods of a pooling model."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from moesaic.router.api.scores import best_first
from moesaic.router.metrics.record import RequestRecord
from moesaic.router.pooling import Pooled, Pooling
from moesaic.router.request.generation_request import Handling, Prompt
from moesaic.router.request.pooling_request import (
    EmbeddingRequest,
    ScoringRequest,
    Truncation,
    require_some,
)
from moesaic.router.router import Router
from moesaic.rpc.calls import StatusContext, admit, serving
from moesaic.rpc.public_requests import decode_prompt, optional
from moesaic.rpc.v1 import inference_pb2 as pb
from moesaic.text.json_values import as_text, parse_object

Decoded = TypeVar("Decoded")


class PoolingService:
    """A part of `PublicService`."""

    def __init__(self, router: Router) -> None:
        self.__router = router

    async def Embed(
        self, request: pb.EmbedRequest, grpc_context: StatusContext
    ) -> pb.EmbedResponse:
        return await self.__vectors("Embed", request, grpc_context, Pooling.embed)

    async def Classify(
        self, request: pb.EmbedRequest, grpc_context: StatusContext
    ) -> pb.EmbedResponse:
        return await self.__vectors("Classify", request, grpc_context, Pooling.classify)

    async def Score(
        self, request: pb.ScoreRequest, grpc_context: StatusContext
    ) -> pb.ScoreResponse:
        decode = partial(_scoring_request, request, lambda: tuple(request.queries))
        pooled = await self.__pooled("Score", request, grpc_context, decode, Pooling.score)
        return pb.ScoreResponse(scores=pooled.values.tolist(), **_head(pooled))

    async def Rerank(
        self, request: pb.RerankRequest, grpc_context: StatusContext
    ) -> pb.RerankResponse:
        decode = partial(_scoring_request, request, lambda: (request.query,))
        pooled = await self.__pooled("Rerank", request, grpc_context, decode, Pooling.score)
        order = best_first(pooled, request.top_n)
        results = [pb.RankedDocument(index=n, score=float(pooled.values[n])) for n in order]
        return pb.RerankResponse(results=results, **_head(pooled))

    async def __vectors(
        self,
        method: str,
        request: pb.EmbedRequest,
        context: StatusContext,
        run: Callable[[Pooling, EmbeddingRequest, RequestRecord], Awaitable[Pooled]],
    ) -> pb.EmbedResponse:
        def decode() -> EmbeddingRequest:
            return _embedding_request(request, self.__router.context)

        pooled = await self.__pooled(method, request, context, decode, run)
        return await self.__router.executors.read(pooled.values.size, partial(_vectors, pooled))

    async def __pooled(
        self,
        method: str,
        request: Any,
        context: StatusContext,
        decode: Callable[[], Decoded],
        run: Callable[[Pooling, Decoded, RequestRecord], Awaitable[Pooled]],
    ) -> Pooled:
        router = self.__router
        with serving(router, context, method) as record, router.metrics.track("grpc"):
            decoded = await router.read(admit(router, request), decode)
            return await run(router.pooling, decoded, record)


def _embedding_request(message: pb.EmbedRequest, context: int) -> EmbeddingRequest:
    require_some("input", message.inputs)

    def prompt(each: pb.Input) -> Prompt:
        return (
            tuple(each.token_ids.ids)
            if each.HasField("token_ids")
            else decode_prompt(each, context)
        )

    return EmbeddingRequest(
        tuple(map(prompt, message.inputs)),
        dimensions=optional(message, "dimensions"),
        normalize=optional(message.options, "use_activation"),
        add_special_tokens=not message.no_special_tokens_added,
        wraps_chats=message.special_tokens_around_chats,
        model=message.model,
        **_common(message.options),
    )


def _scoring_request(
    message: pb.ScoreRequest | pb.RerankRequest, queries: Callable[[], tuple[str, ...]]
) -> ScoringRequest:
    pairs = message.pairs
    as_text(
        name := "template_kwargs_json", values := parse_object(name, pairs.template_kwargs_json)
    )
    return ScoringRequest(
        queries(),
        tuple(message.documents),
        use_activation=optional(message.options, "use_activation"),
        instruction=optional(pairs, "instruction"),
        template_values=values,
        max_tokens_per_query=pairs.max_tokens_per_query,
        max_tokens_per_doc=pairs.max_tokens_per_doc,
        model=message.model,
        **_common(message.options),
    )


def _common(options: pb.PoolingOptions) -> dict[str, Any]:
    tokens = optional(options, "truncate_prompt_tokens")
    return {
        "prompt_name": optional(options, "prompt_name"),
        "truncation": Truncation(tokens, "left" if options.truncate_left else "right"),
        "handling": Handling(priority=options.priority, cache_salt=options.cache_salt),
    }


def _head(pooled: Pooled) -> dict[str, Any]:
    """Return the fields that all replies have."""
    usage = {
        "prompt_tokens": pooled.usage.prompt_tokens,
        "cached_tokens": pooled.usage.cached_tokens,
    }
    return {"id": pooled.id, "usage": usage, "weight_version": pooled.weight_version}


def _vectors(pooled: Pooled) -> pb.EmbedResponse:
    """Floats travel as their own bytes, so a row is parsed in, with no Python float made."""
    response = pb.EmbedResponse(**_head(pooled))
    rows = pooled.values.astype("<f4", copy=False)
    sample = pb.Vector(values=rows[0].tolist()).SerializeToString()
    header = sample[: -rows[0].nbytes]
    for row in rows:
        response.vectors.add().MergeFromString(header + row.tobytes())
    return response
