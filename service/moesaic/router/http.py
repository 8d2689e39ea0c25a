"""The HTTP application: OpenAI's routes, health and metrics."""

import time
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from moesaic.core.errors import MoesaicError
from moesaic.router.errors import UnauthenticatedError
from moesaic.router.keys import ApiKeys
from moesaic.router.openai.endpoint import GenerationEndpoint
from moesaic.router.openai.errors import describe_error, error_body
from moesaic.router.openai.replies import ChatReply, CompletionReply
from moesaic.router.openai.requests import read_chat, read_completion
from moesaic.router.router import Router

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def create_app(router: Router) -> Starlette:
    created = int(time.time())

    def model_card() -> dict[str, Any]:
        return {
            "id": router.model_name,
            "object": "model",
            "created": created,
            "owned_by": "moesaic",
            "max_model_len": router.info.max_model_len if router.ready else None,
        }

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [model_card()]})

    async def get_model(request: Request) -> Response:
        router.check_model(request.path_params["name"])
        return JSONResponse(model_card())

    async def health(request: Request) -> Response:
        if router.ready:
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "unavailable"}, 503)

    async def metrics(request: Request) -> Response:
        return Response(await router.render_metrics(), media_type=_METRICS_TYPE)

    chat = GenerationEndpoint(router, read_chat, ChatReply)
    completion = GenerationEndpoint(router, read_completion, CompletionReply)
    return Starlette(
        routes=[
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/v1/completions", completion, methods=["POST"]),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", get_model),
            Route("/health", health),
            Route("/metrics", metrics),
        ],
        middleware=[Middleware(_Gate, router.keys)],
        exception_handlers={HTTPException: _error_response, MoesaicError: _error_response},
    )


class _Gate:
    """Checks the key before any of the body is read."""

    def __init__(self, app: ASGIApp, keys: ApiKeys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != scope.get("root_path", "") + "/health":
            try:
                self._keys.check(Headers(scope=scope).get("authorization", ""))
            except UnauthenticatedError as error:
                status, body = describe_error(error)
                app = Response(body, status, {"WWW-Authenticate": "Bearer"}, "application/json")
        await app(scope, receive, send)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path}"
        status, headers = error.status_code, error.headers
        return Response(error_body(status, message), status, headers, "application/json")
    status, body = describe_error(error)
    return Response(body, status, media_type="application/json")
