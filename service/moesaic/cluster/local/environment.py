"""The environment of a private Ray. Ray reads most of it on import, hence a fresh process."""

import fcntl
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from moesaic.cluster.haproxy_config import PUBLIC_HOST_VARIABLE
from moesaic.cluster.local.ports import find_router_ports
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.host.ports import LOOPBACK, hold_port

# Not TMPDIR: the sockets in there have a limit of about 100 characters on their path.
_TMP = "/tmp"
_LEAST_FREE_MIB = 8
_PORTS_TO_TRY = 100
_HELD_PORTS = (
    "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT",
    "RAY_SERVE_FALLBACK_PROXY_GRPC_PORT",
    "RAY_SERVE_HAPROXY_METRICS_PORT",
)
_ON_A_BUSY_MACHINE = {
    # The proxies start while the ranks do. At Ray's 5, they would be killed.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",
    # At Ray's 15, any busy program starves the ranks and the router.
    "RAY_worker_niceness": "0",
}


@contextmanager
def own_folder() -> Iterator[Path]:
    """A temporary folder for Ray's sockets and logs."""
    if shutil.disk_usage(_TMP).free < _LEAST_FREE_MIB * 2**20:
        raise StartupError(f"{_TMP} is full. Ray needs {_LEAST_FREE_MIB} MiB there to start.")
    with tempfile.TemporaryDirectory(prefix="moesaic-", dir=_TMP) as folder, ExitStack() as held:
        held.callback(os.close, lock := os.open(folder, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_SH)  # systemd-tmpfiles removes old files, unless this is held
        yield Path(folder)


@contextmanager
def received_weights_folder(settings: Settings, own: Path) -> Iterator[Path]:
    """A folder for a trainer's weights. No later server would find them, so it goes with this."""
    if settings.received_weights_dir is None:
        yield own
        return
    parent = Path(settings.received_weights_dir).expanduser().absolute()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        made = tempfile.TemporaryDirectory(prefix="moesaic-", dir=parent)
    except OSError as error:
        raise StartupError(f"--received-weights-dir {parent}: {error.strerror}.") from None
    with made as folder:
        yield Path(folder)


@contextmanager
def ray_environment(settings: Settings, folder: Path) -> Iterator[dict[str, str]]:
    """Yield the variables for Ray, and hold its ports until the block ends."""
    # The user's RAY_ variables describe some other cluster. All else stays: tokens and caches.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    with _own_ports(settings) as ports:
        yield inherited | _isolation() | _serving(settings) | _own_paths(folder) | ports


def _isolation() -> dict[str, str]:
    return {
        # Makes the node's address 127.0.0.1. Otherwise Ray routes towards a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        # Whoever reaches Ray's ports can run code, and other users of the machine reach them.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # No DNS query leaves. Torch would ask for the name of 127.0.0.1, and wait for the answer.
        "RES_OPTIONS": "attempts:0",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "no_grpc_proxy": LOOPBACK,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }


def _serving(settings: Settings) -> dict[str, str]:
    return {
        PUBLIC_HOST_VARIABLE: settings.host,
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        # No load balancer stands in front, so there is none to wait for before draining.
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
        **_ON_A_BUSY_MACHINE,
    }


def _own_paths(folder: Path) -> dict[str, str]:
    return {
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(folder / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(folder),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(folder / "state"),
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(folder / "admin"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(folder / "exporter"),
    }


@contextmanager
def _own_ports(settings: Settings) -> Iterator[dict[str, str]]:
    with ExitStack() as held:
        ports = {name: str(held.enter_context(hold_port(LOOPBACK))) for name in _HELD_PORTS}
        # Without this, the fallback proxy cannot bind a held port.
        yield ports | {"SERVE_SOCKET_REUSE_PORT_ENABLED": "1"} | _router_ports(settings)


def _router_ports(settings: Settings) -> dict[str, str]:
    """The routers' port ranges. They need no holding: a router tries the next if one is taken."""
    router_http, router_grpc = find_router_ports(2, settings)
    ports = {
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": router_http,
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": router_http + _PORTS_TO_TRY,
        "RAY_SERVE_DIRECT_INGRESS_MIN_GRPC_PORT": router_grpc,
        "RAY_SERVE_DIRECT_INGRESS_MAX_GRPC_PORT": router_grpc + _PORTS_TO_TRY,
    }
    return {name: str(port) for name, port in ports.items()}
