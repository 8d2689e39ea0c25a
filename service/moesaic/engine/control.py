"""Runs a command on all the ranks that step together, between the same two steps.

The first of them sends it to the other leaders ahead of its claim for a step, and each leader
passes it to its followers after that step. Outcomes meet in the group's store.
"""

import json
import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from moesaic.core.control import Command, ServerState, Verb
from moesaic.core.errors import InvalidRequestError, MoesaicError
from moesaic.parallel.links import Channel
from moesaic.parallel.topology import Topology

logger = logging.getLogger(__name__)

_PREFIX = b"command:"  # no claim, step or copy begins so

Change = Callable[[], None]
_Outcome = tuple[str, tuple[str, str] | None]  # a report, or else a field and its problem


class Part(Protocol):
    """Something on a rank that follows the server's state."""

    def prepare(self, old: ServerState, new: ServerState) -> Change | None:
        """Return what makes the change, if there is any, or raise to refuse it.

        An error in the change itself ends the group, so that none serves half changed.
        """


class RankControl:
    """A rank's state, and the parts that follow it, in order."""

    def __init__(self, topology: Topology, parts: Sequence[Part] = ()) -> None:
        self.state, self.parts = ServerState(), [*parts]
        self._topology, self._number = topology, 0
        self._checked: tuple[ServerState, list[Change]] | None = None
        self.do_task: Callable[[str], str] = lambda _: ""

    def run(self, command: Command) -> str:
        """Run it here and on this rank's followers, and return a line of report from each.

        Raise InvalidRequestError if any rank refuses.
        """
        for follower in self._topology.links.followers:
            follower.send(_encode(command))
        self._topology.heartbeat.rest()  # it may take far longer than a step
        report, refusal, failure = "", None, None
        try:
            report = self._run(command)
        except Exception as error:
            refusal, failure = _described(error), error
        outcomes: list[_Outcome] = self.gather((report, refusal))
        self._topology.heartbeat.begin()
        refusals = [each for _, each in outcomes if each]
        if not refusals:
            self.state = command.state if command.verb is Verb.APPLY else self.state
            return "\n".join(each for each, _ in outcomes)
        self._checked = None
        if command.verb is Verb.APPLY:
            raise RuntimeError(f"A rank could not be changed: {refusals[0][1]}") from failure
        raise InvalidRequestError(*refusals[0])

    def next_step(self, receive: Callable[[], bytes]) -> bytes:
        """On a follower, run commands until the leader sends something else, and return that."""
        while (command := _decode(message := receive())) is not None:
            with suppress(InvalidRequestError):  # the first rank reports it
                self.run(command)
            self._topology.heartbeat.rest()
        return message

    def _run(self, command: Command) -> str:
        checked, self._checked = self._checked, None
        if command.verb is Verb.RUN:
            return self.do_task(command.task)
        if command.verb is Verb.CHECK:
            changes = (part.prepare(self.state, command.state) for part in self.parts)
            self._checked = command.state, [*filter(None, changes)]
            return ""
        if checked is None or checked[0] != command.state:
            raise RuntimeError("The state was not checked first.")
        for change in checked[1]:
            change()
        return ""

    def gather(self, said: Any) -> list[Any]:
        """Return what each rank says, as JSON. A `Change` that asks must ask on all of them."""
        topology, store = self._topology, self._topology.store
        if store is None or topology.world.size == 1:
            return [said]
        self._number += 1
        own, first = topology.rank_info.rank, topology.heartbeat.cohort
        store.set(f"outcome {self._number}/{own}", json.dumps(said))
        keys = [f"outcome {self._number}/{first + n}" for n in range(topology.world.size)]
        outcomes = [json.loads(store.get(key)) for key in keys]
        store.delete_key(f"outcome {self._number - 1}/{own}")  # all have read it by now
        return outcomes


class Orders:
    """The commands that a leader runs after its next step, and its links to the other leaders."""

    def __init__(self, topology: Topology) -> None:
        self.due: deque[Command] = deque()
        self.gives = topology.world.rank == 0
        self.peers: list[Channel] = [*topology.links.peers]
        if not self.gives:
            self.peers[0] = _FromFirst(self.peers[0], self.due)

    def give(self, command: Command) -> None:
        assert self.gives
        for peer in self.peers:
            peer.send(_encode(command))
        self.due.append(command)


class _FromFirst:
    """Stands in for the link to the first leader, and passes only claims on."""

    def __init__(self, link: Channel, due: deque[Command]) -> None:
        self._link, self._due = link, due

    def send(self, message: bytes) -> None:
        self._link.send(message)

    def receive(self) -> bytes:
        while (command := _decode(message := self._link.receive())) is not None:
            self._due.append(command)
        return message


def _encode(command: Command) -> bytes:
    return _PREFIX + command.model_dump_json().encode()


def _decode(message: bytes) -> Command | None:
    if not message.startswith(_PREFIX):
        return None
    return Command.model_validate_json(message.removeprefix(_PREFIX))


def _described(error: Exception) -> tuple[str, str]:
    """Return the field and the problem."""
    if isinstance(error, InvalidRequestError):
        return error.field, error.problem
    if not isinstance(error, MoesaicError):
        logger.error("A command failed", exc_info=error)
    return "request", str(error) or type(error).__name__
