"""Fits Serve's HAProxy to long streams. Name this module in RAY_preload_python_modules on the head.

Ray's workers then import it as they start, which is before they import Serve.
"""

import os
from collections.abc import Mapping

from moesaic.cluster.logs import hide_refusals

for name, value in {
    # Any change of routers reloads HAProxy, and by default cuts its streams 120 s later.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
    # The default of 100 a connection would throttle a gRPC client that uses one channel.
    "RAY_SERVE_HAPROXY_H2_FE_MAX_CONCURRENT_STREAMS": "4096",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",  # they cost a log line a request
    # Only HAProxy stands in front of a router, and it learns of a change within a second.
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "5",
}.items():
    os.environ.setdefault(name, value)

hide_refusals()  # while HAProxy has no router to pick, it falls back on a proxy that logs them too


def edit_template(edits: Mapping[str, str]) -> None:
    """Every line changed must exist, so a Ray that has moved one fails loudly."""
    from ray.serve._private import haproxy

    attributes = vars(haproxy)
    for old, new in edits.items():
        if old not in (template := attributes["HAPROXY_CONFIG_TEMPLATE"]):
            raise RuntimeError(f"Ray's HAProxy template no longer has {old!r}")
        attributes["HAPROXY_CONFIG_TEMPLATE"] = template.replace(old, new)


_NOT_WITHOUT_A_ROUTER = """{% if not backends | selectattr("servers") | list %}
    http-request return status 503 if { path -i /-/healthz }
{% endif %}
"""
edit_template(
    {
        # Once it has spliced a body that came after its headers, HAProxy 2.8 no longer notices
        # that the client has left, and a whole reply would be generated for nobody.
        "option splice-request": "",
        # A line to the host's syslog for every request.
        "log {{ config.log_target }} local0 info": "",
        # KubeRay sends traffic to any head that passes this check, even one that is still loading.
        "{{ healthz_rules|safe }}": _NOT_WITHOUT_A_ROUTER + "{{ healthz_rules|safe }}",
    }
)
if path := os.environ.get("MOESAIC_TLS_FILE"):  # a certificate chain and its key, as PEM
    tls = f"ssl crt '{path}' ssl-min-ver TLSv1.2 alpn"
    edit_template(
        {
            ":{{ config.frontend_port }}\n": f":{{{{ config.frontend_port }}}} {tls} http/1.1\n",
            " proto h2\n    mode http": f" {tls} h2\n    mode http",
        }
    )
