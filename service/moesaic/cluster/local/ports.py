"""Checks the public ports, and finds free ones for Ray's own use."""

import errno
import random
import socket

from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings

LOOPBACK = "127.0.0.1"
ALL_INTERFACES = "0.0.0.0"
# Below the range that the kernel hands out, so that nothing takes one before Ray binds it.
_SIDE_PORTS = range(20000, 30000)


def resolve_host(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise StartupError(f"--host {host} is not an IPv4 address, or a name for one.") from None


def reachable_host(host: str) -> str:
    """The address at which this machine reaches a server that listens on `host`."""
    return LOOPBACK if host == ALL_INTERFACES else host


def require_free_ports(settings: Settings) -> None:
    if settings.port == settings.grpc_port:
        raise StartupError(f"--port and --grpc-port must differ, but both are {settings.port}.")
    for flag, port in (("--port", settings.port), ("--grpc-port", settings.grpc_port)):
        try:
            _try_to_bind(settings.host, port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise StartupError(f"Port {port} is in use. Choose another with {flag}.") from None
            raise StartupError(
                f"Cannot listen on {settings.host}:{port}: {error.strerror}. "
                f"Check --host and {flag}."
            ) from None


def find_side_ports(count: int, settings: Settings) -> list[int]:
    """Pick at random, so that servers which start together do not choose alike."""
    found: list[int] = []
    for port in random.sample(_SIDE_PORTS, len(_SIDE_PORTS)):
        if port not in (settings.port, settings.grpc_port) and is_free(port):
            found.append(port)
        if len(found) == count:
            return found
    raise StartupError(f"Too few ports are free from {_SIDE_PORTS[0]} to {_SIDE_PORTS[-1]}.")


def is_free(port: int) -> bool:
    try:
        _try_to_bind(ALL_INTERFACES, port)
    except OSError:
        return False
    return True


def _try_to_bind(host: str, port: int) -> None:
    with socket.socket() as probe:
        # As the servers do, so that a last run's closing connections do not count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((host, port))
