"""A pooling request while it runs: its inputs, in batches that any shard may take."""

import asyncio
import secrets
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moesaic.core.adapters import ADAPTER_GONE, salted
from moesaic.core.errors import UnavailableError
from moesaic.core.packed_ids import PackedIds
from moesaic.core.sequence import FinishReason, SequenceRequest, SequenceUpdate, TokenLogprobs
from moesaic.router.dispatch.assignment import Assignment, RetryPolicy
from moesaic.router.dispatch.shard_pool import ShardPool
from moesaic.router.errors import UnknownAdapterError
from moesaic.router.metrics.counters import Metrics
from moesaic.router.metrics.record import ChoiceRun, Run, Usage
from moesaic.router.request.generation_request import Handling
from moesaic.router.request.pooling_inputs import PoolingInput

# Small enough to spread a request evenly over the shards, and to hold the event loop only briefly.
_BATCH_INPUTS, _BATCH_TOKENS = 64, 4096


@dataclass(slots=True)
class _Input:
    """One input, as the choice of an `Assignment`."""

    index: int
    request: SequenceRequest
    token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None = None


class Vectors:
    """Collects the inputs' vectors. A batch whose shard is lost runs its rest on another."""

    def __init__(
        self, inputs: Sequence[PoolingInput], size: int, metrics: Metrics, adapter: str = ""
    ) -> None:
        self.id = secrets.token_hex(8)
        self._inputs, self._metrics, self._adapter = inputs, metrics, adapter
        self._values = np.empty((len(inputs), size), np.float32)
        self._runs = [
            ChoiceRun(len(each.ids), 0, FinishReason.ABORT, 0, 0, None, None) for each in inputs
        ]
        self._open, self._cached_tokens, self._continuations = len(inputs), 0, 0
        self._assignments: list[Assignment[_Input]] = []
        self._submitted_at = time.monotonic()
        self._ended = asyncio.Event()
        self._error: Exception | None = None

    async def compute(
        self, shards: ShardPool, retries: RetryPolicy, handling: Handling
    ) -> NDArray[np.float32]:
        """Return a row for each input. Leaving, in any way, aborts what has not finished."""
        salt = handling.salt
        try:
            for indices in self._batches():
                batch = [self._input(index, handling.priority, salt) for index in indices]
                prompts = [(each.request.prompt_ids, each.request.images) for each in batch]
                route = shards.pick(prompts, 1, salted(salt, self._adapter))
                self._assignments.append(Assignment(shards, retries, route, weakref.proxy(self)))
                self._assignments[-1].start(batch)
                self._metrics.prompt_tokens.inc(sum(len(self._inputs[n].ids) for n in indices))
                await asyncio.sleep(0)
                if self._error is not None:
                    break
            await self._ended.wait()
        finally:
            for assignment in self._assignments:
                assignment.suspend()
        if self._error is not None:
            raise self._error
        return self._values

    @property
    def usage(self) -> Usage:
        return Usage(sum(run.prompt_tokens for run in self._runs), 0, self._cached_tokens, 0)

    @property
    def run(self) -> Run | None:
        """How it ran, unless it reached no shard."""
        if not self._assignments:
            return None
        shard = self._assignments[-1].shard
        return Run(self.id, self._submitted_at, shard, self._continuations, self.usage, self._runs)

    def on_update(self, choice: _Input, update: SequenceUpdate) -> None:
        if update.finish_reason is FinishReason.ABORT:
            self.on_error(UnavailableError("An administrator has aborted the request."))
            return
        index, choice.finish_reason = choice.index, FinishReason.STOP
        if update.grammar_error == ADAPTER_GONE:
            self.on_error(UnknownAdapterError("model", self._adapter))
            return
        try:
            self._values[index] = np.frombuffer(update.vector, np.float32)
        except ValueError as error:  # of another model's size. It fails this request alone.
            self.on_error(error)
        tokens, waited = self._runs[index].prompt_tokens, update.queue_seconds
        self._runs[index] = ChoiceRun(
            tokens, 0, FinishReason.STOP, waited, update.preemptions, None, None
        )
        if update.cached_tokens:
            self._cached_tokens += update.cached_tokens
            self._metrics.cached_tokens.inc(update.cached_tokens)
        self._open -= 1
        if not self._open:
            self._ended.set()

    def on_error(self, error: Exception) -> None:
        self._error = self._error or error
        self._ended.set()

    def on_continued(self) -> None:
        if not self._continuations:  # this counts requests
            self._metrics.continuations.inc()
        self._continuations += 1

    def _batches(self) -> Iterator[range]:
        first, tokens = 0, 0
        for end, each in enumerate(self._inputs, 1):
            tokens += each.pooled.stop
            if end - first == _BATCH_INPUTS or tokens >= _BATCH_TOKENS or end == len(self._inputs):
                yield range(first, end)
                first, tokens = end, 0

    def _input(self, index: int, priority: int, salt: bytes) -> _Input:
        ids, pooled, images = self._inputs[index]
        request = SequenceRequest(
            f"{self.id}-{index}",
            ids if pooled.stop == len(ids) else PackedIds.of(ids[: pooled.stop]),
            max_tokens=0,
            images=images,
            priority=priority,
            cache_salt=salt,
            adapter=self._adapter,
            pooled_from=pooled.start,
        )
        return _Input(index, request, [], [])
