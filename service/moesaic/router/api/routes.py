"""The routes that take a body, and the description of all routes."""

from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from moesaic.router.api.adapter import Json
from moesaic.router.api.admin import ACTIONS
from moesaic.router.api.anthropic.requests import (
    CountRequest,
    MessageRequest,
    count_tokens,
    read_message,
)
from moesaic.router.api.endpoint import (
    AdminEndpoint,
    GenerationEndpoint,
    PoolingEndpoint,
    QueryEndpoint,
)
from moesaic.router.api.models import Model
from moesaic.router.api.openai.embeddings import (
    ClassifyRequest,
    EmbedChatRequest,
    EmbedTextRequest,
    classify,
    embed,
)
from moesaic.router.api.openai.requests import (
    ChatRequest,
    CompletionRequest,
    read_chat,
    read_completion,
)
from moesaic.router.api.openai.response_requests import ResponseRequest, read_response
from moesaic.router.api.openai.tokens import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeTextRequest,
    detokenize,
    tokenize,
)
from moesaic.router.api.openapi import describe_routes
from moesaic.router.api.scores import RerankRequest, ScoreRequest, rerank, score
from moesaic.router.errors import NoAdminKeyError
from moesaic.router.router import Router

# For each path: its endpoint, what reads its body, and the models that this uses.
_POSTS: dict[str, tuple[Any, Any, Sequence[type[Model]]]] = {
    "/v1/chat/completions": (GenerationEndpoint, read_chat, [ChatRequest]),
    "/v1/completions": (GenerationEndpoint, read_completion, [CompletionRequest]),
    "/v1/responses": (GenerationEndpoint, read_response, [ResponseRequest]),
    "/v1/messages": (GenerationEndpoint, read_message, [MessageRequest]),
    "/v1/messages/count_tokens": (QueryEndpoint, count_tokens, [CountRequest]),
    "/tokenize": (QueryEndpoint, tokenize, [TokenizeTextRequest, TokenizeChatRequest]),
    "/detokenize": (QueryEndpoint, detokenize, [DetokenizeRequest]),
    "/v1/embeddings": (PoolingEndpoint, embed, [EmbedTextRequest, EmbedChatRequest]),
    "/classify": (PoolingEndpoint, classify, [ClassifyRequest, EmbedChatRequest]),
    **dict.fromkeys(("/v1/score", "/score"), (PoolingEndpoint, score, [ScoreRequest])),
    **dict.fromkeys(
        ("/v1/rerank", "/v2/rerank", "/rerank"), (PoolingEndpoint, rerank, [RerankRequest])
    ),
}


def post_routes(router: Router) -> list[Route]:
    return [
        Route(path, endpoint(router, read), methods=["POST"])
        for path, (endpoint, read, _) in _POSTS.items()
    ]


def admin_routes(router: Router) -> list[Route]:
    return [
        Route(action.path, AdminEndpoint(router, action), methods=[action.method])
        for action in (ACTIONS if router.keys.has_admin else ())
    ]


def absent_routes(router: Router) -> list[Route]:
    """Where the admin routes would be without a key, a 404 says why."""

    async def refuse(request: Request) -> Response:
        raise NoAdminKeyError

    actions = () if router.keys.has_admin else ACTIONS
    return [Route(action.path, refuse, methods=[action.method]) for action in actions]


def describe(routes: Sequence[Route]) -> Json:
    bodies = {path: models for path, (*_, models) in _POSTS.items()}
    served = {route.path for route in routes}
    bodies |= {each.path: [each.fields] for each in ACTIONS if each.path in served}
    return describe_routes(routes, bodies)
