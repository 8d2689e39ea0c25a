"""A pool of recurrent states: one for each running sequence, and the rest as snapshots."""

from collections import OrderedDict
from collections.abc import Callable
from enum import IntEnum
from heapq import merge
from itertools import islice
from operator import itemgetter


class Use(IntEnum):
    """What a snapshot is kept for, from the least likely to be hit."""

    OUTGROWN = 0  # in an output that has a later one
    SPARE = 1  # in a prompt that has a later one
    OUTPUT = 2
    TURN = 3  # where the next turn of its text will resume
    FORK = 4  # where other texts may part from it
    SHARED = 5  # where they have


# A snapshot's due date is this many requests away, for each state in the pool.
_LIFETIMES = {
    Use.OUTGROWN: -99,
    Use.SPARE: 0,
    Use.OUTPUT: 1.5,
    Use.TURN: 2,
    Use.FORK: 2,
    Use.SHARED: 8,
}


class StatePool:
    """Recurrent states, of which those that no sequence holds are kept as snapshots.

    A snapshot is named by the key of the page that it ends, and the one that is due first is
    evicted first. A busy shard has few states to spare and makes many snapshots, so plain LRU would
    lose even a system prompt's.
    """

    def __init__(self, num_states: int) -> None:
        self.num_states = num_states
        self.requests = 0  # its clock
        self.on_allocate: Callable[[list[int]], None] | None = None
        self._blank = list(reversed(range(num_states)))
        self._kept: dict[bytes, tuple[int, Use]] = {}
        self._due_dates: dict[Use, OrderedDict[bytes, float]] = {use: OrderedDict() for use in Use}

    @property
    def num_snapshots(self) -> int:
        return len(self._kept)

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._kept)

    def __contains__(self, key: bytes) -> bool:
        return key in self._kept

    def __getitem__(self, key: bytes) -> tuple[int, Use]:
        return self._kept[key]

    def has_room_for(self, use: Use) -> bool:
        """Whether a new snapshot would outlast the one that it replaces."""
        return bool(self._blank or (self._kept and self._first_due()[0] <= self._due_date(use)))

    def allocate(self) -> int:
        state = self._blank.pop() if self._blank else self._take(self._first_due()[1])
        if self.on_allocate:
            self.on_allocate([state])
        return state

    def due_first(self, count: int, at_least: Use) -> list[bytes]:
        """Return what `count` allocations would evict, were there no snapshots of a lesser use."""
        queues = (dates.items() for use, dates in self._due_dates.items() if use >= at_least)
        in_order = merge(*queues, key=itemgetter(1))
        return [key for key, _ in islice(in_order, max(count - len(self._blank), 0))]

    def release(self, state: int) -> None:
        self._blank.append(state)

    def publish(self, state: int, key: bytes, use: Use) -> None:
        if key in self._kept:
            self.release(state)
        else:
            self._kept[key], self._due_dates[use][key] = (state, use), self._due_date(use)

    def clear(self) -> None:
        self._blank += map(self._take, list(self._kept))

    def renew(self, key: bytes, use: Use) -> None:
        self.publish(self._take(key), key, use)

    def _take(self, key: bytes) -> int:
        state, use = self._kept.pop(key)
        del self._due_dates[use][key]
        return state

    def _due_date(self, use: Use) -> float:
        return self.requests + _LIFETIMES[use] * self.num_states

    def _first_due(self) -> tuple[float, bytes]:
        oldest = (next(iter(dates.items())) for dates in self._due_dates.values() if dates)
        return min((date, key) for key, date in oldest)
