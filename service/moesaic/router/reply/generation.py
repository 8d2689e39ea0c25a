"""A request while it runs. It owns its sequences, and releases each exactly once."""

import asyncio
import time
import weakref
from collections.abc import Callable, Sequence

from moesaic.core.adapters import ADAPTER_GONE
from moesaic.core.errors import InvalidRequestError, UnavailableError
from moesaic.core.sequence import FinishReason, SequenceUpdate
from moesaic.router.dispatch.admission import Ticket
from moesaic.router.dispatch.assignment import Assignment, Owner
from moesaic.router.errors import UnknownAdapterError
from moesaic.router.metrics.counters import Metrics
from moesaic.router.metrics.record import ChoiceRun, Run, Usage
from moesaic.router.reply.output import ChoiceOutput, Delta
from moesaic.router.request.generation_request import GenerationRequest

KEEP_ALIVE_S = 5.0
# A stream whose reader is this far behind leaves its shard, and continues once it is read.
MAX_UNREAD_TOKENS, UNREAD_TOKENS_A_CHOICE = 4096, 64
MAX_UNREAD_S = 300.0


class Generation:
    """A running request, whose output is read whole or as a stream of deltas.

    Tokens become text as they arrive, so a stop string frees the shard even if nobody reads.
    """

    def __init__(
        self,
        id_: str,
        choices: Sequence[ChoiceOutput],
        assign: Callable[[Owner[ChoiceOutput]], Assignment[ChoiceOutput]],
        ticket: Ticket,
        metrics: Metrics,
        arrived_at: float,
        request: GenerationRequest,
        *,
        names_weights: bool = False,
    ) -> None:
        """Its reply `names_weights` if the server's can change."""
        self.id, self.names_weights = id_, names_weights
        self.choices = choices
        self._ticket, self._metrics = ticket, metrics
        self.returns_prompt = request.echo or request.prompt_logprobs is not None
        self._arrived_at, self._submitted_at = arrived_at, time.monotonic()
        self._continuations = 0
        self._grammar_field = request.restricting_field
        self._open = len(choices)
        self._unread: dict[int, ChoiceOutput] = {}
        self._unread_tokens = 0
        self._suspended_at: float | None = None
        self._first_token_at: dict[int, float] = {}
        self._last_token_at: dict[int, float] = {}
        self.cached_tokens = 0
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._ticking: asyncio.TimerHandle | None = None  # once it is read as a stream
        self._quiet = self._keep_alive_due = False
        # Without a cycle, prompts and images are freed at once, and not by a rare full collection.
        self._assignment = assign(weakref.proxy(self))

    def start(self) -> None:
        """Submit its sequences to their shard."""
        self._assignment.start(self.choices)

    @property
    def finished(self) -> bool:
        """Every choice has ended and has been read to its end."""
        return not self._open and not self._unread

    @property
    def weight_version(self) -> str:
        """Of the weights behind its latest tokens."""
        return self._assignment.weight_version

    @property
    def usage(self) -> Usage:
        firsts = [choice for choice in self.choices if choice.request.choice == 0]
        return Usage(
            prompt_tokens=sum(len(choice.request.prompt_ids) for choice in firsts),
            completion_tokens=sum(len(choice.token_ids) for choice in self.choices),
            cached_tokens=self.cached_tokens,
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
        )

    @property
    def run(self) -> Run:
        choices = [
            ChoiceRun(
                prompt_tokens=len(choice.request.prompt_ids),
                output_tokens=len(choice.token_ids),
                finish_reason=choice.finish_reason or FinishReason.ABORT,
                queue_seconds=choice.queue_seconds,
                preemptions=choice.preemptions,
                first_token_at=self._first_token_at.get(choice.index),
                last_token_at=self._last_token_at.get(choice.index),
            )
            for choice in self.choices
        ]
        shard = self._assignment.shard
        return Run(self.id, self._submitted_at, shard, self._continuations, self.usage, choices)

    async def next_deltas(self) -> list[Delta]:
        """All that has arrived since the last call, one delta a choice.

        Empty if nothing has for some seconds, so that the caller can send a keep-alive.
        """
        if self._ticking is None:
            self._tick()
        while self._open and not self._unread and not self._keep_alive_due:
            await self._wait()
        unread, self._unread, self._unread_tokens = self._unread, {}, 0
        self._quiet = self._keep_alive_due = False
        if self._suspended_at is not None and self._error is None:
            self._suspended_at = None
            self._assignment.resume()
        return [choice.take() for choice in unread.values()]

    async def whole(self) -> list[Delta]:
        """Wait for the end, and return every choice in order."""
        while self._open:
            await self._wait()
        self._unread.clear()
        return [choice.take() for choice in self.choices]

    def abort(self) -> None:
        self._assignment.suspend()
        self._ticket.release(len(self.choices))
        for choice in self.choices:
            choice.close()
        if self._ticking is not None:
            self._ticking.cancel()

    def on_update(self, choice: ChoiceOutput, update: SequenceUpdate) -> None:
        try:
            self._add(choice, update)
        except Exception as error:  # fails this request alone
            self.on_error(error)

    def on_error(self, error: Exception) -> None:
        if self._error is None and self._open:
            self._error = error
            self.abort()
            self._wake()

    def on_continued(self) -> None:
        self._continuations += 1
        self._metrics.continuations.inc()

    def _add(self, choice: ChoiceOutput, update: SequenceUpdate) -> None:
        if update.grammar_error == ADAPTER_GONE:
            raise UnknownAdapterError("model", choice.request.adapter)
        if update.grammar_error:
            problem = f"cannot be enforced: {update.grammar_error}"
            raise InvalidRequestError(self._grammar_field, problem)
        before = len(choice.token_ids)
        if update.token_ids:
            choice.note_version(self._assignment.weight_version)
        choice.add(update)
        if update.token_ids:
            cached = update.cached_tokens * (not before)
            self._measure(choice, len(choice.token_ids) - before, cached)
        elif not choice.finish_reason:
            return
        self._unread[choice.index] = choice
        self._unread_tokens += len(update.token_ids)
        if choice.finish_reason:
            self._open -= 1
            self._ticket.release(1)
        if self._ticking is not None or not self._open:
            self._wake()
        most = MAX_UNREAD_TOKENS + UNREAD_TOKENS_A_CHOICE * len(self.choices)
        if self._unread_tokens > most and self._ticking is not None and self._open:
            self._suspended_at = time.monotonic()
            self._assignment.suspend()

    def _measure(self, choice: ChoiceOutput, new_tokens: int, cached_tokens: int) -> None:
        metrics, now = self._metrics, time.monotonic()
        metrics.output_tokens.inc(new_tokens)
        if (previous := self._last_token_at.get(choice.index)) is None:
            self._first_token_at[choice.index] = now
            metrics.first_token_seconds.observe(now - self._arrived_at)
        else:
            metrics.inter_token_seconds.observe(now - previous)
        self._last_token_at[choice.index] = now
        if cached_tokens and choice.request.choice == 0:
            self.cached_tokens += cached_tokens
            metrics.cached_tokens.inc(cached_tokens)

    def _tick(self) -> None:
        """Time keep-alives and unread streams. A time-out on each wait would cost more."""
        self._ticking = asyncio.get_running_loop().call_later(KEEP_ALIVE_S / 2, self._tick)
        self._keep_alive_due, self._quiet = self._quiet, True
        if self._keep_alive_due:
            self._wake()
        if self._suspended_at is not None and time.monotonic() - self._suspended_at > MAX_UNREAD_S:
            self.on_error(UnavailableError(f"The reply was not read for {MAX_UNREAD_S:g} s."))

    async def _wait(self) -> None:
        if self._error is not None:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
