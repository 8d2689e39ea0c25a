"""A shard's part in transfers: it lends the pages of prompts, and borrows those that it lacks.

These coroutines run on the event loop of the shard's server, and post their steps to the engine.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

from moesaic.cache.loans import Hold, Loans
from moesaic.core.loans import Keys, Lend, Loan, TransferError
from moesaic.core.sequence import SequenceRequest
from moesaic.engine.copies import LeaderCopies
from moesaic.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)

Then = Callable[[bool], None]


class Exchange:
    """The `PageExchange` of a real engine."""

    def __init__(
        self, scheduler: Scheduler, copies: LeaderCopies, post: Callable[[Callable[[], None]], None]
    ) -> None:
        """`post` has the engine's thread make a call, between two steps."""
        self._scheduler, self._copies, self._post = scheduler, copies, post
        assert copies.transfers is not None
        self._memories = copies.transfers.memories
        self._loans, self._counts = Loans(scheduler.cache), copies.transfer_counts

    @asynccontextmanager
    async def lend(self, keys: Keys) -> AsyncIterator[Loan]:
        hold = Hold()
        try:
            if not await self._ask(partial(self._loans.lend, hold, keys)):
                raise TransferError("its host tier no longer has them all")
            yield Loan(self._memories, hold.places)
        finally:
            self._post(partial(self._loans.release, hold))

    async def borrow(self, requests: Sequence[SequenceRequest], lend: Lend) -> None:
        """Do not cancel this, since ranks may be writing to the places that it holds."""
        hold, filled, counts, began = Hold(), False, self._counts, time.monotonic()
        counts["transferring"] += len(requests)
        try:
            if not await self._ask(partial(self._reserve, hold, requests)):
                raise TransferError(
                    "the host tier is too small (--kv-offloading-size), or is still growing"
                )
            if hold.keys:
                async with lend(hold.keys) as loan:
                    if not await self._ask(partial(self._copies.read, loan, hold.places)):
                        raise TransferError("a rank could not read them")
                filled = True
                counts["transfers"] += 1
                counts["transferred_bytes"] += self._copies.size_of(list(map(len, hold.keys)))
                counts["transfer_microseconds"] += round((time.monotonic() - began) * 1e6)
        except TransferError as error:
            counts["failed_transfers"] += 1
            logger.warning("A prompt's pages did not arrive, so it is computed again: %s.", error)
        finally:
            counts["transferring"] -= len(requests)
            self._post(partial(self._loans.release, hold, filled=filled))

    def _reserve(self, hold: Hold, requests: Sequence[SequenceRequest], then: Then) -> None:
        hits = [(self._scheduler.sequence_for(each), each.lent_tokens) for each in requests]
        self._loans.reserve(hold, hits, then)

    async def _ask(self, start: Callable[[Then], None]) -> bool:
        """Begin something on the engine's thread, and wait until it says how that went."""
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[bool] = loop.create_future()

        def settle(succeeded: bool) -> None:
            if not outcome.cancelled():
                outcome.set_result(succeeded)

        def then(succeeded: bool) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(settle, succeeded)

        self._post(partial(start, then))
        return await outcome
