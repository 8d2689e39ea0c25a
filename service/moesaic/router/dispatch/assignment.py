"""Keeps a request's open choices running on a shard, and moves them when that shard is lost.

With prefill groups, a long prompt's first shard gives one token, and the request then moves on.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from typing import Generic, Protocol, TypeVar

from moesaic.core.errors import UnavailableError
from moesaic.core.sequence import FinishReason, SequenceRequest, SequenceUpdate, TokenLogprobs
from moesaic.core.shard import ShardKey
from moesaic.router.dispatch.roles import can_swap, until_handover
from moesaic.router.dispatch.shard_pool import Needs, Route, ShardPool
from moesaic.router.errors import AbandonedError

# A request that had gained no token may be what brought its group down. Such suspects go on one at
# a time, so the one whose next group fails before its first token is given up, and no other.
_MAX_FRUITLESS = 2


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """How often, and for how long, a request that has lost its shard is tried again."""

    max_retries: int
    wait_s: float
    # False on one machine, where a group stops on purpose only with the whole server.
    stopped_groups_return: bool
    suspects: asyncio.Lock = field(default_factory=asyncio.Lock)


class Choice(Protocol):
    """A sequence, and what its shards have made of it so far."""

    index: int
    request: SequenceRequest
    token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None


C = TypeVar("C", bound=Choice, contravariant=True)


class Owner(Protocol[C]):
    """What an `Assignment` reports to: the request's `Generation`, or its `Vectors`."""

    def on_update(self, choice: C, update: SequenceUpdate) -> None: ...

    def on_error(self, error: Exception) -> None: ...

    def on_continued(self) -> None: ...


class Assignment(Generic[C]):
    """Runs a request's sequences on one shard at a time, under new ids after each move."""

    def __init__(
        self, shards: ShardPool, policy: RetryPolicy, route: Route, owner: Owner[C]
    ) -> None:
        self._shards, self._policy, self._route, self._owner = shards, policy, route, owner
        self._open: dict[str, C] = {}
        self._stays = count(1)
        self._moving: asyncio.Task[None] | None = None
        self._failed_groups: set[str] = set()
        self._fruitless = 0  # failures in a row, with no token between them
        self._stalled_at: float | None = None  # of the first loss since the last token
        self._gained = False  # whether a token has come from the current shard
        self._on_trial = False  # whether it holds the lock `RetryPolicy.suspects`
        self.weight_version = route.weight_version  # behind its latest tokens
        self._lent: dict[int, int] = {}  # by choice: the tokens that its prefill shard has on offer
        self._aborts: int | None = None  # the server's count, as of its latest update
        self._suspended = False

    @property
    def shard(self) -> ShardKey:
        """The shard that it was last sent to."""
        return self._route.key

    def start(self, choices: Sequence[C]) -> None:
        self._open = {choice.request.id: choice for choice in choices}
        for earlier, choice in pairwise(choices):
            if choice.request.choice:  # a shard scores a prompt once, before its later choices run
                choice.prompt_logprobs = earlier.prompt_logprobs
        self._send(self._route, [choice.request for choice in choices], may_hand_over=True)

    def suspend(self) -> None:
        """Free the shard. The choices stay open, for `resume`."""
        self._suspended = True
        if self._moving is not None:
            self._moving.cancel()
        self._route.connection.abort(list(self._open))
        self._end_trial()

    def resume(self, *, wait: bool = True) -> None:
        self._suspended = False
        self._moving = asyncio.create_task(self._move(wait))

    def on_update(self, update: SequenceUpdate) -> None:
        choice = self._open[update.id]
        self.weight_version = self._route.weight_version
        self._aborts = self._route.connection.state.aborts
        if (update.token_ids or update.vector) and not self._gained:
            self._gained, self._fruitless, self._stalled_at = True, 0, None
            self._end_trial()
        self._owner.on_update(choice, update)
        if choice.finish_reason:
            del self._open[update.id]
            self._route.connection.abort([update.id])
            self._lent.pop(choice.index, None)
        elif update.lent_tokens is not None:
            self._lent[choice.index] = update.lent_tokens
        if self._lent and len(self._lent) == len(self._open) and not self._suspended:
            # While its prefill shard serves, so does the server, and a lost group will return.
            serving = self._route.connection.accepting
            self.resume(wait=self._policy.stopped_groups_return or serving)

    def on_error(self, error: Exception) -> None:
        self._owner.on_error(error)

    def on_lost(self, *, planned: bool) -> None:
        policy, group, now = self._policy, self._route.key.group, time.monotonic()
        self._lent = {}
        # A group's other shards may outlive the first by a moment. That is one failure.
        if not planned and group not in self._failed_groups:
            self._failed_groups.add(group)
            self._fruitless += not self._gained
        failures = len(self._failed_groups)
        if not policy.max_retries:
            self.on_error(UnavailableError("The request's shard is gone."))
        elif failures > policy.max_retries or self._fruitless >= _MAX_FRUITLESS:
            self.on_error(AbandonedError(failures))
        elif self._stalled_at is not None and now - self._stalled_at > policy.wait_s:
            self.on_error(self._no_shard())
        else:
            self._stalled_at = self._stalled_at or now
            self.resume(wait=policy.stopped_groups_return or not planned)
            self._owner.on_continued()

    async def _move(self, wait: bool) -> None:
        requests = [choice.request for choice in self._open.values()]
        needs = Needs(
            self._route.connection.info.revision,
            max(len(request.prompt_ids) + request.max_tokens for request in requests),
            self._failed_groups,
            self._route.connection.info if self._lent else None,
        )
        deadline = asyncio.get_running_loop().time() + self._policy.wait_s * wait
        try:
            if self._fruitless and not self._on_trial:
                self._on_trial = await self._policy.suspects.acquire()
            async with asyncio.timeout_at(deadline):
                route = await self._shards.pick_again(self._route, len(requests), needs)
            self._submit(route)
        except TimeoutError:
            self.on_error(self._no_shard() if wait else UnavailableError("The server has stopped."))
        except Exception as error:
            self.on_error(error)

    def _end_trial(self) -> None:
        if self._on_trial:
            self._on_trial = False
            self._policy.suspects.release()

    def _submit(self, route: Route) -> None:
        stay, requests, last = next(self._stays), [], self._route
        lent, self._lent = self._lent, {}
        borrows = lent and route.key != last.key
        borrows = borrows and can_swap(last.connection.info, route.connection.info)
        for choice in (choices := list(self._open.values())):
            id_ = f"{choice.request.id}-{stay}"
            request = replace(choice.request, id=id_, has_moved=not lent, aborts=self._aborts)
            if borrows:
                tokens = lent.get(choice.index, 0)
                request = replace(request, lender=last.connection.lender, lent_tokens=tokens)
            if choice.token_ids:
                request = replace(request, output_ids=(*choice.token_ids,), prompt_logprobs=None)
            elif request.prompt_logprobs is not None:
                choice.prompt_logprobs.clear()
            requests.append(request)
        self._open = {request.id: choice for request, choice in zip(requests, choices, strict=True)}
        # A prefill shard's token would clear a suspect of having brought down a decode group.
        may_hand_over = not lent and (last.hands_over or not self._fruitless)
        self._send(route, requests, may_hand_over=may_hand_over)

    def _send(self, route: Route, requests: list[SequenceRequest], *, may_hand_over: bool) -> None:
        if may_hand_over and (info := route.connection.info).role == "decode":
            short = list(map(until_handover, requests))
            context = max(len(request.prompt_ids) + request.max_tokens for request in short)
            needs = Needs(info.revision, context, self._failed_groups)
            if first := self._shards.pick_prefill(route, len(short), needs):
                route, requests = first, short
        self._route, self._gained = route, False
        route.connection.submit(requests, self)
        route.mark_sent()

    def _no_shard(self) -> UnavailableError:
        return UnavailableError(
            "The request's shard is gone, and no other with the same revision of the model "
            f"took it over in {self._policy.wait_s:g} s."
        )
