"""A request while it runs. It owns its sequences, and releases each exactly once."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from moesaic.core.sequence import SequenceUpdate
from moesaic.router.connection import ShardConnection
from moesaic.router.metrics import Metrics
from moesaic.router.output import ChoiceOutput, Delta


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int  # each prompt counts once, however many choices it has
    completion_tokens: int
    cached_tokens: int


class Generation:
    """Tokens become text as they arrive, so a stop string frees the shard even if nobody reads."""

    def __init__(
        self,
        id_: str,
        choices: Sequence[ChoiceOutput],
        connection: ShardConnection,
        metrics: Metrics,
        arrived_at: float,
    ) -> None:
        self.id = id_
        self._choices = choices
        self._connection = connection
        self._metrics = metrics
        self._arrived_at = arrived_at
        self._open = {choice.request.id: choice for choice in choices}
        self._unread: dict[int, ChoiceOutput] = {}
        self._last_token_at: dict[int, float] = {}
        self._cached_tokens: dict[int, int] = {}
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._wake_for_tokens = False

    @property
    def finished(self) -> bool:
        """Every choice has ended and has been read to its end."""
        return not self._open and not self._unread

    @property
    def usage(self) -> Usage:
        firsts = [choice for choice in self._choices if choice.request.choice == 0]
        return Usage(
            prompt_tokens=sum(len(choice.request.prompt_ids) for choice in firsts),
            completion_tokens=sum(choice.num_tokens for choice in self._choices),
            cached_tokens=sum(self._cached_tokens.values()),
        )

    def prompt_ids(self, choice_index: int) -> Sequence[int]:
        return self._choices[choice_index].request.prompt_ids

    async def next_deltas(self) -> list[Delta]:
        """All that has arrived since the last call, one delta a choice. Empty after the end."""
        self._wake_for_tokens = True
        while self._open and not self._unread:
            await self._wait()
        unread, self._unread = self._unread, {}
        return [choice.take() for choice in unread.values()]

    async def whole(self) -> list[Delta]:
        """Wait for the end, and return every choice in order."""
        while self._open:
            await self._wait()
        self._unread.clear()
        return [choice.take() for choice in self._choices]

    def abort(self) -> None:
        self._connection.abort(list(self._open))

    def on_update(self, update: SequenceUpdate) -> None:
        try:
            self._add(update)
        except Exception as error:  # fails this request alone
            self.on_error(error)

    def on_error(self, error: Exception) -> None:
        if self._error is None:
            self._error = error
            self.abort()
            self._wake()

    def _add(self, update: SequenceUpdate) -> None:
        choice = self._open[update.id]
        before = choice.num_tokens
        choice.add(update)
        self._measure(choice, choice.num_tokens - before, update.cached_tokens)
        self._unread[choice.index] = choice
        if choice.finish_reason:
            del self._open[update.id]
            if not update.finish_reason:
                self._connection.abort([update.id])
        if self._wake_for_tokens or not self._open:
            self._wake()

    def _measure(self, choice: ChoiceOutput, new_tokens: int, cached_tokens: int) -> None:
        metrics, now = self._metrics, time.monotonic()
        metrics.output_tokens.inc(new_tokens)
        if (previous := self._last_token_at.get(choice.index)) is None:
            metrics.first_token_seconds.observe(now - self._arrived_at)
        else:
            metrics.inter_token_seconds.observe(now - previous)
        self._last_token_at[choice.index] = now
        if cached_tokens and choice.request.choice == 0 and choice.index not in self._cached_tokens:
            self._cached_tokens[choice.index] = cached_tokens
            metrics.cached_tokens.inc(cached_tokens)

    async def _wait(self) -> None:
        if self._error is not None:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
