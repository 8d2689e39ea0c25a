"""Decides where a hybrid model's state is saved, and where a new sequence resumes.

A state cannot be cut back to a shorter prefix. So a prefix hit needs the pages, and a snapshot that
was taken at the end of one of them.
"""

from moesaic.core.step import PAGE_SIZE, Snapshot
from moesaic.scheduling.progress import Progress
from moesaic.scheduling.states import StatePool

PROMPT_INTERVAL = 2048
# The most between snapshots in an output. In a prompt, one that near the last is not taken.
# With the part of a page after it, a later request recomputes under 64 tokens.
OUTPUT_INTERVAL = 48


class Snapshots:
    def __init__(self, num_states: int, *, enabled: bool) -> None:
        self.pool = StatePool(num_states)
        self._enabled = enabled
        self._planned: list[Snapshot] = []
        self._unborn: dict[bytes, int] = {}  # the prompts' snapshots in the plan being made

    def resume_length(self, sequence: Progress, matched_pages: int) -> int | None:
        """Return how many tokens need not run, or None if the sequence should wait for a step."""
        if not self.pool.num_free:
            return None
        for pages in range(matched_pages, 0, -1):
            if (key := sequence.key(pages - 1)) in self.pool:
                return pages * PAGE_SIZE
            if key in self._unborn:  # rows of one step cannot read each other's state
                return None
        return 0

    def admit(self, sequence: Progress, matched_pages: int) -> int | None:
        """Give it a state, and return the snapshot to start that from. They may be the same."""
        start, last = sequence.planned, len(sequence.token_ids) - 1
        snapshot = self.pool.use(sequence.key_at(start)) if start else None
        sequence.state, sequence.saved_length = self.pool.allocate(), start
        wanted = {matched_pages * PAGE_SIZE, last, *sequence.request.boundaries}
        wanted.update(range(PROMPT_INTERVAL, last, PROMPT_INTERVAL))
        sequence.saves_ahead, previous = [], start
        for length in sorted(each - each % PAGE_SIZE for each in wanted) if self._enabled else ():
            if previous + OUTPUT_INTERVAL <= length <= last:
                sequence.saves_ahead.append(previous := length)
        return snapshot

    def plan_chunk(self, sequence: Progress) -> None:
        while sequence.saves_ahead and sequence.saves_ahead[0] <= sequence.planned:
            key = sequence.key_at(length := sequence.saves_ahead.pop(0))
            if key not in self.pool and key not in self._unborn:
                if not self.pool.num_free:
                    continue
                self._unborn[key] = state = self.pool.allocate()
                self._planned.append(Snapshot(sequence.slot, length, state))
            sequence.saved_length = length

    def plan_decode(self, sequence: Progress, rows: int) -> None:
        """The host cannot tell which step will pass the length, so it asks each until one has."""
        if self._enabled and sequence.saving is None:
            length = sequence.planned - sequence.planned % PAGE_SIZE
            due = sequence.saved_length + OUTPUT_INTERVAL <= length < sequence.final_length
            if due and length > sequence.planned - rows and self.pool.num_free:
                sequence.saving = Snapshot(sequence.slot, length, self.pool.allocate())
        if sequence.saving is not None:
            self._planned.append(sequence.saving)

    def end_plan(self) -> tuple[Snapshot, ...]:
        planned, self._planned = tuple(self._planned), []
        for key, state in self._unborn.items():
            self.pool.publish(state, key, of_output=False)
        self._unborn.clear()
        return planned

    def commit(self, sequence: Progress) -> None:
        """Publish an output's snapshot once all its tokens are known to be accepted."""
        if (saving := sequence.saving) is None or saving.length >= len(sequence.token_ids):
            return
        if sequence.output_key is not None:
            self.pool.outgrow(sequence.output_key)
        sequence.saving, sequence.saved_length = None, saving.length
        sequence.output_key = sequence.key_at(saving.length)
        self.pool.publish(saving.state, sequence.output_key, of_output=True)

    def vacate(self, sequence: Progress) -> None:
        self.pool.release(sequence.state)
        if sequence.saving is not None:
            self.pool.release(sequence.saving.state)
            sequence.saving = None
