"""Every use of Ray's private names. Read this file first when Ray's version changes.

Serve is imported only inside functions: it is slow to import, ranks do not need it, and it reads
its variables on import, so `cluster.proxy` must have set them first. Every name that is changed
here must exist, so a Ray that has moved one fails loudly.
"""

import asyncio
from asyncio.subprocess import Process
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import _raylet
from ray._private import node, parameter, state, utils

from moesaic.host.ports import LOOPBACK

ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.0001}}
# How the names of Serve's actors start.
CONTROLLER_NAME = "SERVE_CONTROLLER_ACTOR"
PROXY_NAME = "SERVE_PROXY_ACTOR"
FALLBACK_PROXY_NAME = "SERVE_PROXY_ACTOR-fallback"
REPLICA_NAME = "SERVE_REPLICA::{application}#{deployment}#"

Replicas = Mapping[str, Mapping[str, Any]]  # the metadata of those that run, by id


def _wrap(owner: object, name: str, wrapper: Callable[[Any], Any]) -> None:
    setattr(owner, name, wrapper(getattr(owner, name)))


# Nodes and actors


def on_every_node(name: str) -> str:
    """A resource of which every node has 1, without declaring it."""
    return f"{_raylet.IMPLICIT_RESOURCE_PREFIX}{name}"  # type: ignore[attr-defined]


def usable_cpus() -> float:
    """The CPUs that this process may use, within a container's limit."""
    return utils.get_num_cpus()


def free_resources() -> list[dict[str, float]]:
    """The free resources of each node."""
    return list(state.available_resources_per_node().values())  # type: ignore[no-untyped-call]


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def temp_folder() -> str:
    return str(ray.get_runtime_context().worker.node.get_temp_dir_path())


def place_of(actor: Any) -> tuple[str, int] | None:
    """An actor's node and process id, once it has started. This needs no answer from it."""
    entry = state.state.actor_table(actor._actor_id.hex())
    return (entry["Address"]["NodeID"], entry["Pid"]) if entry.get("State") == "ALIVE" else None


def ask(actor: Any, question: Callable[[Any], Any]) -> Any:
    """Call a function in an actor's process, with the actor as its argument."""
    return actor.__ray_call__.remote(question)


# Inside Serve's actors


def follow(listeners: Mapping[Any, Callable[[Replicas], None]]) -> object:
    """Follow the feed that Serve's own handles follow, so that the controller is never polled.

    Each deployment's listener is called on this event loop, for as long as the result is kept.
    """
    from ray.serve._private.constants import SERVE_NAMESPACE
    from ray.serve._private.long_poll import LongPollClient, LongPollNamespace

    def unpacking(listener: Callable[[Replicas], None]) -> Callable[[Any], None]:
        return lambda targets: listener(
            {each.replica_id.unique_id: each.replica_metadata for each in targets.running_replicas}
        )

    topics: Any = {
        (LongPollNamespace.DEPLOYMENT_TARGETS, deployment): unpacking(listener)
        for deployment, listener in listeners.items()
    }
    return LongPollClient(
        ray.get_actor(CONTROLLER_NAME, namespace=SERVE_NAMESPACE),
        topics,
        call_in_event_loop=asyncio.get_running_loop(),
        client_id=f"moesaic-{ray.get_runtime_context().get_actor_id()}",
    )


def request_id() -> str:
    """The current request's id, which Serve takes from the client or makes. Else empty."""
    from ray.serve.context import _get_serve_request_context

    return _get_serve_request_context().request_id


def limit_grpc_messages(most_bytes: int) -> None:
    """Limit what a replica's gRPC server receives. Serve starts that after the constructor."""
    from ray.serve._private.constants import DEFAULT_GRPC_SERVER_OPTIONS as OPTIONS

    OPTIONS[:] = (dict(OPTIONS) | {"grpc.max_receive_message_length": most_bytes}).items()


def is_loading(actor: object) -> bool:
    """Whether this actor is a replica whose constructor has yet to return."""
    replica = getattr(actor, "_replica_impl", None)
    return replica is not None and not replica._user_callable_initialized


def serves_certificate(actor: object) -> str | None:
    """The `ssl_certfile` of Serve's `http_options`, if this actor is a proxy."""
    return getattr(getattr(actor, "_http_options", None), "ssl_certfile", None)


def proxy_location(controller: Any) -> str:
    return str(controller.proxy_state_manager.get_proxy_location().value)


def keep_serve_on_loopback() -> None:
    from ray.serve._private import default_impl, haproxy, replica

    def on_loopback(add_port: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        return lambda server, address: add_port(server, address.replace("[::]", LOOPBACK))

    _wrap(haproxy, "start_metrics_wsgi_server", lambda start: partial(start, addr=LOOPBACK))
    _wrap(default_impl, "add_grpc_address", on_loopback)
    _wrap(replica, "add_port_to_grpc_server", on_loopback)


def haproxy_api() -> type:
    """Serve's class that runs HAProxy, with public names for what a subclass needs."""
    from ray.serve._private.haproxy import HAProxyApi

    class OpenHAProxyApi(HAProxyApi):
        write_config = HAProxyApi._generate_config_file_internal
        replace_process = HAProxyApi._graceful_reload
        _newest: Process | None = None

        @property
        def process(self) -> Process | None:
            return self._proc

        def live_processes(self) -> list[Process]:
            """With those that are still starting, or finishing their streams."""
            every = {self._proc, self._newest, *self._old_procs}
            return [each for each in every if each is not None and each.returncode is None]

        async def start_process(self) -> None:
            self._proc = await self._start_and_wait_for_haproxy()

        async def _wait_for_hap_availability(self, proc: Process, *args: Any, **named: Any) -> None:
            self._newest = proc
            await super()._wait_for_hap_availability(proc, *args, **named)

    return OpenHAProxyApi


def use_haproxy(api: type, edit_template: Callable[[str], str]) -> None:
    from ray.serve._private import haproxy

    _wrap(haproxy, "HAPROXY_CONFIG_TEMPLATE", edit_template)
    _wrap(haproxy, "HAProxyApi", lambda _: api)


# Inside Serve's controller


class DeploymentView:
    """What the controller knows of a deployment. A target is a config, with its size."""

    def __init__(self, state: Any) -> None:
        self.state, self.target = state, state._target_state
        self.application: str = state._id.app_name
        self.name: str = state._id.name
        self.is_healthy: bool = state.curr_status_info.status == "HEALTHY"

    @property
    def is_ours(self) -> bool:
        info = self.target.info
        return bool(info) and b"moesaic.cluster" in info.replica_config.serialized_deployment_def

    @property
    def is_given_up(self) -> bool:
        return bool(self.state._terminally_failed())

    def give_up_update(self, reason: str) -> None:
        if self.target.rolling_update and not self.is_given_up:
            self.state._replica_failure_count = self.state._failed_to_start_threshold - 1
            self.state._record_replica_failure(reason)

    def missing(self, target: Any, *, with_starting: bool) -> int:
        """How many replicas it lacks. Of those that start, only the target's can count."""
        from ray.serve._private.common import ReplicaState as State

        count = self.state._replicas.count
        present = count(states=[State.RUNNING, State.RECOVERING, State.PENDING_MIGRATION])
        if with_starting:
            present += count(version=target.version, states=[State.STARTING])
        wanted = min(target.target_num_replicas, self.target.target_num_replicas)
        return max(int(wanted - present), 0)

    def start(self, target: Any, count: int) -> list[Any]:
        self.state._target_state, self.state._in_transition = target, True
        try:
            return list(self.state._add_upscale_replicas(count))
        finally:
            self.state._target_state = self.target


def start_more_replicas(more: Callable[[DeploymentView], list[Any]]) -> None:
    """Ask `more` about each deployment, in each round of the controller's loop."""
    from ray.serve._private.deployment_state import DeploymentState

    def extended(scale: Any) -> Any:
        def scale_and_add(state: Any, *args: Any, **named: Any) -> Any:
            starts, stops = scale(state, *args, **named)
            return starts + more(DeploymentView(state)), stops

        return scale_and_add

    _wrap(DeploymentState, "scale_deployment_replicas", extended)


# A local server's driver


def start_private_ray(folder: Path, system_config: dict[str, Any], **options: Any) -> None:
    """`ray.init` on loopback. What it changes in Ray lasts for the life of this process."""
    # Even with include_dashboard=False Ray starts its API server, which asks cloud metadata
    # services where it runs. The two monitors have no work here, and only slow the start.
    for name in ("start_api_server", "start_monitor", "start_log_monitor"):
        _wrap(node.Node, name, lambda _: lambda *_args, **_named: None)
    # The agent's port is fixed by default, and a second server would spend 3 s trying for it.
    _wrap(parameter, "RayParams", lambda params: partial(params, dashboard_agent_listen_port=0))
    ray.init(
        address="local",
        include_dashboard=False,
        _node_ip_address=LOOPBACK,
        _temp_dir=str(folder),
        _system_config=system_config,
        **options,
    )


def start_serve(http_port: int, grpc_port: int, servicers: list[str]) -> Callable[[], object]:
    """`serve.start` on loopback, without its wait for the proxies. Call the result for that."""
    from ray.serve._private.api import _create_controller_and_proxy_refs
    from ray.serve._private.constants import HTTP_PROXY_TIMEOUT
    from ray.serve.config import ControllerOptions

    _, proxies_ready = _create_controller_and_proxy_refs(
        http_options={"host": LOOPBACK, "port": http_port},
        grpc_options={"port": grpc_port, "grpc_servicer_functions": servicers},
        global_logging_config={"enable_access_log": False},
        global_tracing_config=None,
        controller_options=ControllerOptions(),
    )
    return partial(ray.get, proxies_ready, timeout=HTTP_PROXY_TIMEOUT)


def status_of(application: str) -> tuple[str, str]:
    """An application's status and message, without the 0.1 s of CPU that `serve.status` takes."""
    found = _serve_client().get_serve_status(application).app_status
    return found.status, found.message


def stop_replicas(application: str, deployment: str) -> None:
    from ray.serve._private.common import DeploymentID

    scale = _serve_client()._controller.update_deployment_replicas
    ray.get(scale.remote(DeploymentID(deployment, application), 0))


def start_deleting(application: str) -> None:
    from ray import serve

    serve.delete(application, _blocking=False)


def _serve_client() -> Any:
    from ray.serve.context import _get_global_client

    return _get_global_client()
