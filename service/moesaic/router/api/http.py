"""The HTTP application: the APIs' routes, health, metrics and what the server is."""

import asyncio
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from moesaic import __version__
from moesaic.router.api.gate import guarded
from moesaic.router.api.routes import absent_routes, admin_routes, describe, post_routes
from moesaic.router.router import Router

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Where the operator keeps things, and an address that may hold a password.
_PRIVATE_SETTINGS = {
    *("ssl_certfile", "ssl_keyfile", "download_dir", "otlp_traces_endpoint"),
    *("torch_profiler_dir", "received_weights_dir", "lora_modules", "adapters"),
}


def create_app(router: Router) -> ASGIApp:
    created = datetime.now(UTC).replace(microsecond=0)

    def model_card(name: str) -> dict[str, Any]:
        context = router.info.max_model_len if router.ready else None
        return {
            "id": name,
            "object": "model",
            "created": int(created.timestamp()),
            "owned_by": "moesaic",
            "max_model_len": context,
            "parent": router.model_name if name in router.adapters else None,
            # Anthropic's clients ask the same route, and read these.
            "type": "model",
            "display_name": name,
            "created_at": created.isoformat(),
            "lifecycle": "active",
            "max_input_tokens": context,
        }

    async def list_models(request: Request) -> Response:
        """The model that is served, under each of its names, and its adapters."""
        cards = list(map(model_card, [*router.settings.model_names, *router.adapters.all()]))
        return JSONResponse({"object": "list", "data": cards, "has_more": False})

    async def get_model(request: Request) -> Response:
        """The model, by its name."""
        router.check_model(name := request.path_params["name"])
        return JSONResponse(model_card(name or router.model_name))

    async def health(request: Request) -> Response:
        """200 while a shard is ready, else 503."""
        if router.ready:
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "unavailable"}, 503)

    async def metrics(request: Request) -> Response:
        """Prometheus metrics."""
        return Response(await router.render_metrics(), media_type=_METRICS_TYPE)

    async def version(request: Request) -> Response:
        """Moesaic's version."""
        return JSONResponse({"version": __version__})

    async def server_info(request: Request) -> Response:
        """The settings, and what each shard has made of them."""
        numbers = router.metrics.group_numbers
        shards = [
            {"group": numbers.get(key.group), "shard": key.shard, "replica": key.group}
            | asdict(info)
            for key, info in sorted(router.shard_infos.items())
        ]
        settings = router.settings.model_dump(mode="json", exclude=_PRIVATE_SETTINGS)
        update = router.control.weights.source
        digests = {
            "updated_weights": update and update.digest,
            "adapters": {name: each.digest for name, each in router.adapters.all().items()},
        }
        return JSONResponse(
            {"version": __version__, "settings": settings, "shards": shards, **digests}
        )

    async def openapi(request: Request) -> Response:
        """This description."""
        return JSONResponse(await asyncio.to_thread(describe, routes))

    routes = [
        *post_routes(router),
        *admin_routes(router),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/version", version),
        Route("/server_info", server_info),
        Route("/openapi.json", openapi),
    ]
    return guarded(router, [*routes, *absent_routes(router)])
