"""The cache group of recurrent layers: a state for each sequence, and snapshots to resume from.

A state cannot be cut back to a shorter prefix. So a prefix hit needs the pages, and a snapshot that
was taken at the end of one of them.
"""

from moesaic.cache.group import CachePlan
from moesaic.cache.page_pool import PagePool
from moesaic.cache.sequence import Sequence
from moesaic.cache.state_pool import StatePool, Use
from moesaic.core.step import PAGE_SIZE, CopyState, Snapshot

PROMPT_INTERVAL = 2048
# The most between snapshots in an output. In a prompt, one that near the last is not taken.
# With the part of a page after it, a later request recomputes under 64 tokens.
OUTPUT_INTERVAL = 48
# The text that a snapshot was kept for has now gone past it. Any further hit is another text's.
_AFTER_A_HIT = dict.fromkeys((Use.OUTGROWN, Use.OUTPUT, Use.TURN), Use.SPARE) | {
    Use.SPARE: Use.FORK,
    Use.FORK: Use.SHARED,
    Use.SHARED: Use.SHARED,
}


class StateGroup:
    """Gives each sequence a recurrent state, and decides when to take snapshots."""

    def __init__(self, num_states: int, plan: CachePlan, *, prefix_caching: bool) -> None:
        self.pool = StatePool(num_states)
        self.saving: dict[Sequence, Snapshot] = {}  # due in an output, and not yet seen taken
        self.changes = 0  # since `leaving_soon`
        self._running: set[Sequence] = set()
        self._plan, self._prefix_caching = plan, prefix_caching
        self._unborn: dict[bytes, tuple[int, Use]] = {}  # the prompts', in the plan being made

    @property
    def room(self) -> int:
        return self.pool.num_free + len(self.saving)

    def usable_prefix(self, sequence: Sequence, at_most: int, host: PagePool | None) -> int | None:
        if self._unborn and not self.saving and not self.pool.has_room_for(Use.TURN):
            return None  # after this plan, it can have the state of a snapshot that matters less
        for pages in range(at_most // PAGE_SIZE, 0, -1):
            if (key := sequence.key(pages - 1)) in self.pool:
                return pages * PAGE_SIZE
            if key in self._unborn:  # rows of one step cannot read each other's state
                return None
            if host is not None and key in host:
                return pages * PAGE_SIZE
        return 0

    def demand(self, sequence: Sequence, start: int) -> int:
        return 1

    def admit(self, sequence: Sequence, matched: int) -> None:
        start, snapshot = sequence.planned, None
        self.pool.requests += 1
        self._running.add(sequence)
        uses = _places(sequence, matched) if self._prefix_caching else {}
        still_needed = uses.pop(start, Use.SPARE)
        if start:
            snapshot, use = self.pool[key := sequence.key_at(start)]
            self.pool.renew(key, max(_AFTER_A_HIT[use], still_needed))
        sequence.state, sequence.saved_length = self.take_state(), start
        sequence.saves_ahead = list(uses.items())
        if snapshot is not None and snapshot != sequence.state:  # it may have evicted that very one
            self._plan.commands.append(CopyState(source=snapshot, target=sequence.state))

    def take_state(self) -> int:
        """Allocate a state, given that there is `room`."""
        if self.saving and not self.pool.has_room_for(Use.TURN):
            self._give_up_saving(next(reversed(self.saving)))
        self.changes += 1
        return self.pool.allocate()

    def leaving_soon(self, count: int) -> dict[bytes, int]:
        """Return the snapshots worth saving that the next `count` allocations might evict."""
        self.changes = 0
        outgrown_soon = {sequence.output_key for sequence in self._running}
        soon = self.pool.due_first(count, at_least=Use.OUTPUT)
        return {key: self.pool[key][0] for key in soon if key not in outgrown_soon}

    def reach(self, sequence: Sequence, end: int) -> int:
        return end

    def extend(self, sequence: Sequence, end: int) -> bool:
        if not sequence.decoding:
            self._save_in_prompt(sequence, end)
            return True
        if self._prefix_caching and (length := end - end % PAGE_SIZE) > sequence.planned:
            due = sequence.saved_length + OUTPUT_INTERVAL <= length < sequence.final_length
            if due and sequence not in self.saving and self.pool.has_room_for(Use.OUTPUT):
                self.saving[sequence] = Snapshot(sequence.slot, length, self.pool.allocate())
        # The host cannot tell which step will pass the length, so it asks each until one has.
        if sequence in self.saving:
            self._plan.snapshots.append(self.saving[sequence])
        return True

    def end_plan(self) -> None:
        for key, (state, use) in self._unborn.items():
            self.pool.publish(state, key, use)
            self.changes += 1
        self._unborn.clear()

    def commit(self, sequence: Sequence) -> None:
        """Publish an output's snapshot once all its tokens are known to be accepted."""
        saving = self.saving.get(sequence)
        if saving is None or saving.length >= len(sequence.token_ids):
            return
        if (old := sequence.output_key) and old in self.pool and self.pool[old][1] is Use.OUTPUT:
            self.pool.renew(old, Use.OUTGROWN)
        del self.saving[sequence]
        sequence.saved_length = saving.length
        sequence.output_key = sequence.key_at(saving.length)
        self.pool.publish(saving.state, sequence.output_key, Use.OUTPUT)

    def release(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self.changes += 1
        self.pool.release(sequence.state)
        self._give_up_saving(sequence)

    def _save_in_prompt(self, sequence: Sequence, end: int) -> None:
        while sequence.saves_ahead and sequence.saves_ahead[0][0] <= end:
            length, use = sequence.saves_ahead.pop(0)
            if (key := sequence.key_at(length)) not in self.pool and key not in self._unborn:
                if not self.pool.has_room_for(use):
                    continue
                self._unborn[key] = (state := self.pool.allocate(), use)
                self._plan.snapshots.append(Snapshot(sequence.slot, length, state))
            sequence.saved_length = length

    def _give_up_saving(self, sequence: Sequence) -> None:
        if (saving := self.saving.pop(sequence, None)) is not None:
            self.pool.release(saving.state)
            self._plan.snapshots = [each for each in self._plan.snapshots if each is not saving]


def _places(sequence: Sequence, matched: int) -> dict[int, Use]:
    """Return the lengths to have a snapshot at, in order, from the one that it starts at."""
    start, last, ends = sequence.planned, len(sequence.token_ids) - 1, sequence.request.boundaries
    wanted = [(length, Use.SPARE) for length in range(PROMPT_INTERVAL, last, PROMPT_INTERVAL)]
    wanted += [(end, Use.SPARE) for end in (*ends, last)]
    wanted.append((ends[-1] if ends else last, Use.TURN))
    if len(ends) > 1:
        wanted.append((ends[0], Use.FORK))
    if matched >= start + OUTPUT_INTERVAL:
        wanted.append((matched, Use.FORK))
    uses, previous = {start: Use.SPARE}, start
    for length, use in sorted((length - length % PAGE_SIZE, use) for length, use in wanted):
        if start <= length <= last:
            previous = length if length >= previous + OUTPUT_INTERVAL else previous
            uses[previous] = max(use, uses.get(previous, use))
    return uses
