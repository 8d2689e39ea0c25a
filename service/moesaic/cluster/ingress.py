"""The router as a Serve deployment: HTTP through its ASGI app, gRPC through its methods."""

import asyncio
import gc
from contextlib import suppress
from functools import partial
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from moesaic.checkpoint.hub import locate_model
from moesaic.checkpoint.revision import same_files
from moesaic.cluster import events
from moesaic.cluster.discovery import ShardWatcher
from moesaic.cluster.logs import add_request_ids, forward_logs, hide_refusals
from moesaic.cluster.monitor import monitor_on_cluster
from moesaic.cluster.nodes import require_the_heads_guards
from moesaic.cluster.ray_internals import Replicas, follow, limit_grpc_messages
from moesaic.cluster.shared_ledger import SharedLedger
from moesaic.cluster.timing import drain_s
from moesaic.cluster.tls import named_tls_file
from moesaic.cluster.tls_check import require_tls_in_force
from moesaic.core.errors import UnavailableError
from moesaic.core.settings import Settings
from moesaic.router.api.http import create_app
from moesaic.router.metrics.ledger import REPORT_PERIOD_S, Ledger
from moesaic.router.router import Router
from moesaic.rpc.public_service import PublicService
from moesaic.rpc.uploads import guard_uploads


@serve.ingress()
class Ingress(PublicService):
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, groups: list[DeploymentHandle[Any]], local: bool
    ) -> None:
        forward_logs(settings)
        add_request_ids()
        hide_refusals()
        own = serve.get_replica_context().replica_id
        application = own.deployment_id.app_name
        if not local:
            monitor_on_cluster(settings, application)
        alone = local and settings.routers == 1
        ledger = Ledger() if alone else SharedLedger(application, settings)
        with events.reporting_failure():
            if settings.router_nodes:
                await asyncio.to_thread(require_the_heads_guards)
            if not local and named_tls_file():
                await asyncio.to_thread(require_tls_in_force)
            folder = await asyncio.to_thread(locate_model, settings, with_weights=False)
            with same_files(settings, folder):
                self._router = Router(settings, folder, ledger.record, local=local)
        PublicService.__init__(self, self._router)
        guard_uploads(self._router)
        limit_grpc_messages(self._router.max_request_bytes)  # or one could unpack to 2 GiB
        self._http_app = create_app(self._router)
        self._id, self._drain_s = own.unique_id, drain_s(settings, local=local)
        self._listed = False
        self._ending: asyncio.Task[None] | None = None
        watcher = ShardWatcher(self._router, settings)
        listeners = {
            each.deployment_id: partial(watcher.update, deployment=each.deployment_name)
            for each in groups
        }
        self._feed = follow({**listeners, own.deployment_id: self._on_routers})
        if not local:  # once it is ready it gets traffic, and the routers that it replaces stop
            await watcher.has_own_group.wait()
        self._reporting = asyncio.create_task(self._keep_reporting())
        gc.freeze()  # or every few turns of a long chat would set off a walk over all of Ray

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._http_app

    async def __del__(self) -> None:
        if hasattr(self, "_reporting"):
            await self._router.flush()

    def _on_routers(self, running: Replicas) -> None:
        """Follow Serve's list of routers. Leaving it is the only sign that this one must stop."""
        was_listed, self._listed = self._listed, self._id in running
        if was_listed and not self._listed:
            self._ending = asyncio.create_task(self._end_what_outlasts_the_drain())
        elif self._listed and self._ending is not None:  # it was only being reconfigured
            self._ending.cancel()

    async def _end_what_outlasts_the_drain(self) -> None:
        """Give open requests an error after the drain, before Serve kills the process."""
        await asyncio.sleep(self._drain_s)
        await self._router.close()

    async def _keep_reporting(self) -> None:
        while True:
            await self._report()
            await asyncio.sleep(REPORT_PERIOD_S)

    async def _report(self) -> None:
        with suppress(UnavailableError):
            await self._router.report_metrics()
