"""Watches Serve's processes, routers and groups: logs each failure, and kills what is frozen.

Ray and Serve replace a process that has died, but without a word, and wait minutes for one that
is frozen. A local server's driver runs the monitor, and a cluster has an actor for it. Only a
process on the same node can tell frozen from busy, so each router node has one too.
"""

import asyncio
import logging
import shutil
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from moesaic.cluster import connections
from moesaic.cluster.logs import forward_logs
from moesaic.cluster.notes import Answer, answer
from moesaic.cluster.ray_internals import ON_HEAD, ask, place_of, temp_folder
from moesaic.cluster.serve_actors import CONTROLLER, GROUP, running_actors
from moesaic.cluster.stalls import Stall, is_stopped
from moesaic.core.settings import Settings

logger = logging.getLogger(__name__)

_LOOK_S = 1.0
_FROZEN_S = 8.0
_SLOW_START_S, _REMINDER_S = 15.0, 60.0
_UNUSED_S = 600.0
_FULL_BYTES = 2**20


@dataclass
class _Watched:
    role: str
    handle: Any
    question: Any  # the one that it has yet to answer
    started: bool = False
    loading: bool = True  # until it says otherwise
    stall: Stall | None = None  # if it is on this node


class Monitor:
    def __init__(self, application: str, *, logs_deaths: bool = True) -> None:
        self._application, self._logs_deaths = application, logs_deaths
        self._node = ray.get_runtime_context().get_node_id()
        self._folder = temp_folder()
        self._watched: dict[str, _Watched] = {}
        self._missing_s: dict[str, float] = {}  # by role, until another in that role has started
        self._lost: list[str] = []  # the role of each that has died, until then
        self._full = False
        self._complaint = ""
        self.unused_s = 0.0  # since the application last had a group

    def start(self, until: threading.Event) -> None:
        """Look at the actors once now, and then on a thread, since a call to Ray can block."""

        def run() -> None:
            while not until.wait(_LOOK_S):
                with suppress(RayError):
                    self._look()

        self._look()
        threading.Thread(target=run, daemon=True).start()

    def _look(self) -> None:
        self._look_at_the_disk()
        for name, (role, handle) in running_actors(self._application, self._watched).items():
            self._watched[name] = _Watched(role, handle, ask(handle, answer))
        self._watched = {name: each for name, each in self._watched.items() if self._look_at(each)}
        for role in self._missing_s if self._logs_deaths else ():
            self._missing_s[role] += _LOOK_S
            if (missing_s := self._missing_s[role]) % _REMINDER_S == _SLOW_START_S:
                logger.warning("%s has not started in %g s. %s", role, missing_s, self._obstacle())
        used = any(each.role == GROUP for each in self._watched.values())
        self.unused_s = 0 if used else self.unused_s + _LOOK_S

    def _look_at(self, actor: _Watched) -> bool:
        """Check one actor, and return False once it is gone."""
        answered = bool(ray.wait([actor.question], timeout=0)[0])
        if answered:
            try:
                self._hear(actor, ray.get(actor.question))
            except ActorDiedError as error:
                if "ray.kill" not in str(error):  # which is how Serve ends what it has stopped
                    self._lose(actor)
                elif not actor.started:
                    self._missing_s.pop(actor.role, None)
                return False
            except RayTaskError:  # it is awake, though it may have another version of this code
                pass
            except RayError:  # it is out of reach for now
                answered = False
            actor.question = ask(actor.handle, answer)
        if not actor.started:
            self._find(actor)
        elif actor.stall is not None:
            if actor.loading:  # a slow mount may block it, with every thread asleep
                answered = not is_stopped(actor.stall.process.pid)
            if actor.role == CONTROLLER and not actor.stall.process.is_running():
                self._lose(actor)  # Ray restarts it, and fails no call meanwhile
            elif fault := actor.stall.look(_LOOK_S, answered=answered):
                logger.error("%s %s, so it was killed.", actor.role, fault)
        return True

    def _hear(self, actor: _Watched, said: Answer) -> None:
        actor.loading = said.loading
        for level, message in said.notes:
            logger.log(level, "%s", message)
        if actor.role == CONTROLLER:  # a router's could quote a request
            self._complaint = (said.complaint or self._complaint) if self._missing_s else ""

    def _find(self, actor: _Watched) -> None:
        if (place := place_of(actor.handle)) is None:
            self._missing_s.setdefault(actor.role, 0)
            return
        with suppress(psutil.NoSuchProcess):
            node, pid = place
            actor.stall = Stall(pid, _FROZEN_S) if node == self._node else None
            actor.started = True
            self._missing_s.pop(actor.role, None)
            if actor.role in self._lost:
                self._lost.remove(actor.role)
                logger.info("%s has started again.", actor.role)

    def _lose(self, actor: _Watched) -> None:
        self._missing_s.setdefault(actor.role, 0)
        if actor.started and self._logs_deaths:
            logger.error("%s has died, and will be replaced.", actor.role)
            self._lost.append(actor.role)
        actor.started, actor.stall = False, None

    def _obstacle(self) -> str:
        if self._full:
            return f"The disk that holds {self._folder} is full."
        said = f"Serve's last warning: {self._complaint} " * bool(self._complaint)
        return f"{said}See Ray's logs in {self._folder}."

    def _look_at_the_disk(self) -> None:
        was_full = self._full
        with suppress(OSError):
            self._full = shutil.disk_usage(self._folder).free < _FULL_BYTES
        if self._full and not was_full:
            logger.warning("%s Until it has room, Ray can start no process.", self._obstacle())
        elif was_full and not self._full:
            logger.info("The disk that holds %s has room again.", self._folder)


def prepare_log(settings: Settings) -> None:
    """Set up the log of the monitor's process, and warn if its node has too few connections."""
    forward_logs(settings)
    if shortfall := connections.shortfall(settings):
        logger.warning(shortfall)


class MonitorActor:
    """The monitor on a cluster. Nothing owns it, so it ends once its application is gone."""

    def __init__(self, settings: Settings, application: str, on_head: bool) -> None:
        self._settings = settings
        prepare_log(settings)
        self._monitor = Monitor(application, logs_deaths=on_head)
        self._monitor.start(until=threading.Event())
        self._ending = asyncio.get_event_loop().create_task(self._end_when_unused())

    async def use(self, settings: Settings) -> None:
        if settings != self._settings:
            self._settings = settings
            prepare_log(settings)

    async def _end_when_unused(self) -> None:
        while self._monitor.unused_s < _UNUSED_S:
            await asyncio.sleep(_UNUSED_S / 10)
        ray.kill(ray.get_runtime_context().current_actor)


def monitor_on_cluster(settings: Settings, application: str) -> None:
    """Start the head's actor and a router node's, or give them the settings of an update."""
    places = {f"moesaic-monitor-{application}": ON_HEAD}
    if settings.router_nodes:
        node = ray.get_runtime_context().get_node_id()
        here = NodeAffinitySchedulingStrategy(node, soft=False)
        places[f"moesaic-monitor-{application}-{node}"] = {
            "num_cpus": 0,
            "scheduling_strategy": here,
        }
    for name, place in places.items():
        lasting: dict[str, Any] = {"lifetime": "detached", "max_restarts": -1}
        kind = ray.remote(MonitorActor).options(name=name, get_if_exists=True, **lasting, **place)
        actor: Any = kind.remote(settings, application, place is ON_HEAD)
        actor.use.remote(settings)
