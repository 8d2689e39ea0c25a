"""Passes that pause at each all-to-all, so that other work can run while its tokens travel."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from moesaic.parallel.dispatch import Meanwhile

T = TypeVar("T")


class Trip(NamedTuple):
    exchange: Callable[[Meanwhile], Any]  # what it returns is sent into the pass
    own_work: Meanwhile = None  # that the pass can do meanwhile, and else does later


Paced = Generator[Trip, Any, T]


def run_alone(paced: Paced[T]) -> T:
    arrived = None
    while True:
        try:
            trip = paced.send(arrived)
        except StopIteration as stop:
            result: T = stop.value
            return result
        arrived = trip.exchange(trip.own_work)


class _Turns:
    def __init__(self, paced: Paced[None]) -> None:
        self._paced = paced
        self.arrived: Any = None
        self.trip: Trip | None = None

    def work(self) -> None:
        """Run up to the next trip, unless it waits there already."""
        if self.trip is None:
            try:
                self.trip = self._paced.send(self.arrived)
            except StopIteration:
                return


def run_in_turns(first: Paced[None], second: Paced[None]) -> None:
    """Run two passes with the same trips. One works while the other travels."""
    travels, works = _Turns(first), _Turns(second)
    travels.work()
    while (trip := travels.trip) is not None:
        travels.arrived, travels.trip = trip.exchange(works.work), None
        works.work()
        travels, works = works, travels
    works.work()
