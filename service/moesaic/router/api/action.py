"""A route that changes the server. Each is a gRPC method too."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from pydantic import ConfigDict

from moesaic.router.api.adapter import Json
from moesaic.router.api.models import Model
from moesaic.router.router import Router


class Fields(Model):
    """The fields of a query string and of a JSON body together."""

    model_config = ConfigDict(strict=False)  # a query has only text
    closed = True


class Action(NamedTuple):
    path: str
    rpc: str  # of AdminService, whose messages have the same fields
    fields: type[Fields]
    run: Callable[[Router, Any], Awaitable[Json]]
    method: str = "POST"
