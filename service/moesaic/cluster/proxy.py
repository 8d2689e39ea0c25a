"""Fits Serve's HAProxy to long streams, and keeps its controller replacing what is lost.

Name this module in RAY_preload_python_modules on the head and on router nodes. Ray's workers then
import it as they start, which is before they import Serve.
"""

import os
from importlib import import_module

from moesaic.cluster.connections import allow_all_files
from moesaic.cluster.logs import hide_refusals
from moesaic.cluster.notes import keep_complaints

for name, value in {
    # Any change of routers reloads HAProxy, and by default cuts its streams 120 s later.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
    # The default of 100 a connection would throttle a gRPC client that uses one channel.
    "RAY_SERVE_HAPROXY_H2_FE_MAX_CONCURRENT_STREAMS": "4096",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",  # they cost a log line a request
    # Only HAProxy stands in front of a router, and it learns of a change within a second.
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "5",
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "1",  # a dead proxy is replaced after three checks
}.items():
    os.environ.setdefault(name, value)

hide_refusals()  # Serve's fallback proxy would log them too
keep_complaints()
allow_all_files()
# Only now, as Serve reads those values on import.
import_module("moesaic.cluster.haproxy").install()
import_module("moesaic.cluster.replacement").install()
