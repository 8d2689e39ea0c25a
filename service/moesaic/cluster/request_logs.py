"""What a router adds to its log, and keeps out of Serve's. Apart, as ranks need no Serve."""

import logging

from ray.serve.context import _get_serve_request_context

from moesaic.cluster.logs import hide_refusals
from moesaic.core.logs import details_of

_MAX_ID_CHARS = 128


def filter_request_logs() -> None:
    """Call this after `forward_logs`, which makes the handlers."""
    for handler in logging.getLogger("moesaic").handlers:
        handler.addFilter(_add_request_id)
    hide_refusals()


def _add_request_id(record: logging.LogRecord) -> bool:
    """Serve takes the id from the client or makes one, and returns it with the response."""
    if request_id := _get_serve_request_context().request_id:
        record.details = {"request_id": request_id[:_MAX_ID_CHARS]} | details_of(record)
    return True
