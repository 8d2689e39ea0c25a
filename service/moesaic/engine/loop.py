"""Steps a rank on a thread of its own, for as long as its process lives."""

import os
import selectors
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import torch

from moesaic.core.control import Command, ServerState
from moesaic.core.errors import InvalidRequestError
from moesaic.core.sequence import SequenceRequest, SequenceUpdate
from moesaic.core.shard import ShardInfo, ShardStats
from moesaic.engine.copies import LeaderCopies
from moesaic.engine.engine import Engine
from moesaic.engine.exchange import Exchange
from moesaic.engine.guides import Guide
from moesaic.engine.rank import ReadyRank

_GROWTH_POLL_S = 0.1


class EngineLoop:
    """The `Shard` of a real engine. It sleeps until a command comes or another shard calls."""

    def __init__(self, engine: Engine) -> None:
        self.info: ShardInfo = engine.info
        self.stats: ShardStats = engine.stats()
        self._engine = engine
        self._growing = True  # the host tier, which the statistics follow even while idle
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._compiler = ThreadPoolExecutor(2, "grammars")
        self._compiling: set[str] = set()  # ids. An abort takes its own out.
        self._outcomes: deque[Future[str]] = deque()  # of the commands that it has given
        self._on_state: Callable[[ServerState], None] = lambda _: None
        self.pages: Exchange | None = None
        if isinstance(copies := engine.rank.copies, LeaderCopies) and copies.transfers:
            self.pages = Exchange(engine.scheduler, copies, self._post)
        self._doorbell = os.eventfd(0)
        self._wakers = selectors.DefaultSelector()
        self._wakers.register(self._doorbell, selectors.EVENT_READ)
        for peer in engine.rank.topology.links.peers:
            self._wakers.register(peer, selectors.EVENT_READ)

    def start(
        self,
        on_step: Callable[[list[SequenceUpdate]], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        _repeat(self._engine.rank, partial(self._turn, on_step), on_failure)

    def watch(self, on_state: Callable[[ServerState], None]) -> None:
        self._on_state = on_state

    def command(self, command: Command) -> Future[str]:
        outcome: Future[str] = Future()
        self._outcomes.append(outcome)
        self._post(partial(self._engine.orders.give, command))
        return outcome

    def submit(self, requests: Sequence[SequenceRequest]) -> None:
        sizes, pools = (0, 0), self._engine.rank.memory.capacity.pools
        if images := self._engine.rank.memory.capacity.images:
            sizes = images.max_tokens, images.vision.patches_per_token * images.vision.patch_bytes
        for earlier, request in zip([None, *requests], requests, strict=False):
            known = earlier is not None and request.shares_prompt(earlier)
            request.check(self.info.vocab_size, self.info.max_model_len, known_prompt=known)
            request.check_images(*sizes)
            if (request.pooled_from is not None) != pools:  # while a cluster changes its model
                raise InvalidRequestError("model", "is of another kind than the shard's")
        if any(request.is_guided for request in requests):  # compiling can take a second
            self._compiling.update(request.id for request in requests)
            self._compiler.submit(self._compile, requests)
        else:
            self._post(partial(self._engine.add, requests))

    def abort(self, ids: Sequence[str]) -> None:
        self._compiling.difference_update(ids)
        self._post(partial(self._engine.abort, ids))

    def _compile(self, requests: Sequence[SequenceRequest]) -> None:
        wanted = [request for request in requests if request.id in self._compiling]
        self._post(partial(self._add_compiled, wanted, self._engine.grammars.compile(wanted)))

    def _add_compiled(self, requests: Sequence[SequenceRequest], guides: dict[str, Guide]) -> None:
        self._engine.add([each for each in requests if each.id in self._compiling], guides)
        self._compiling.difference_update(request.id for request in requests)

    def _post(self, command: Callable[[], None]) -> None:
        self._inbox.put(command)
        os.eventfd_write(self._doorbell, 1)

    def _turn(self, on_step: Callable[[list[SequenceUpdate]], None]) -> None:
        engine, heartbeat = self._engine, self._engine.rank.topology.heartbeat
        called = False
        if not engine.has_work:
            heartbeat.rest()
            for waker, _ in self._wakers.select(_GROWTH_POLL_S if self._growing else None):
                if waker.fd == self._doorbell:
                    os.eventfd_read(self._doorbell)
                else:
                    called = True
        heartbeat.begin()
        while not self._inbox.empty():
            self._inbox.get()()
        updates = engine.step() if called or engine.has_work else []
        self._growing = engine.follow_growth()
        self.stats = engine.stats()
        if updates:
            on_step(updates)
        while engine.orders.due:
            self._obey(engine.orders.due.popleft(), on_step)

    def _obey(self, command: Command, on_step: Callable[[list[SequenceUpdate]], None]) -> None:
        engine, control = self._engine, self._engine.rank.control
        old = control.state
        outcome: Future[str] = self._outcomes.popleft() if engine.orders.gives else Future()
        try:
            report = engine.obey(command)
        except InvalidRequestError as error:
            outcome.set_exception(error)
            return
        self.stats = engine.stats()
        if updates := engine.take_updates():  # these tokens are of the old state
            on_step(updates)
        if control.state is not old:
            self._on_state(control.state)
        outcome.set_result(report)


def follow(rank: ReadyRank) -> None:
    """Start running the steps that the shard's first rank hands out."""
    _repeat(rank, rank.follow_step, lambda _: None)


def _repeat(
    rank: ReadyRank, turn: Callable[[], None], on_failure: Callable[[BaseException], None]
) -> None:
    def run() -> None:
        try:
            if rank.runner.device.type == "cuda":  # each thread starts on the first GPU
                torch.cuda.set_device(rank.runner.device)
            while True:
                turn()
        except BaseException as error:
            # Not logged here: one fault fails many ranks, and the group names the first.
            rank.topology.heartbeat.fail(error)
            on_failure(error)

    threading.Thread(target=run, name="engine", daemon=True).start()
