"""Steps an engine on a thread of its own, and takes work from other threads."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

from moesaic.core.sequence import SequenceRequest, SequenceUpdate
from moesaic.core.shard import ShardInfo, ShardStats

if TYPE_CHECKING:
    from moesaic.engine.engine import Engine

logger = logging.getLogger(__name__)


class EngineLoop:
    """The `Shard` of a real engine. It sleeps while there is no work."""

    def __init__(self, engine: "Engine") -> None:
        self.info: ShardInfo = engine.info
        self.stats: ShardStats = engine.stats()
        self._engine = engine
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(
        self,
        on_step: Callable[[list[SequenceUpdate]], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        def run() -> None:
            try:
                while self._take_commands():
                    updates = self._engine.step()
                    self.stats = self._engine.stats()
                    if updates:
                        on_step(updates)
            except BaseException as error:
                logger.exception("The engine failed")
                on_failure(error)

        self._thread = threading.Thread(target=run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[SequenceRequest]) -> None:
        for request in requests:
            request.check(self.info.vocab_size, self.info.max_model_len)
        self._inbox.put(partial(self._engine.add, requests))

    def abort(self, ids: Sequence[str]) -> None:
        self._inbox.put(partial(self._engine.abort, ids))

    def stop(self) -> None:
        self._inbox.put(None)
        if self._thread is not None:
            self._thread.join()

    def _take_commands(self) -> bool:
        """Run what is queued, waiting for a command if idle. False means stop."""
        wait = not self._engine.has_work
        while wait or not self._inbox.empty():
            if (command := self._inbox.get()) is None:
                return False
            command()
            wait = False
        return True
