"""The control plane: keeps every shard at the server's latest state.

There is no coordinator. A router holds all its shards, in one order, while it makes a change, so
changes from several routers take turns. A shard tells all its routers of each new state, and any
of them brings a shard that is behind up to date.
"""

import asyncio
import logging
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterable,
    Sequence,
)
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from moesaic.core.control import Command, ServerState, Verb, Weights
from moesaic.core.errors import InvalidRequestError, MoesaicError, UnavailableError
from moesaic.core.updates import Ask, Report, Task
from moesaic.router.dispatch.connection import ShardConnection
from moesaic.router.dispatch.shard_pool import ShardPool

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_S = 10.0  # after a shard has refused the latest state
_DRAIN_POLL_S = 0.02


class Held:
    """All the shards that take commands, while no other router can give them any."""

    def __init__(self, plane: "ControlPlane", shards: Sequence[ShardConnection]) -> None:
        self._plane, self.shards = plane, shards

    @property
    def state(self) -> ServerState:
        return self._plane.state

    async def change(self, edit: Callable[[ServerState], ServerState]) -> ServerState:
        old = self.state
        if (new := edit(old)) == old:
            return old
        # By the clock, so that two routers with no shard in common do not pick the same.
        new = new.model_copy(update={"serial": max(old.serial + 1, time.time_ns())})
        errors = await _ask(self.shards, Command(verb=Verb.CHECK, state=new))
        for each, error in errors.items():
            if self._has_a_say(each, error):
                raise error
        if not (ready := [each for each in self.shards if each not in errors]):
            raise next(iter(errors.values()))
        if len(await _ask(ready, Command(verb=Verb.APPLY, state=new))) == len(ready):
            raise UnavailableError(
                "Every group failed while it was being changed, and will come back as it "
                "was before. See the server's log."
            )
        return new

    async def sizes(self) -> list[int]:
        """Return how many ranks obey each shard."""
        return [len(await Held(self._plane, [each]).run(Ask())) for each in self.shards]

    async def run(self, tasks: Task | Sequence[Task], *, by_all: bool = True) -> list[Report]:
        """Give all shards one task, or each its own, and return the reports of all their ranks.

        Unless it must be done `by_all`, those that are lost or out of service are passed over.
        """
        own = tasks if isinstance(tasks, Sequence) else [tasks] * len(self.shards)
        commands = [Command(verb=Verb.RUN, task=task.model_dump_json()) for task in own]
        outcomes = await _outcomes(zip(self.shards, commands, strict=True))
        reports = [each for each in outcomes.values() if isinstance(each, str)]
        for each, error in outcomes.items():
            if not isinstance(error, str) and (
                by_all or not reports or self._has_a_say(each, error)
            ):
                raise error
        return [Report.model_validate_json(line) for each in reports for line in each.split("\n")]

    def _has_a_say(self, shard: ShardConnection, error: MoesaicError) -> bool:
        """One that could not reach the old state either is out of service, and has none."""
        return isinstance(error, InvalidRequestError) and shard.state.serial >= self.state.serial


class ControlPlane:
    """A router's part of it. Use it on the router's event loop."""

    def __init__(self, shards: ShardPool) -> None:
        self.state = ServerState()
        self._shards = shards
        self._catching_up: set[ShardConnection] = set()
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def weights(self) -> Weights:
        """Those that the shards serve, or will once they have caught up."""
        revisions = [each.info.revision for each in self._commanded()]
        return self.state.weights_of(revisions[0]) if revisions else self.state.weights

    def follow(self, connection: ShardConnection) -> None:
        """Take note of a new shard's state, and of each later one."""
        connection.on_state = partial(self._note, connection)
        self._note(connection)

    async def change(self, edit: Callable[[ServerState], ServerState]) -> ServerState:
        """Bring all shards to an edit of the latest state, or raise and change none.

        It goes on if its caller is cancelled.
        """
        return await self.exclusively(lambda held: held.change(edit))

    async def exclusively(self, work: Callable[[Held], Awaitable[T]]) -> T:
        """Hold all shards for some work, which goes on if its caller is cancelled."""
        return await asyncio.shield(self._start(self._exclusively(work)))

    async def drained(self) -> None:
        """Wait until no shard has an open sequence, or none is waited for any more."""

        async def is_busy(shard: ShardConnection) -> bool:
            try:
                stats = await shard.fetch_stats()
            except UnavailableError:
                return shard.accepting
            return bool(stats.running or stats.waiting)

        while self.state.paused == "wait" and not self.state.asleep:
            if not any(await asyncio.gather(*map(is_busy, self._shards.connected().values()))):
                return
            await asyncio.sleep(_DRAIN_POLL_S)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _note(self, connection: ShardConnection) -> None:
        if connection.state.serial > self.state.serial:
            self.state = connection.state
        self._shards.require(self.state.serial)
        for each in self._commanded():
            if self._is_behind(each) and each not in self._catching_up:
                self._catching_up.add(each)
                self._start(self._catch_up(each))

    def _commanded(self) -> list[ShardConnection]:
        """The shards that take commands, in the same order on every router."""
        connected = sorted(self._shards.connected().items())
        return [each for _, each in connected if each.info.takes_commands]

    def _is_behind(self, connection: ShardConnection) -> bool:
        return connection.state.serial < self.state.serial

    async def _exclusively(self, work: Callable[[Held], Awaitable[T]]) -> T:
        async with _holding(self._commanded()) as shards:
            return await work(Held(self, shards))

    async def _catch_up(self, connection: ShardConnection) -> None:
        said = ""
        try:
            while connection.accepting and self._is_behind(connection):
                try:
                    await self._bring_up_to_date(connection)
                except InvalidRequestError as error:
                    if error.problem != said:
                        said = error.problem
                        logger.error("A group cannot follow the others, and is not used: %s", said)
                    await asyncio.sleep(_RETRY_S)
        except UnavailableError:
            pass  # it is gone
        finally:
            self._catching_up.discard(connection)

    async def _bring_up_to_date(self, connection: ShardConnection) -> None:
        async with _holding([connection]):
            if self._is_behind(connection):  # or whoever held it before has done that
                state = self.state
                await connection.command(Command(verb=Verb.CHECK, state=state))
                await connection.command(Command(verb=Verb.APPLY, state=state))


@asynccontextmanager
async def _holding(shards: Iterable[ShardConnection]) -> AsyncIterator[list[ShardConnection]]:
    """Hold those that answer. Each has then told this router of every earlier change."""
    held = []
    try:
        for shard in shards:
            with suppress(UnavailableError):
                await shard.command(Command(verb=Verb.HOLD))
                held.append(shard)
        if not held:
            raise UnavailableError("No shard of the model is ready. Try again soon.")
        yield held
    finally:
        await _ask(held, Command(verb=Verb.RELEASE))


async def _ask(
    shards: Collection[ShardConnection], command: Command
) -> dict[ShardConnection, MoesaicError]:
    """Give all the same command at once, and return the errors."""
    outcomes = await _outcomes((each, command) for each in shards)
    return {each: error for each, error in outcomes.items() if isinstance(error, MoesaicError)}


async def _outcomes(
    commands: Iterable[tuple[ShardConnection, Command]],
) -> dict[ShardConnection, str | MoesaicError]:
    async def ask(
        shard: ShardConnection, command: Command
    ) -> tuple[ShardConnection, str | MoesaicError]:
        try:
            return shard, await shard.command(command)
        except MoesaicError as error:
            return shard, error

    return dict(await asyncio.gather(*(ask(*each) for each in commands)))
