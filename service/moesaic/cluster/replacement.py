"""Replaces lost groups and routers once Serve has given up on a config. Runs in its controller.

After three failed starts, Serve starts no more replicas, not even for one that dies.
"""

import time
from typing import Any
from weakref import WeakKeyDictionary

from moesaic.cluster.ray_internals import DeploymentView, start_more_replicas
from moesaic.cluster.serve_actors import GROUP_DEPLOYMENTS

_ROUTER = "Router"
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 10.0, 600.0

_failing: set[tuple[str, str]] = set()  # by application, the groups that Serve has given up on


class Replacer:
    """Keeps one deployment at its size. While its starts fail, it tries less and less often."""

    def __init__(self) -> None:
        self._healthy: Any = None  # the last target that was
        self._pause_s, self._due = _FIRST_PAUSE_S, 0.0

    def starts(self, deployment: DeploymentView, *, groups_fail: bool) -> list[Any]:
        """Return the replicas to start. If a config's groups fail, they get the one before."""
        if deployment.is_healthy:
            self._healthy = deployment.target
        target = self._healthy if groups_fail and self._healthy else deployment.target
        if not deployment.missing(target, with_starting=False):
            self._pause_s, self._due = _FIRST_PAUSE_S, 0.0
            return []
        if groups_fail:  # new routers would wait for a new group without end
            deployment.give_up_update("No group could start with this config.")
        missing = deployment.missing(target, with_starting=True)
        if not deployment.is_given_up or not missing or time.monotonic() < self._due:
            return []
        self._due = time.monotonic() + self._pause_s
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        return deployment.start(target, missing)


_replacers: WeakKeyDictionary[object, Replacer] = WeakKeyDictionary()


def _starts(deployment: DeploymentView) -> list[Any]:
    if deployment.name not in (*GROUP_DEPLOYMENTS, _ROUTER) or not deployment.is_ours:
        return []
    # Routers wait only for the first kind of group, so they share its fate.
    name = GROUP_DEPLOYMENTS[0] if deployment.name == _ROUTER else deployment.name
    groups = deployment.application, name
    if deployment.name != _ROUTER:
        (_failing.add if deployment.is_given_up else _failing.discard)(groups)
    replacer = _replacers.setdefault(deployment.state, Replacer())
    return replacer.starts(deployment, groups_fail=groups in _failing)


def install() -> None:
    start_more_replicas(_starts)
