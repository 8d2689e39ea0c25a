"""How long a shard's steps take, by their number of drafts."""

from bisect import bisect_left
from collections import defaultdict, deque
from statistics import median_low
from typing import NamedTuple

# Steps whose mean drafts lie between the same two of these count as one length.
LENGTH_BOUNDS = (0, 0.25, 0.6, 1.4, 2.4, 3.5, 5.5, 8, 11.5)
_KEPT = 5
_SPED_UP = 0.8


class Point(NamedTuple):
    seconds: float
    drafts: float  # for each sequence, on average
    passes: int  # of the drafter


class StepTimes:
    """The latest times of the steps of one batch size."""

    def __init__(self) -> None:
        self._samples: defaultdict[int, deque[Point]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._slowest: dict[int, float] = {}  # that each of those has been

    @property
    def points(self) -> list[Point]:
        """A usual step of each length that has run twice, from the shortest on."""
        return [median_low(each) for _, each in sorted(self._samples.items()) if len(each) > 1]

    def note(self, point: Point) -> bool:
        """Record a step, and return whether its length is still new."""
        length = bisect_left(LENGTH_BOUNDS, point.drafts)
        (samples := self._samples[length]).append(point)
        if len(samples) < _KEPT:
            return True
        usual = median_low(samples).seconds
        self._slowest[length] = slowest = max(usual, self._slowest.get(length, 0))
        plain = median_low(self._samples[0]).seconds if 0 in self._samples else 0
        if sped_up := usual < _SPED_UP * max(
            slowest, plain
        ):  # so the other lengths' times would mislead
            self._samples.clear()
            self._slowest.clear()
            self._samples[length] = samples
        return sped_up


def size_class(sequences: int) -> int:
    """Return a batch size's class, two to each doubling. Within one, steps take about as long."""
    return (sequences * sequences).bit_length()
