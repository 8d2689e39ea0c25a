"""What Serve has no setting for. Each of Ray's workers imports this module as it starts.

Every name and line changed here must exist, so a Ray that has moved one fails loudly.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from ray.serve._private import default_impl, haproxy, replica

from moesaic.cluster.local.environment import PUBLIC_HOST_VARIABLE
from moesaic.cluster.local.ports import LOOPBACK


def _edit_haproxy_template(template: str) -> str:
    host = os.environ[PUBLIC_HOST_VARIABLE]
    edits = {
        # Once it has spliced a body that came after its headers, HAProxy 2.8 no longer notices
        # that the client has left, and a whole reply would be generated for nobody.
        "option splice-request": "",
        # A line to the host's syslog for every request.
        "log {{ config.log_target }} local0 info": "",
        # Serve has one host for HAProxy and the replicas behind it. Only HAProxy is public.
        "bind {{ config.frontend_host }}:": f"bind {host}:",
        "bind {{ config.grpc_frontend_host }}:": f"bind {host}:",
    }
    for old, new in edits.items():
        if old not in template:
            raise RuntimeError(f"Ray's HAProxy template no longer has {old!r}")
        template = template.replace(old, new)
    return template


def _on_loopback(add_port: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    return lambda server, address: add_port(server, address.replace("[::]", LOOPBACK))


def _wrap(module: object, name: str, wrapper: Callable[[Any], Any]) -> None:
    setattr(module, name, wrapper(getattr(module, name)))


_wrap(haproxy, "HAPROXY_CONFIG_TEMPLATE", _edit_haproxy_template)
_wrap(haproxy, "start_metrics_wsgi_server", lambda start: partial(start, addr=LOOPBACK))
_wrap(default_impl, "add_grpc_address", _on_loopback)
_wrap(replica, "add_port_to_grpc_server", _on_loopback)
