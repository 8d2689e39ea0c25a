"""Where routers, and the small process of each group, run: on the head, or on router nodes."""

import hashlib
import os
import sys
from math import ceil
from typing import Any

import ray

from moesaic.cluster import ray_internals
from moesaic.cluster.serve_actors import CONTROLLER, running_actors
from moesaic.core.errors import StartupError
from moesaic.core.settings import TLS_VARIABLE, Settings
from moesaic.router.api.keys import ADMIN_KEYS_VARIABLE, KEYS_VARIABLE, VLLM_KEY_VARIABLE

ROUTER_RESOURCE = "router"
PRELOAD = "moesaic.cluster.proxy"
_KEYS = KEYS_VARIABLE, VLLM_KEY_VARIABLE, ADMIN_KEYS_VARIABLE
_GUARDS = *_KEYS, TLS_VARIABLE, "RAY_SERVE_ENABLE_HA_PROXY"


def beside_routers(settings: Settings) -> dict[str, Any]:
    """Ray's options for an actor that serves the application but holds no device.

    On a GPU node it would keep that node alive when idle, or go down with ranks not its own.
    """
    if not settings.router_nodes:
        return ray_internals.ON_HEAD
    return {"num_cpus": 0, "resources": {ROUTER_RESOURCE: 0.0001}}


def router_options(settings: Settings) -> dict[str, Any]:
    """Hold each node to its share of the routers, so that they never gather on one.

    Each config has a share of its own, since an update starts its routers beside the old ones.
    """
    options = beside_routers(settings)
    if not settings.router_nodes:
        return options
    config = hashlib.sha256(settings.model_dump_json().encode()).hexdigest()[:16]
    most = ceil(settings.routers / settings.router_nodes)
    share = {ray_internals.on_every_node(f"moesaic-routers-{config}"): 10_000 // most / 10_000}
    return options | {"resources": options["resources"] | share}


def require_proxies_on_router_nodes() -> None:
    if ray.is_initialized() and _ask_the_head(ray_internals.proxy_location) != "EveryNode":
        raise StartupError(
            "router_nodes needs proxy_location: EveryNode, or the only proxy is the head's. "
            "Serve reads that at its first deploy, so run `serve shutdown` before you change it."
        )


def require_the_heads_guards() -> None:
    """Refuse to route on a node that would be more open than the head, or that has no HAProxy."""
    own, heads = _guards(), _ask_the_head(_guards)
    if unlike := [name for name, value in heads.items() if value and value != own[name]]:
        raise StartupError(
            f"A router node differs from the head in {' and '.join(unlike)}. "
            "Start Ray there with the head's environment."
        )


def _guards(_actor: object = None) -> dict[str, str]:
    """A digest of each variable that is set, since keys must not travel."""
    values = {name: os.environ.get(name, "") for name in _GUARDS}
    values["RAY_preload_python_modules"] = PRELOAD * (PRELOAD in sys.modules)
    return {
        name: value and hashlib.sha256(value.encode()).hexdigest() for name, value in values.items()
    }


def _ask_the_head(question: Any) -> Any:
    [controller] = (actor for role, actor in running_actors("").values() if role == CONTROLLER)
    return ray.get(ray_internals.ask(controller, question))
