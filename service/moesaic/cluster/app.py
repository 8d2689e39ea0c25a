"""The Serve application. Its import path is `moesaic.cluster.app:build`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray import serve

from moesaic.checkpoint.drafter import locate_target
from moesaic.checkpoint.hub import locate_model
from moesaic.checkpoint.revision import of_drafter, pin_model
from moesaic.cluster.group import Group
from moesaic.cluster.ingress import Ingress
from moesaic.cluster.nodes import beside_routers, require_proxies_on_router_nodes, router_options
from moesaic.cluster.preflight import check_model
from moesaic.cluster.scaling import replica_options
from moesaic.cluster.serve_actors import GROUP_DEPLOYMENTS
from moesaic.cluster.timing import HEALTH_PERIOD_S, drain_s, stop_s
from moesaic.cluster.tls_check import require_tls_in_force
from moesaic.core.errors import StartupError
from moesaic.core.settings import SERVE_OPTIONS, Settings
from moesaic.router.api.keys import ApiKeys
from moesaic.text.chat_template import given_template

ROUTER = "Router"
# The shards queue what they cannot run yet, so Serve must hold nothing back.
_MAX_OPEN_REQUESTS = 65536


def build(args: Mapping[str, Any]) -> serve.Application:
    """Build the application from settings. An error here leaves a running one as it is."""
    settings = Settings.parse(args)
    for key in sorted(settings.model_fields_set & SERVE_OPTIONS.keys()):
        raise StartupError(f"{key} has no effect among the args. Set it in {SERVE_OPTIONS[key]}.")
    require_tls_in_force()
    if settings.router_nodes:
        require_proxies_on_router_nodes()
    settings, folder = locate_target(settings)
    check_model(settings, folder)
    if not Path(settings.model).expanduser().is_dir():  # a group added later gets this commit too
        settings = settings.model_copy(update={"revision": folder.name})
    if (drafter := of_drafter(settings)) and not Path(drafter.model).expanduser().is_dir():
        commit = locate_model(drafter, with_weights=False).name
        settings = settings.model_copy(update={"speculative_revision": commit})
    if settings.chat_template is not None:
        settings = settings.model_copy(update={"chat_template": given_template(settings)})
    return bind(settings, local=False)


def bind(settings: Settings, *, local: bool) -> serve.Application:
    """Bind routers to groups."""
    settings = with_device(settings)
    settings = settings.model_copy(update={"drain_timeout": drain_s(settings, local=local)})
    # A process that starts later must find the same files.
    settings = pin_model(settings, adapters_change=ApiKeys().has_admin)
    shared: dict[str, Any] = {
        "logging_config": {"enable_access_log": False, "encoding": settings.log_format.upper()},
        "graceful_shutdown_wait_loop_s": 0.05,
        # Outlasts a group's drain, so that the error for what it aborts reaches the client.
        "graceful_shutdown_timeout_s": stop_s(settings, local=local),
        "health_check_period_s": HEALTH_PERIOD_S,
        "max_constructor_retry_count": 3,
    }
    # A group reserves its own ranks. Serve would wait for room without end, and without a word.
    groups = [
        serve.deployment(
            Group,
            name=name,
            ray_actor_options=beside_routers(settings),
            max_surge_percent=own.max_surge_percent,
            **replica_options(own),
            **shared,
        ).bind(own)
        for name, own in zip(GROUP_DEPLOYMENTS, settings.roles, strict=False)
    ]
    # All at once: after a change of model, the old routers soon have no group left.
    router = serve.deployment(
        Ingress,
        name=ROUTER,
        ray_actor_options=router_options(settings),
        num_replicas=settings.routers,
        max_ongoing_requests=_MAX_OPEN_REQUESTS,
        max_surge_percent=100,
        rolling_update_percentage=1.0,
        **shared,
    )
    return router.bind(settings, groups, local)


def with_device(settings: Settings) -> Settings:
    """Settle the device `auto`, so that what Ray reserves is what the engine uses."""
    if settings.device != "auto":
        return settings
    has_gpu = ray.cluster_resources().get("GPU", 0) >= 1
    return settings.model_copy(update={"device": "cuda" if has_gpu else "cpu"})
