"""How likely each sequence's drafts are to be accepted."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from moesaic.core.step import MAX_DRAFTS, REJECTED, Capacity, StepPlan, StepResult

# A sequence's record is the share of its last few drafts that passed. These cut it into tiers,
# and one more is for sequences that have had none.
_TIER_BOUNDS = np.array([0.1, 0.4, 0.8])
_TIER_SHARES = np.array([0.0, 0.25, 0.5, 0.9, 0.25])[:, None]  # to expect, until a tier has counts
_TIERS = len(_TIER_SHARES)
_NEW = _TIERS - 1
# A text drafter says how many of its next drafts are worth a row. That is graded by its bits.
_GRADES = np.array([strength.bit_length() for strength in range(1 + MAX_DRAFTS)])
NUM_KINDS = (1 + _GRADES[-1]) * _TIERS
_MEMORY = 0.995  # what a step leaves of the counts
_PRIOR = 3.0  # the drafts that an expectation counts for


class Acceptance:
    """Sorts sequences into kinds, by grade and tier, and counts what each kind's drafts do.

    So a record or a grade counts only as far as it has foretold acceptance.
    """

    def __init__(self, capacity: Capacity) -> None:
        most, slots = capacity.max_drafts, capacity.max_sequences
        self.drafted, self.accepted = np.zeros((2, most), np.int64)  # by position
        self._records = np.zeros(slots)
        self._strengths = np.full(slots, MAX_DRAFTS)  # as a drafter that gives none is taken
        self._tiers = np.full(slots, _NEW)
        # By kind and position, of the drafts whose forerunners all passed.
        self._tried, self._passed = np.zeros((2, NUM_KINDS, most))
        self._steps = 0  # since those were last aged
        self._in_flight: deque[tuple[NDArray[np.intp], NDArray[np.intp] | None]] = deque()
        self.slots: NDArray[np.intp] = np.zeros(0, np.intp)  # that the latest plan samples for

    @property
    def kinds(self) -> NDArray[np.intp]:
        """Each slot's kind."""
        kinds: NDArray[np.intp] = _GRADES[self._strengths] * _TIERS + self._tiers
        return kinds

    def begin(self, plan: StepPlan) -> None:
        """Take in a plan as it is launched. Its drafts count for the kinds that earned them."""
        for setup in plan.setups:
            self._tiers[setup.slot] = _NEW
        slots = [row.slot for row in plan.decodes]
        self.slots = np.array(slots + [row.slot for row in plan.prefills if row.samples], np.intp)
        self._in_flight.append((self.slots, self.kinds[slots] if plan.drafts else None))

    def note(self, plan: StepPlan, result: StepResult) -> None:
        """Learn from the oldest plan that has begun."""
        slots, kinds = self._in_flight.popleft()
        self._steps += 1
        firsts = np.arange(len(plan.decodes))
        if kinds is not None:
            spans = np.array(plan.spans)
            firsts = spans.cumsum() - spans
            kept = np.array(result.token_ids[: plan.num_decode_rows]) != REJECTED
            passed = np.add.reduceat(kept, firsts, dtype=np.intp) - 1
            drafting = np.flatnonzero(spans > 1)
            self._count(slots[drafting], kinds[drafting], spans[drafting] - 1, passed[drafting])
        if result.strengths:
            rows = firsts.tolist()
            rows += [n for n, row in enumerate(plan.prefills, plan.num_decode_rows) if row.samples]
            self._strengths[slots] = [result.strengths[row] for row in rows]

    def chances(self) -> NDArray[np.float64]:
        """Return, by kind and position, the chance that a draft and all before it are accepted."""
        self._age()
        most = self._tried.shape[1]
        tried, passed = (each.reshape(-1, _TIERS, most) for each in (self._tried, self._passed))
        # A position is expected to do as the grade's earlier ones, and a tier as all its grade.
        all_tried, all_passed = tried.sum(1, keepdims=True), passed.sum(1, keepdims=True)
        so_far = (all_passed.cumsum(2) + 0.5) / (all_tried.cumsum(2) + 1)
        usual = (all_passed + _PRIOR * so_far) / (all_tried + _PRIOR)
        expected = np.maximum(usual, (usual + _TIER_SHARES) / 2)
        chances: NDArray[np.float64] = ((passed + _PRIOR * expected) / (tried + _PRIOR)).cumprod(2)
        chances[0, _TIER_SHARES[:, 0] < 0.5] = 0  # it found nothing, and had little luck before
        return chances.reshape(-1, most)

    def _count(
        self,
        slots: NDArray[np.intp],
        kinds: NDArray[np.intp],
        drafted: NDArray[np.intp],
        passed: NDArray[np.intp],
    ) -> None:
        self._age()
        positions, tried = np.arange(len(self.drafted)), np.minimum(passed + 1, drafted)
        guesses = self._strengths[slots].clip(passed, drafted)  # later rows were padding
        self.drafted += (positions < guesses[:, None]).sum(0)
        self.accepted += (accepted := positions < passed[:, None]).sum(0)
        of_kind = (np.arange(NUM_KINDS)[:, None] == kinds).astype(float)
        self._tried += of_kind @ (positions < tried[:, None])
        self._passed += of_kind @ accepted
        shares = passed / tried
        records = np.where(self._tiers[slots] == _NEW, shares, (self._records[slots] + shares) / 2)
        self._records[slots] = records
        self._tiers[slots] = _TIER_BOUNDS.searchsorted(records)

    def _age(self) -> None:
        if self._steps:
            self._tried *= (left := _MEMORY**self._steps)
            self._passed *= left
            self._steps = 0
