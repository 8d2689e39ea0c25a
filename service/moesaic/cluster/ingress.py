"""The router as a Serve deployment: HTTP through its ASGI app, gRPC through its methods."""

from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from moesaic.cluster import events
from moesaic.cluster.discovery import ShardWatcher
from moesaic.core.settings import Settings
from moesaic.router.http import create_app
from moesaic.router.router import Router
from moesaic.rpc.public_service import PublicService
from moesaic.weights.hub import locate_model


@serve.ingress()
class Ingress(PublicService):
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, groups: DeploymentHandle[Any]
    ) -> None:
        events.forward_logs()
        with events.reporting_failure():
            router = Router(settings, locate_model(settings.model, with_weights=False))
        PublicService.__init__(self, router)
        self._http_app = create_app(router)
        self._watcher = ShardWatcher(router, groups)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._http_app
