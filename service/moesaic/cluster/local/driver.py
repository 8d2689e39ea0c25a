"""The process that starts Ray and deploys the application: `python -m ... FOLDER SETTINGS`.

The supervisor writes a line to its input for each stage: first "deploy", then "stop".
"""

import http.client
import os
import ssl
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import DEFAULT, patch

import psutil
import ray
from ray import serve
from ray._private.node import Node
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.common import DeploymentID
from ray.serve.context import _get_global_client

from moesaic.cluster import events
from moesaic.cluster.app import GROUP, bind, with_device
from moesaic.cluster.local.ports import LOOPBACK, reachable_host
from moesaic.cluster.local.processes import adopt_orphans
from moesaic.cluster.reservation import require_gpus
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.rpc.public_service import SERVICER_FUNCTIONS

_APP = "moesaic"
_POLL_S = 0.05
_DRAIN_POLL_S = 0.25  # only `serve.status` counts replicas, and see `_client` for its cost
# Ray starts a worker for each CPU that it is told of. These are for Serve's controller and
# its two proxies; routers, groups and ranks add theirs. It is no limit on the cores they use.
_SERVE_WORKERS = 3
_OBJECT_STORE_BYTES = 80 * 2**20  # the least that Ray accepts; nothing is put there


def main(folder: Path, settings: Settings) -> None:
    adopt_orphans()
    deploy, stop = threading.Event(), threading.Event()
    threading.Thread(target=_obey, args=(folder, deploy, stop), daemon=True).start()
    with events.reporting_failure():
        routers = settings.routers + (settings.routers > 1)  # several share an actor for metrics
        _start_ray(folder, _SERVE_WORKERS + routers + settings.groups * (1 + settings.layout.size))
        ray_processes = psutil.Process().children()
        require_gpus(with_device(settings))
        application = bind(settings, local=True)
        serve.start(
            http_options={"host": LOOPBACK, "port": settings.port},  # see serve_patches
            grpc_options={
                "port": settings.grpc_port,
                "grpc_servicer_functions": list(SERVICER_FUNCTIONS),
            },
            logging_config={"enable_access_log": False},
        )
        deploy.wait()
        target = serve.RunTarget(application, _APP, external_scaler_enabled=True)  # for _drain
        serve.run_many([target], wait_for_applications_running=False)
        _wait_until_healthy(settings)
    events.send(events.Event.READY)
    while not stop.wait(1):
        if not all(map(_is_alive, ray_processes)):
            sys.exit("One of Ray's own processes has died.")
    _drain()


def _obey(folder: Path, *stages: threading.Event) -> None:
    for stage in stages:
        if sys.stdin.readline():
            stage.set()
    sys.stdin.read()
    # The input ends only if the supervisor was killed, and so cannot clean up.
    # The janitor takes this process's place, since Ray's threads would end it when Ray dies.
    os.execl(sys.executable, sys.executable, "-P", "-m", "moesaic.cluster.local.janitor", folder)


def _start_ray(folder: Path, workers: int) -> None:
    # Even with include_dashboard=False Ray starts its API server, which asks cloud metadata
    # services where it runs. The two monitors have no work here, and only slow the start.
    with patch.multiple(
        Node, start_api_server=DEFAULT, start_monitor=DEFAULT, start_log_monitor=DEFAULT
    ):
        ray.init(
            address="local",
            num_cpus=workers,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address=LOOPBACK,
            _temp_dir=str(folder),
            _system_config={
                # This also has the workers import Serve together, not each when its turn comes.
                "preload_python_modules": ["moesaic.cluster.local.serve_patches"],
                "enable_metrics_collection": False,
                # Ray would kill the rank when other programs fill the machine's memory.
                "memory_monitor_refresh_ms": 0,
            },
        )


def _client() -> ServeControllerClient:
    """It gives a status cheaply. Each `serve.status` takes about 0.1 s of a core from the ranks."""
    client = _get_global_client()
    assert client is not None
    return client


def _wait_until_healthy(settings: Settings) -> None:
    while True:
        status = _client().get_serve_status(_APP).app_status
        if status.status == "DEPLOY_FAILED":
            raise StartupError(f"The server could not start. {status.message}")
        if status.status == "RUNNING" and _is_healthy(settings):
            return
        time.sleep(_POLL_S)


def _is_healthy(settings: Settings) -> bool:
    address = reachable_host(settings.host), settings.port
    connection = http.client.HTTPConnection(*address, timeout=1)
    if settings.ssl_certfile:  # it asks its own server, whose certificate may have any name
        context = ssl._create_unverified_context()
        connection = http.client.HTTPSConnection(*address, timeout=1, context=context)
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == http.client.OK
    return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def _drain() -> None:
    """The groups go first, so that the router is there to answer latecomers with a 503."""
    controller = _client()._controller
    ray.get(controller.update_deployment_replicas.remote(DeploymentID(GROUP, _APP), 0))
    while serve.status().applications[_APP].deployments[GROUP].replica_states:
        time.sleep(_DRAIN_POLL_S)
    serve.delete(_APP, _blocking=False)
    while _client().get_serve_status(_APP).app_status.status != "NOT_STARTED":
        time.sleep(_POLL_S)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Settings.model_validate_json(sys.argv[2]))
    os._exit(0)  # the supervisor ends Ray, and is quicker about it than Ray's exit handlers
