"""Keeps Serve's own ports on loopback. Each of Ray's workers imports this module as it starts.

Every name changed here must exist, so a Ray that has moved one fails loudly.
"""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from moesaic.cluster.local.environment import PUBLIC_HOST_VARIABLE
from moesaic.cluster.proxy import edit_template
from moesaic.core.ports import LOOPBACK


def _on_loopback(add_port: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    return lambda server, address: add_port(server, address.replace("[::]", LOOPBACK))


def _wrap(module_name: str, name: str, wrapper: Callable[[Any], Any]) -> None:
    module = import_module(f"ray.serve._private.{module_name}")  # after `proxy` has set its values
    setattr(module, name, wrapper(getattr(module, name)))


# Serve has one host for HAProxy and the replicas behind it. Only HAProxy is public.
_BIND = f"bind {os.environ[PUBLIC_HOST_VARIABLE]}:"
edit_template(
    {"bind {{ config.frontend_host }}:": _BIND, "bind {{ config.grpc_frontend_host }}:": _BIND}
)
_wrap("haproxy", "start_metrics_wsgi_server", lambda start: partial(start, addr=LOOPBACK))
_wrap("default_impl", "add_grpc_address", _on_loopback)
_wrap("replica", "add_port_to_grpc_server", _on_loopback)
