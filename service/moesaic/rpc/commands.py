"""A shard's side of the control plane: it takes commands from one router at a time."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from moesaic.core.control import Command, Verb
from moesaic.core.errors import InvalidRequestError
from moesaic.core.shard import Shard
from moesaic.rpc.internal import shard_pb2 as pb


class RouterCommands:
    """Runs one router's commands. Its hold on the shard ends with its link."""

    def __init__(
        self, shard: Shard, hold: asyncio.Lock, send: Callable[[pb.ShardFrame], None]
    ) -> None:
        self._shard, self._hold, self._send = shard, hold, send
        self._holds = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._running: asyncio.Future[str] | None = None

    def start(self, message: pb.Command) -> None:
        command = Command.model_validate_json(message.json)
        self._tasks.add(task := asyncio.create_task(self._answer(message.number, command)))
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._running is None or self._running.done():
            self._release()
        else:  # the next holder must see what becomes of it
            self._running.add_done_callback(self._release_after)

    async def _answer(self, number: int, command: Command) -> None:
        outcome = pb.Outcome(number=number)
        try:
            outcome.report = await self._run(command)
        except InvalidRequestError as error:
            outcome.field, outcome.problem = error.field, error.problem
        self._send(pb.ShardFrame(outcome=outcome))

    async def _run(self, command: Command) -> str:
        if command.verb is Verb.HOLD:
            self._holds = await self._hold.acquire()
        elif command.verb is Verb.RELEASE:
            self._release()
        else:
            self._running = asyncio.wrap_future(self._shard.command(command))
            return await asyncio.shield(self._running)
        return ""

    def _release_after(self, running: asyncio.Future[str]) -> None:
        with suppress(InvalidRequestError):
            running.result()
        self._release()

    def _release(self) -> None:
        if self._holds:
            self._holds = False
            self._hold.release()
