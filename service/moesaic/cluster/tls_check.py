"""Refuses a deploy that asks for TLS, on a cluster whose ports would speak plain text."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from moesaic.cluster.nodes import PRELOAD
from moesaic.cluster.ray_internals import ask, serves_certificate
from moesaic.cluster.serve_actors import CONTROLLER, PROXY, running_actors
from moesaic.cluster.tls import check_tls_file, named_tls_file
from moesaic.core.errors import StartupError
from moesaic.core.settings import TLS_VARIABLE

_NEEDED = "RAY_SERVE_ENABLE_HA_PROXY=1", f"RAY_preload_python_modules={PRELOAD}"


class _Found(NamedTuple):
    file: str | None
    problem: str = ""  # why TLS would not be in force there


def require_tls_in_force() -> None:
    """Refuse if TLS was asked for and would not be in force.

    Serve builds an application on any node, so the processes that open the ports are asked.
    """
    if not ray.is_initialized():  # as under `serve build`. Each router checks too.
        return
    found: list[_Found] = []
    for role, actor in running_actors("").values():
        if role in (CONTROLLER, PROXY):
            with suppress(RayError):  # a proxy dies of a bad file, which the controller then finds
                found.append(ray.get(ask(actor, _inspect)))
    named = {named_tls_file(), *(each.file for each in found)} - {None}
    if not named or not found:
        return
    for problem in filter(None, (each.problem for each in found)):
        raise StartupError(f"TLS was asked for, but would not be in force. {problem}")
    if named - {each.file for each in found}:
        raise StartupError(f"{TLS_VARIABLE} differs from the head's, which alone takes effect.")


def _inspect(actor: Any) -> _Found:
    file = os.environ.get(TLS_VARIABLE)
    if own := serves_certificate(actor):
        return _Found(own, f"Use {TLS_VARIABLE} in place of the ssl_ keys of http_options.")
    in_force = os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1", PRELOAD in sys.modules
    lacking = [name for name, has in zip(_NEEDED, in_force, strict=True) if not has]
    if lacking := [TLS_VARIABLE] * (file is None) + lacking:
        return _Found(
            file,
            f"Start Ray on the head with {' and '.join(lacking)} in its environment, and likewise "
            "on any router node.",
        )
    try:
        check_tls_file(Path(named_tls_file() or ""), f"{TLS_VARIABLE}, {file},")
    except StartupError as error:
        return _Found(file, str(error))
    return _Found(file)
