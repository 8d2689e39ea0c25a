"""Chooses how many tokens each sequence drafts, from what steps have taken and accepted."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesaic.core.step import Capacity, StepPlan, StepResult
from moesaic.scheduling.acceptance import NUM_KINDS, Acceptance
from moesaic.scheduling.step_times import LENGTH_BOUNDS, Point, StepTimes, size_class

_PROBE_LOSS = 0.0025  # the share of the time that each sort of probe may waste
_PROBE_GAP = 16  # the fewest steps between two of a sort
_MARGIN = 0.01  # what each doubling of the drafts must gain, since times are noisy
# A further pass of the drafter, in plain steps. Only the trade between a few long drafts and many
# short ones rests on this guess: the measured times correct the rest.
_PASS_COST = 0.05
_CHOICE_LIFE = 32  # in plain steps. One with drafts teaches more, and counts for eight.
_BOUNDS = np.array(LENGTH_BOUNDS)

Lengths = NDArray[np.intp]  # a number of drafts for each kind of sequence
Floats = NDArray[np.float64]


class _Choice(NamedTuple):
    lengths: Lengths
    most: int  # among the kinds that are running
    period: int = 1  # in steps


class _Outlook:
    """What a batch can expect of some drafts."""

    def __init__(
        self, counts: NDArray[np.intp], chances: Floats, points: list[Point], passes: Floats
    ) -> None:
        """`counts` has the sequences of each kind, and `passes` the drafter's for each length."""
        self._counts, self._chances, self._sequences = counts, chances, int(counts.sum())
        self._plain = points[0].seconds
        pass_seconds = _PASS_COST * self._plain
        self._drafting = np.maximum(passes - 1, 0) * pass_seconds
        seconds, self._measured, their_passes = np.array(points).T
        self._rest = seconds - np.maximum(their_passes - 1, 0) * pass_seconds
        self._is_measured = np.zeros(1 + len(LENGTH_BOUNDS), bool)
        self._is_measured[_BOUNDS.searchsorted(self._measured)] = True

    def best(self, room: int) -> Lengths:
        """Fill rows in the order of their chances, as far and as deep as is quickest."""
        most, sequences = self._chances.shape[1], self._sequences
        running = np.flatnonzero(self._counts)
        chances = self._chances[running].ravel()
        order = (-chances).argsort(kind="stable")
        chances, kinds, depths = chances[order], running[order // most], order % most + 1
        # By the greatest depth allowed, and by the last draft taken.
        taken = (depths <= np.arange(1, most + 1)[:, None]) * self._counts[kinds]
        drafts, tokens = taken.cumsum(1), sequences + (taken * chances).cumsum(1)
        deepest = np.maximum.accumulate((taken > 0) * depths, 1)
        speeds = tokens / self._seconds(drafts / sequences, deepest)
        speeds /= 1 + _MARGIN * (1 + np.log2(1 + drafts / sequences))
        # Lengths at most double, until they stop gaining.
        speeds[drafts > min(room, sequences * (2 * self._measured[-1] + 1))] = 0
        depth, last = np.unravel_index(speeds.argmax(), speeds.shape)
        if speeds[depth, last] <= sequences / self._plain:
            return np.zeros(NUM_KINDS, np.intp)
        lengths: Lengths = (self._chances[:, : depth + 1] >= chances[last]).sum(1)
        return lengths

    def most(self, lengths: Lengths) -> int:
        return int(lengths[self._counts > 0].max())

    def tokens_and_seconds(self, lengths: Lengths) -> tuple[float, float]:
        drafted = np.arange(self._chances.shape[1]) < lengths[:, None]
        tokens = self._sequences + self._counts @ (self._chances * drafted).sum(1)
        drafts = self._counts @ lengths / self._sequences
        return float(tokens), float(self._seconds(drafts, np.array(self.most(lengths))))

    def _seconds(self, drafts: Floats, deepest: NDArray[np.intp]) -> Floats:
        """A length that has not run is hoped to cost no more than the next shorter one."""
        hoped = self._rest[self._measured.searchsorted(drafts, "right") - 1]
        known = np.interp(drafts, self._measured, self._rest)
        rest = np.where(self._is_measured[_BOUNDS.searchsorted(drafts)], known, hoped)
        seconds: Floats = np.maximum(rest + self._drafting[deepest], self._plain)
        return seconds


class DraftPolicy:
    """A shard's vote on the longest draft, and each of its sequences' lengths.

    It probes other lengths by the group's step count, so all shards do so together.
    """

    def __init__(self, capacity: Capacity, passes: Callable[[int], int], *, adaptive: bool) -> None:
        """`passes` says how often the drafter runs for a number of drafts."""
        self._capacity, self._adaptive = capacity, adaptive and capacity.max_drafts > 0
        self._passes = np.array([0, *map(passes, range(1, 1 + capacity.max_drafts))], float)
        self.acceptance = Acceptance(capacity)
        self._times: defaultdict[int, StepTimes] = defaultdict(StepTimes)
        self._none = _Choice(np.zeros(NUM_KINDS, np.intp), 0)
        self._chosen = self._none
        self._choices: dict[tuple[bytes, int], _Choice] = {}  # by the batch's kinds, and the probe
        self._age = 0  # of those

    @property
    def wanted(self) -> list[int] | None:
        """Each slot's number of drafts by the last vote, or None for as many as fit."""
        if not self._adaptive:
            return None
        wanted: list[int] = self._chosen.lengths[self.acceptance.kinds].tolist()
        return wanted

    def vote(self, sequences: int, step: int) -> int:
        """Return the longest draft that suits a shard with this many sequences."""
        if not self._adaptive:
            return self._capacity.drafts_that_fit(sequences)
        if not sequences or not len(slots := self.acceptance.slots):
            self._chosen = self._none
            return self._capacity.max_drafts  # it has no decodes, so its peers may choose
        counts = np.bincount(self.acceptance.kinds[slots], minlength=NUM_KINDS)
        probe = -step % _PROBE_GAP
        chosen = self._choice(counts, probe) if 1 <= probe <= 3 else None
        if chosen is None or (step + probe) % chosen.period:
            chosen = self._choice(counts, 0)
        self._chosen = chosen
        return chosen.most

    def begin(self, plan: StepPlan) -> None:
        """Take in a plan as it is launched. Each must come to `note`, in the same order."""
        if self._capacity.max_drafts:
            self.acceptance.begin(plan)

    def note(self, plan: StepPlan, result: StepResult, seconds: float | None) -> None:
        """Learn from a step. `seconds` is None if more than this plan's decodes took the time."""
        if not self._capacity.max_drafts:
            return
        self.acceptance.note(plan, result)
        self._age += 8 if plan.drafts else 1
        if seconds is not None and (sequences := len(plan.decodes)):
            drafts, passes = plan.num_decode_rows / sequences - 1, int(self._passes[plan.drafts])
            if self._times[size_class(sequences)].note(Point(seconds, drafts, passes)):
                self._age = _CHOICE_LIFE
        if self._age >= _CHOICE_LIFE:
            self._choices.clear()
            self._age = 0

    def _choice(self, counts: NDArray[np.intp], probe: int) -> _Choice:
        if (choice := self._choices.get(key := (counts.tobytes(), probe))) is None:
            self._choices[key] = choice = self._choose(counts, probe)
        return choice

    def _choose(self, counts: NDArray[np.intp], probe: int) -> _Choice:
        """Return the best lengths, or for a probe longer ones, shorter ones or none."""
        sequences = int(counts.sum())
        points = self._times[size_class(sequences)].points
        room = self._capacity.max_verify_rows - sequences
        if room <= 0 or not points or points[0].drafts:  # plain steps are measured first
            return self._none
        chances = self.acceptance.chances()
        if not counts @ chances[:, 0]:
            return self._none
        outlook = _Outlook(counts, chances, points, self._passes)
        if not probe:
            return _Choice(best := outlook.best(room), outlook.most(best))
        best = self._choice(counts, 0).lengths
        longer = np.minimum(best + best // 2 + 1, (chances > 0).sum(1))
        other = (longer, best * 2 // 3, self._none.lengths)[probe - 1]
        (tokens, seconds), (its_tokens, its_seconds) = map(
            outlook.tokens_and_seconds, (best, other)
        )
        lost_steps = max(its_seconds / seconds - its_tokens / tokens, 0)
        period = _PROBE_GAP << int(lost_steps / _PROBE_LOSS / _PROBE_GAP).bit_length()
        return _Choice(other, outlook.most(other), period)
