"""The Serve application. Its import path is `moesaic.cluster.app:build`."""

from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from moesaic.cluster.group import Group
from moesaic.cluster.ingress import Ingress
from moesaic.cluster.timing import HEALTH_PERIOD_S, STOP_S
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings

GROUP = "Group"
ROUTER = "Router"
# The shards queue what they cannot run yet, so Serve must hold nothing back.
_MAX_OPEN_REQUESTS = 65536


def build(args: Mapping[str, Any] | Settings) -> serve.Application:
    """Bind routers to groups. `args` has the keys of the settings model."""
    settings = with_device(args if isinstance(args, Settings) else Settings.parse(args))
    shared: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": 0},
        "logging_config": {"enable_access_log": False},
        "graceful_shutdown_wait_loop_s": 0.05,
        # Outlasts a group's drain, so that the error for what it aborts reaches the client.
        "graceful_shutdown_timeout_s": STOP_S,
        "max_constructor_retry_count": 3,
    }
    # A group reserves its own ranks. Serve would wait for room without end, and without a word.
    group = serve.deployment(
        Group,
        name=GROUP,
        num_replicas=settings.groups,
        health_check_period_s=HEALTH_PERIOD_S,
        **shared,
    )
    router = serve.deployment(
        Ingress,
        name=ROUTER,
        max_ongoing_requests=_MAX_OPEN_REQUESTS,
        **shared,
    )
    return router.bind(settings, group.bind(settings))


def with_device(settings: Settings) -> Settings:
    """Settle `auto` here, so that what Ray reserves is what the engine uses."""
    if settings.device == "cpu":
        return settings
    has_gpu = ray.cluster_resources().get("GPU", 0) >= 1
    if settings.device == "cuda" and not has_gpu:
        raise StartupError(
            "--device cuda needs an NVIDIA GPU, and none was found. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    return settings.model_copy(update={"device": "cuda" if has_gpu else "cpu"})
