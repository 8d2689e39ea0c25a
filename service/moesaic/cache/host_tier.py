"""The host tier's bookkeeping: what lies in host memory, and what is on its way there or back.

A copy starts after the steps that were planned before it, and no step waits for one. So a copy and
a later step may run at the same time, and two rules keep that safe:

1. A page that a copy writes is held, and unpublished, until every rank has reported that copy.
2. If a step is given a page that a copy may still read, the host forgets what that copy wrote.

Copies run in order, so they never disturb each other, and the host's places need no holding.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from math import ceil

from moesaic.cache.full import FullGroup
from moesaic.cache.page_pool import PagePool
from moesaic.cache.sequence import Sequence
from moesaic.cache.state import StateGroup
from moesaic.cache.state_pool import Use
from moesaic.core.copies import Copy, Move
from moesaic.core.step import Capacity, pages_for

# Pages are stored shortly before their eviction, so that the tiers hold few twice: at most this
# share of the host's.
AHEAD_SHARE = 1 / 4
_SMALLEST_STORE = 64  # pages
_STORES_AT_ONCE = 2


@dataclass(slots=True, eq=False)
class Transfer:
    """A copy, from its planning until its pages are handed on. Its dictionaries are by pool."""

    moves: list[Move] = field(default_factory=list)
    reads: dict[int, dict[int, bytes]] = field(default_factory=dict)  # by page
    writes: dict[int, dict[bytes, int]] = field(default_factory=dict)  # by key
    # Held for a sequence: the pages of its hit, and those for the rest of its prompt.
    hits: dict[int, list[int]] = field(default_factory=dict)
    spares: dict[int, list[int]] = field(default_factory=dict)
    ended: bool = False
    failed: bool = False
    wanted: bool = True
    waiting: list[Callable[[], None]] = field(default_factory=list)  # for its end


class HostTier:
    """A pool on the host for each of the device's, and the copies between them."""

    def __init__(
        self, groups: list[FullGroup], states: StateGroup | None, capacity: Capacity
    ) -> None:
        self._groups, self._states = groups, states
        self.pools = [PagePool(0) for _ in range(len(groups) + bool(states))]
        self.stored, self.loaded = [0] * len(self.pools), [0] * len(self.pools)
        self.failures = 0
        self._reserve = capacity.max_sequences
        self._largest_store = max(2 * pages_for(capacity.max_step_tokens), _SMALLEST_STORE)
        self._running: deque[Transfer] = deque()
        self._unsent: list[Copy] = []
        for number, group in enumerate(groups):
            group.pool.on_allocate = partial(self._overwrite, number)
        if states:
            states.pool.on_allocate = partial(self._overwrite, len(groups))

    @property
    def has_work(self) -> bool:
        pages_due = map(self._due, range(len(self._groups)))
        return bool(self._running or self._snapshots_due()) or any(pages_due)

    def grow(self, places: Iterable[int]) -> None:
        for pool, count in zip(self.pools, places, strict=True):
            pool.grow(count)

    def take_copies(self) -> list[Copy]:
        """Return the copies planned since the last call. They must start before the next step."""
        copies, self._unsent = self._unsent, []
        return copies

    def would_lose(self, demands: list[int]) -> bool:
        """Whether taking so many pages would evict some that have yet to reach the host."""
        ahead = [each for each in self._running if not each.hits]
        for number, group in enumerate(self._groups):
            if not self.pools[number].num_pages:
                continue
            storing = sum(len(each.reads.get(number, ())) for each in ahead)
            pool = group.pool
            if demands[number] > max(pool.num_disposable - storing, pool.num_blank):
                return True
        return False

    def fetch(self, sequence: Sequence, start: int, demands: list[int]) -> Transfer:
        """Plan the copy after which a sequence can resume at `start`, and hold its room.

        If an earlier copy brings any of that, this one only waits for it, and holds nothing.
        """
        keys = [group.hit_keys(sequence, start) for group in self._groups]
        missing = [list(group.pool.missing(keys[n])) for n, group in enumerate(self._groups)]
        if self._states:
            key = sequence.key_at(start) if start else None
            missing.append([] if key is None or key in self._states.pool else [key])
        transfer = Transfer()
        incoming = ((n, each) for other in self._running for n, each in other.writes.items())
        if all(each.keys().isdisjoint(missing[number]) for number, each in incoming):
            for number, group in enumerate(self._groups):
                hits = group.pool.find(keys[number])
                fresh = demands[number] - len(hits) + group.pool.count_held(hits)
                self._fetch_pages(transfer, number, hits, missing[number], fresh)
            if self._states and start:
                self._fetch_snapshot(transfer, self._states, sequence.key_at(start))
        self._send(transfer)
        return transfer

    def free_spares(self, transfer: Transfer) -> None:
        """Before a fetched sequence's admission, give back the room that it will now take."""
        for number, pages in transfer.spares.items():
            self._groups[number].pool.release(pages)
        transfer.spares = {}
        if self._states:
            for key, state in transfer.writes.pop(len(self._groups), {}).items():
                if transfer.failed:
                    self._states.pool.release(state)
                else:
                    self._states.pool.publish(state, key, Use.TURN)

    def let_go(self, transfer: Transfer) -> None:
        """Release all that a fetch holds, as soon as it has ended."""
        transfer.wanted = False
        if transfer.ended:
            self.free_spares(transfer)
            for number, pages in transfer.hits.items():
                self._groups[number].pool.release(pages)

    def store_ahead(self) -> None:
        """Plan a copy of what will be evicted soon. No page of the plan being made may be free."""
        if len(self._running) >= _STORES_AT_ONCE:
            return
        transfer = None
        for number in range(len(self._groups)):
            if count := self._due(number):
                self._retire(transfer := transfer or Transfer(), number, count)
        if self._states and (ahead := self._snapshots_due()):
            soon = self._states.leaving_soon(ahead)
            if keys := list(self.pools[-1].missing(soon)):
                states = [soon[key] for key in keys]
                self._store(transfer := transfer or Transfer(), len(self._groups), states, keys)
        if transfer and transfer.moves:
            self._send(transfer)

    def store_hit(self, keys: list[list[bytes]], until: float) -> None:
        """Plan a copy of what the host lacks of a hit's keys, by pool. They stay on the device."""
        transfer = Transfer(wanted=False)
        for number, own in enumerate(keys):
            if self._states and number == len(self._groups):
                here = {key: self._states.pool[key][0] for key in own if key in self._states.pool}
            else:
                pool = self._groups[number].pool
                own = [key for key in reversed(own) if key in pool]
                here = dict(zip(own, pool.find(own), strict=True))
            self._store(transfer, number, list(here.values()), list(here), until)
        for number, group in enumerate(self._groups):  # or the next prompt could take them
            transfer.hits[number] = list(transfer.reads.get(number, ()))[::-1]
            group.pool.share(transfer.hits[number])
        if transfer.moves:
            self._send(transfer)

    def after_copies(self, places: list[list[int]], then: Callable[[], None]) -> None:
        """Make a call once no copy that is now planned uses these places of each pool."""
        used = list(map(set, places))
        for transfer in reversed(self._running):
            if any(not used[move.pool].isdisjoint(move.places) for move in transfer.moves):
                return transfer.waiting.append(then)
        then()

    def settle(self, succeeded: bool) -> None:
        """Take note that the oldest copy has ended on every rank."""
        if not succeeded:  # later copies may have read what it did not write
            self.failures += 1
            for pool in self.pools:
                pool.forget()
            for each in self._running:
                each.failed = True
        transfer = self._running.popleft()
        transfer.ended = True
        for number, group in enumerate(() if transfer.failed else self._groups):
            if written := transfer.writes.get(number):
                group.pool.publish(list(written.values()), list(written))
        if not transfer.wanted:
            self.let_go(transfer)
        for then in transfer.waiting:
            then()

    def _due(self, number: int) -> int:
        """Return how many of a group's pages to store now."""
        pool = self._groups[number].pool
        ahead = min(pool.num_pages // 2, int(self.pools[number].num_pages * AHEAD_SHARE))
        if (ready := pool.num_disposable) >= ahead:
            return 0
        count = min(min(ahead, pool.num_free) - ready, self._largest_store)
        return count if count >= min(ahead // 8, _SMALLEST_STORE) else 0

    def _snapshots_due(self) -> int:
        """Return how far ahead to look for snapshots to store, or 0 if it is too soon again."""
        if self._states is None:
            return 0
        most = min(self._states.pool.num_states / 2, self.pools[-1].num_pages * AHEAD_SHARE)
        return ceil(most) if self._states.changes > most // 4 else 0

    def _fetch_pages(
        self, transfer: Transfer, number: int, hits: list[int], keys: list[bytes], fresh: int
    ) -> None:
        pool, host = self._groups[number].pool, self.pools[number]
        pool.share(hits)
        places = host.find(keys)
        host.share(places)  # or this copy's own stores could take them
        # The first pages to go are left for the decodes, which cannot wait for this copy.
        reserve = min(self._reserve, pool.num_free - fresh, pool.num_pages // 64)
        self._retire(transfer, number, max(reserve + fresh - pool.num_disposable, 0))
        pages = pool.allocate(reserve + fresh, for_copy=True)
        pool.release(pages[:reserve])
        written = pages[reserve : reserve + len(keys)]
        transfer.hits[number] = hits + written
        transfer.spares[number] = pages[reserve + len(keys) :]
        self._load(transfer, number, written, keys, places)
        # A page that stays on the host need not be stored again, but a small host needs the room.
        host.release(places, evict_first=host.num_pages < 2 * pool.num_pages)

    def _fetch_snapshot(self, transfer: Transfer, states: StateGroup, key: bytes) -> None:
        if key in states.pool:
            states.pool.renew(key, max(states.pool[key][1], Use.TURN))  # to outlast the copy
            return
        host = self.pools[-1]
        places = host.find([key])
        self._load(transfer, len(self._groups), [states.take_state()], [key], places)
        host.share(places)
        host.release(places, evict_first=True)  # its text has now gone past it

    def _retire(self, transfer: Transfer, number: int, count: int) -> None:
        for pages, keys, until in self._groups[number].pool.retire(count):
            self._store(transfer, number, pages, keys, until)

    def _store(
        self, transfer: Transfer, number: int, pages: list[int], keys: list[bytes], until: float = 0
    ) -> None:
        """Store those that the host lacks. They come in the order in which to evict them."""
        host = self.pools[number]
        host.share(known := host.find(keys))
        new = list(host.missing(keys)) if known else keys
        room = host.num_free if until else host.num_free - host.num_kept
        new = new[max(len(new) - room, 0) :]
        if len(new) < len(keys):
            pages = list(map(dict(zip(keys, pages, strict=True)).__getitem__, new))
        host.publish(places := host.allocate(len(new)), new)
        if new:
            transfer.moves.append(Move(number, True, pages, places))
            transfer.reads.setdefault(number, {}).update(zip(pages, new, strict=True))
            self.stored[number] += len(new)
        host.release(host.find(reversed(keys)) if known else places[::-1], until=until)

    def _load(
        self,
        transfer: Transfer,
        number: int,
        pages: list[int],
        keys: list[bytes],
        places: list[int],
    ) -> None:
        if keys:
            transfer.moves.append(Move(number, False, pages, places))
            transfer.writes[number] = dict(zip(keys, pages, strict=True))
            self.loaded[number] += len(keys)

    def _send(self, transfer: Transfer) -> None:
        self._running.append(transfer)
        self._unsent.append(transfer.moves)

    def _overwrite(self, number: int, pages: list[int]) -> None:
        """Keep the second rule, for pages that a step has just been given."""
        for transfer in self._running:
            if (reads := transfer.reads.get(number)) and (raced := reads.keys() & pages):
                keys = [reads.pop(page) for page in raced]
                self.pools[number].forget(keys)
                for other in self._running:
                    other.failed |= not other.writes.get(number, {}).keys().isdisjoint(keys)
