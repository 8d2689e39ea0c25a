"""Continuous batching: chunked prefill beside decode, a prefix cache, and preemption.

Steps run in the order of their plans, and a planned step always runs. So a page or slot can go to
a new owner while an earlier step still uses it, and a page can be shared as soon as the step that
fills it is planned.
"""

from collections import deque

from moesaic.core.sequence import SequenceRequest, SequenceUpdate
from moesaic.core.step import (
    PAGE_SIZE,
    Admission,
    Capacity,
    DecodeRow,
    PageGrant,
    PrefillRow,
    StepPlan,
    StepResult,
    pages_for,
)
from moesaic.scheduling.pages import PagePool
from moesaic.scheduling.progress import Progress


class Scheduler:
    """First come, first served. `plan` may be called again before the last plan's `commit`."""

    def __init__(self, capacity: Capacity, *, prefix_caching: bool) -> None:
        self.pool = PagePool(capacity.num_pages)
        self.waiting: deque[Progress] = deque()
        self.running: list[Progress] = []  # oldest first
        self.preemptions = 0
        self._capacity = capacity
        self._prefix_caching = prefix_caching
        self._open: dict[str, Progress] = {}
        self._free_slots = list(reversed(range(capacity.max_rows)))
        # For each plan not yet committed: whose token each row samples.
        self._in_flight: deque[list[Progress | None]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._open or self._in_flight)

    def add(self, request: SequenceRequest) -> None:
        if request.id in self._open:
            raise ValueError(f"sequence {request.id!r} is already open")
        self._open[request.id] = sequence = Progress(request)
        self.waiting.append(sequence)

    def abort(self, sequence_id: str) -> None:
        if (sequence := self._open.get(sequence_id)) is not None:
            self._release(sequence)

    def plan(self) -> StepPlan | None:
        """Plan the next step, or return None if nothing can run until a commit."""
        grants: list[PageGrant] = []
        decoding = self._plan_decodes(grants)
        samplers: list[Progress | None] = list(decoding)
        prefills: list[PrefillRow] = []
        admissions: list[Admission] = []
        budget = self._capacity.max_step_tokens - len(decoding)
        begun = deque(sequence for sequence in self.running if not sequence.decoding)
        while budget > 0:
            sequence = begun.popleft() if begun else self._admit(admissions, grants)
            if sequence is None:
                break
            row = self._plan_chunk(sequence, budget)
            prefills.append(row)
            samplers.append(sequence if row.samples else None)
            budget -= len(row.token_ids)
        if not samplers:
            return None
        self._in_flight.append(samplers)
        decodes = tuple(DecodeRow(sequence.slot) for sequence in decoding)
        return StepPlan(decodes, tuple(prefills), tuple(admissions), tuple(grants))

    def commit(self, result: StepResult) -> list[SequenceUpdate]:
        """Take the result of the oldest plan that is not yet committed."""
        updates = []
        for row, sequence in enumerate(self._in_flight.popleft()):
            if sequence is None or sequence.released:
                continue
            token_id = result.token_ids[row]
            sequence.token_ids.append(token_id)
            sequence.samples_in_flight -= 1
            self._publish(sequence)
            if (reason := sequence.finish_reason) is not None:
                self._release(sequence)
            logprobs = (result.logprobs[row],) if row in result.logprobs else ()
            cached = sequence.cached_tokens or 0
            updates.append(
                SequenceUpdate(sequence.request.id, (token_id,), logprobs, reason, cached)
            )
        return updates

    def _plan_decodes(self, grants: list[PageGrant]) -> list[Progress]:
        decoding = []
        # Preemption pops from the end, so it only takes sequences that this loop has yet to plan.
        for sequence in self.running:
            if not (sequence.decoding and sequence.needs_more_tokens):
                continue
            if sequence.planned == len(sequence.pages) * PAGE_SIZE:
                while self.pool.num_free == 0 and sequence.pages:
                    self._preempt_youngest()
                if not sequence.pages:
                    break
                page = self.pool.allocate()
                grants.append(PageGrant(sequence.slot, len(sequence.pages), (page,)))
                sequence.pages.append(page)
            sequence.planned += 1
            sequence.samples_in_flight += 1
            decoding.append(sequence)
        return decoding

    def _plan_chunk(self, sequence: Progress, budget: int) -> PrefillRow:
        start = sequence.planned
        chunk = sequence.token_ids[start : start + budget]
        sequence.planned += len(chunk)
        if sequence.planned == len(sequence.token_ids):
            sequence.decoding = True
            sequence.samples_in_flight += 1
        self._publish(sequence)
        return PrefillRow(sequence.slot, start, chunk, samples=sequence.decoding)

    def _admit(self, admissions: list[Admission], grants: list[PageGrant]) -> Progress | None:
        """Give the first waiting sequence a slot and pages for all its tokens, if they fit."""
        # A preempted sequence is recomputed from its tokens, so the last one must have arrived.
        if not self.waiting or not self._free_slots or self.waiting[0].samples_in_flight:
            return None
        sequence = self.waiting[0]
        length = len(sequence.token_ids)
        # The last token always runs, since its logits are needed.
        reusable = (length - 1) // PAGE_SIZE if self._prefix_caching else 0
        hits = self.pool.match(map(sequence.key, range(reusable)))
        fresh = pages_for(length) - len(hits)
        revived = sum(self.pool.holders(page) == 0 for page in hits)
        # A spare page for each running sequence, or the newcomer would be preempted at once.
        if fresh + revived + len(self.running) > self.pool.num_free:
            return None

        self.pool.share(hits)
        sequence.pages = hits + [self.pool.allocate() for _ in range(fresh)]
        sequence.slot = self._free_slots.pop()
        sequence.published = len(hits)
        sequence.planned = len(hits) * PAGE_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.planned
        self.running.append(self.waiting.popleft())

        request = sequence.request
        output = sequence.token_ids[len(request.prompt_ids) :]
        admissions.append(
            Admission(sequence.slot, request.sampling, request.choice, request.prompt_ids, output)
        )
        grants.append(PageGrant(sequence.slot, 0, tuple(sequence.pages)))
        return sequence

    def _publish(self, sequence: Progress) -> None:
        """Offer the pages whose tokens are all known and all planned."""
        if self._prefix_caching:
            full = min(sequence.planned, len(sequence.token_ids)) // PAGE_SIZE
            while sequence.published < full:
                index = sequence.published
                self.pool.publish(sequence.pages[index], sequence.key(index))
                sequence.published += 1

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self._vacate(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _release(self, sequence: Progress) -> None:
        """End a sequence. Every way of ending comes through here, once."""
        del self._open[sequence.request.id]
        sequence.released = True
        if sequence.pages:
            self.running.remove(sequence)
            self._vacate(sequence)
        else:
            self.waiting.remove(sequence)

    def _vacate(self, sequence: Progress) -> None:
        self.pool.release(sequence.pages)
        self._free_slots.append(sequence.slot)
        sequence.pages = []
        sequence.planned = sequence.published = 0
        sequence.decoding = False
