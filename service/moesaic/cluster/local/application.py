"""Deploys and drains a local server's application, from its driver."""

import http.client
import ssl
import threading
import time
from contextlib import closing, suppress

from ray import serve

from moesaic.cluster import ray_internals
from moesaic.cluster.app import bind, with_device
from moesaic.cluster.local.ports import reachable_host
from moesaic.cluster.reservation import require_gpus
from moesaic.cluster.serve_actors import GROUP_DEPLOYMENTS
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.rpc.public_service import SERVICER_FUNCTIONS

NAME = "moesaic"
_POLL_S = 0.05
_DRAIN_POLL_S = 0.25  # only `serve.status` counts replicas, and it is slow


def deploy(settings: Settings, downloaded: threading.Event) -> None:
    """Deploy the application, and return once the server is healthy."""
    require_gpus(with_device(settings))
    # The ranks start while the proxies do.
    wait_for_proxies = ray_internals.start_serve(
        settings.port, settings.grpc_port, SERVICER_FUNCTIONS
    )
    application = bind(settings, local=True)
    if not downloaded.is_set():  # or a proxy's failure would be told only after a long download
        wait_for_proxies()
        downloaded.wait()
    target = serve.RunTarget(application, NAME, external_scaler_enabled=True)  # for `drain`
    serve.run_many([target], wait_for_applications_running=False)
    wait_for_proxies()
    _wait_until_healthy(settings)


def drain(settings: Settings) -> None:
    """Stop the groups and then the routers, which meanwhile answer latecomers with a 503."""
    for name in reversed(GROUP_DEPLOYMENTS[: len(settings.roles)]):  # a prefill needs a decode
        ray_internals.stop_replicas(NAME, name)
        while serve.status().applications[NAME].deployments[name].replica_states:
            time.sleep(_DRAIN_POLL_S)
    ray_internals.start_deleting(NAME)
    while ray_internals.status_of(NAME)[0] != "NOT_STARTED":
        time.sleep(_POLL_S)


def _wait_until_healthy(settings: Settings) -> None:
    while True:
        status, message = ray_internals.status_of(NAME)
        if status == "DEPLOY_FAILED":
            raise StartupError(f"The server could not start. {message}")
        if status == "RUNNING" and _is_healthy(settings):
            return
        time.sleep(_POLL_S)


def _is_healthy(settings: Settings) -> bool:
    host, port = reachable_host(settings.host), settings.port
    connection = http.client.HTTPConnection(host, port, timeout=1)
    if settings.ssl_certfile:  # it asks its own server, whose certificate may have any name
        context = ssl._create_unverified_context()
        connection = http.client.HTTPSConnection(host, port, timeout=1, context=context)
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == http.client.OK
    return False
