"""The host tier across a shard's ranks: the first hands out copies, and all report their ends.

Reports come over the links that carry steps the other way. Nobody waits for one, and they are only
looked for while a copy runs or the tier grows.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from moesaic.cache.host_tier import HostTier
from moesaic.core.copies import Move, Progress
from moesaic.core.loans import Loan, RankMemory
from moesaic.engine.transfer_startup import Transfers
from moesaic.parallel.links import Link
from moesaic.runner.copier import Copier
from moesaic.runner.transport import Transport

_COPIES, _READ = b"C", b"R"  # no step's message begins so
_POLL_S = 0.001
_TRANSFER_COUNTS = (
    "transferring",
    "transfers",
    "failed_transfers",
    "transferred_bytes",
    "transfer_microseconds",
)


class LeaderCopies:
    """The first rank's side. A copy has ended once it has on every rank."""

    def __init__(
        self, copier: Copier, followers: Sequence[Link], transfers: Transfers | None = None
    ) -> None:
        self.copier, self._followers, self.transfers = copier, followers, transfers
        self._transport = transfers.transport if transfers else None
        self.transfer_counts = dict.fromkeys(_TRANSFER_COUNTS, 0)
        ranks = range(1 + len(followers))
        self._latest = [Progress((), True, (0,) * len(copier.pools)) for _ in ranks]
        self._outcomes: list[deque[bool]] = [deque() for _ in ranks]
        self._reads: list[deque[bool]] = [deque() for _ in ranks]
        self._running = 0
        self.reading: deque[Callable[[bool], None]] = deque()  # what to tell of each read's end
        self.growing = True
        self.places: Sequence[int] = self._latest[0].places  # that every rank has ready

    def serve(self, tier: HostTier) -> None:
        """Work for this scheduler's tier from now on."""
        self._tier = tier
        tier.grow(self.places)

    def start(self) -> None:
        """Start what the last plan asked for. Its step must not have been handed out yet."""
        if copies := self._tier.take_copies():
            message = _COPIES + msgpack.packb(copies) if self._followers else b""
            for follower in self._followers:
                follower.send(message)
            for copy in copies:
                self.copier.start(copy)
            self._running += len(copies)

    def read(
        self, loan: Loan, places: Sequence[Sequence[int]], then: Callable[[bool], None]
    ) -> None:
        """Have every rank fill these places from a loan, and say whether all succeeded."""
        assert self._transport is not None
        for follower in self._followers:
            follower.send(_READ + msgpack.packb((*loan, places)))
        self._transport.start(loan, places)
        self.reading.append(then)

    def collect(self) -> None:
        """Tell the tier what the ranks have reported so far."""
        if not self._running and not self.growing and not self.reading:
            return
        self._note(0, _progress(self.copier, self._transport))
        for rank, follower in enumerate(self._followers, 1):
            while follower.has_message():
                self._note(rank, Progress(*msgpack.unpackb(follower.receive())))
        if self.growing:
            self.growing = any(each.growing for each in self._latest)
            self.places = list(map(min, zip(*(each.places for each in self._latest), strict=True)))
            self._tier.grow(self.places)
        while all(self._outcomes):
            self._running -= 1
            self._tier.settle(min(each.popleft() for each in self._outcomes))
        while all(self._reads):
            self.reading.popleft()(min(each.popleft() for each in self._reads))

    def pause(self) -> None:
        """With no step to run, give the copies a moment."""
        if self._running or self.reading:
            time.sleep(_POLL_S / 2)

    def finish(self) -> None:
        """Wait until no copy runs. That includes those that the last commit has planned."""
        self.start()
        while self._running:
            self.pause()
            self.collect()

    def stats(self) -> dict[str, Any]:
        """Return the tier's fields of `ShardStats`."""
        tier = self._tier
        return {
            "host_used_bytes": self.size_of([pool.num_cached for pool in tier.pools]),
            "host_total_bytes": self.size_of(self.places),
            "host_stored_bytes": self.size_of(tier.stored),
            "host_loaded_bytes": self.size_of(tier.loaded),
            "failed_copies": tier.failures,
            **self.transfer_counts,
        }

    def size_of(self, pages: Sequence[int]) -> int:
        """Return the size of so many pages of each pool, over all ranks."""
        sizes = (n * pool.page_bytes for n, pool in zip(pages, self.copier.pools, strict=True))
        return len(self._latest) * sum(sizes)

    def _note(self, rank: int, progress: Progress) -> None:
        self._latest[rank] = progress
        self._outcomes[rank] += progress.outcomes
        self._reads[rank] += progress.reads


class FollowerCopies:
    """Another rank's side. It stands in for the link to the leader, and passes only steps on."""

    def __init__(self, copier: Copier, leader: Link, transfers: Transfers | None = None) -> None:
        self.copier, self._leader = copier, leader
        self._transport = transfers.transport if transfers else None
        self._reported: tuple[bool, Sequence[int]] = True, ()

    def receive(self) -> bytes:
        while True:
            while self._report() and not self._leader.has_message(_POLL_S):
                pass
            if (message := self._leader.receive()).startswith(_COPIES):
                for copy in msgpack.unpackb(message[len(_COPIES) :]):
                    self.copier.start(list(map(Move._make, copy)))
            elif self._transport and message.startswith(_READ):
                ranks, theirs, ours = msgpack.unpackb(message[len(_READ) :])
                self._transport.start(Loan(list(map(RankMemory._make, ranks)), theirs), ours)
            else:
                return message

    def _report(self) -> bool:
        """Send any news, and return whether there will be more."""
        reading = self._transport and self._transport.busy
        if not self.copier.busy and not reading and not self._reported[0]:
            return False
        progress = _progress(self.copier, self._transport)
        if progress.outcomes or progress.reads or progress[1:3] != self._reported:
            self._leader.send(msgpack.packb(progress))
            self._reported = progress[1:3]
        return True


def _progress(copier: Copier, transport: Transport | None) -> Progress:
    progress = copier.progress()
    return progress._replace(reads=transport.outcomes()) if transport else progress
