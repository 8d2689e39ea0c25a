"""Continuous batching: chunked prefill beside decode, a prefix cache, and preemption.

Steps run in the order of their plans, and a planned step always runs. So a page or slot can go to
a new owner while an earlier step still uses it, and a page can be shared as soon as the step that
fills it is planned.
"""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable

from moesaic.core.sequence import SequenceRequest, SequenceUpdate
from moesaic.core.shard import QUEUE_BUCKETS_S
from moesaic.core.step import (
    PAGE_SIZE,
    REJECTED,
    Admission,
    Capacity,
    DecodeRow,
    PageGrant,
    PrefillRow,
    StepPlan,
    StepResult,
    pages_for,
)
from moesaic.scheduling.images import ImagePlanner
from moesaic.scheduling.pages import PagePool
from moesaic.scheduling.progress import Progress
from moesaic.scheduling.snapshots import Snapshots


class Scheduler:
    """First come, first served. `plan` may be called again before the last plan's `commit`."""

    def __init__(
        self,
        capacity: Capacity,
        *,
        prefix_caching: bool,
        clock: Callable[[], float] = time.monotonic,  # only for statistics
    ) -> None:
        self.pool = PagePool(capacity.num_pages)
        states = capacity.num_states
        self.snapshots = Snapshots(states, enabled=prefix_caching) if states else None
        self.images = ImagePlanner(capacity.images) if capacity.images else None
        self.waiting: deque[Progress] = deque()
        self.running: list[Progress] = []  # oldest first
        self.preemptions = 0
        self.queue_seconds = 0.0
        self.queue_counts = [0] * (len(QUEUE_BUCKETS_S) + 1)
        self._clock = clock
        self._capacity = capacity
        self._prefix_caching = prefix_caching
        self._open: dict[str, Progress] = {}
        self._free_slots = list(reversed(range(capacity.max_sequences)))
        # For each plan not yet committed: each sequence that samples, and its rows.
        self._in_flight: deque[list[tuple[Progress, int, int]]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._open or self._in_flight)

    def add(self, request: SequenceRequest) -> None:
        if request.id in self._open:
            raise ValueError(f"sequence {request.id!r} is already open")
        self._open[request.id] = sequence = Progress(request, self._clock())
        self.waiting.append(sequence)

    def abort(self, sequence_id: str) -> None:
        if (sequence := self._open.get(sequence_id)) is not None:
            self._release(sequence)

    def plan(self, max_drafts: int = 0) -> StepPlan | None:
        """Plan the next step, or return None if nothing can run until a commit."""
        grants: list[PageGrant] = []
        due = [each for each in self.running if each.decoding and each.needs_more_tokens]
        span = 1 + min(max_drafts, self._capacity.drafts_that_fit(len(due)))
        decoding = self._plan_decodes(due, span, grants)
        samplers = [(sequence, index * span, span) for index, sequence in enumerate(decoding)]
        prefills: list[PrefillRow] = []
        admissions: list[Admission] = []
        budget = self._capacity.max_step_tokens - span * len(decoding)
        begun = deque(sequence for sequence in self.running if not sequence.decoding)
        encoder_busy = False
        while budget > 0:
            sequence = begun.popleft() if begun else self._admit(admissions, grants, encoder_busy)
            if sequence is None:
                break
            end = wanted = min(sequence.planned + budget, len(sequence.token_ids))
            if self.images and sequence.request.images:
                end = self.images.plan_chunk(sequence, end, self._capacity.max_step_tokens - budget)
                encoder_busy = end < wanted
                if end == sequence.planned:
                    continue
            row = self._plan_chunk(sequence, end)
            if row.samples:
                samplers.append((sequence, span * len(decoding) + len(prefills), 1))
            prefills.append(row)
            budget -= len(row.token_ids)
        encode, merges = self.images.end_plan() if self.images else (None, ())
        if not decoding and not prefills and not encode:
            return None
        self._in_flight.append(samplers)
        decodes = tuple(DecodeRow(sequence.slot) for sequence in decoding)
        snapshots = self.snapshots.end_plan() if self.snapshots else ()
        drafts = span - 1 if decodes else 0
        rows = decodes, tuple(prefills), tuple(admissions), tuple(grants)
        return StepPlan(*rows, snapshots, drafts, encode, merges)

    def commit(self, result: StepResult) -> list[SequenceUpdate]:
        """Take the result of the oldest plan that is not yet committed."""
        return [
            self._extend(sequence, result, row, span)
            for sequence, row, span in self._in_flight.popleft()
            if not sequence.released
        ]

    def _extend(
        self, sequence: Progress, result: StepResult, row: int, span: int
    ) -> SequenceUpdate:
        token_ids = [each for each in result.token_ids[row : row + span] if each != REJECTED]
        sequence.samples_in_flight -= 1
        if sequence.decoding:  # or it has been preempted since
            sequence.planned -= span - len(token_ids)
        for count, token_id in enumerate(token_ids, 1):
            sequence.token_ids.append(token_id)
            if (reason := sequence.finish_reason) is not None:
                token_ids = token_ids[:count]
                break
        self._publish(sequence)
        if self.snapshots:
            self.snapshots.commit(sequence)
        if reason is not None:
            self._release(sequence)
        rows = range(row, row + len(token_ids)) if row in result.logprobs else ()
        logprobs = tuple(map(result.logprobs.__getitem__, rows))
        cached = sequence.cached_tokens or 0
        return SequenceUpdate(sequence.request.id, tuple(token_ids), logprobs, reason, cached)

    def _plan_decodes(
        self, due: list[Progress], span: int, grants: list[PageGrant]
    ) -> list[Progress]:
        decoding = []
        # Preemption takes the youngest, so only sequences that this loop has yet to plan.
        for sequence in due:
            # Drafts past a sequence's end get no page. The device treats them as padding.
            reach = min(sequence.planned + span, sequence.final_length)
            if sequence.pages and reach > len(sequence.pages) * PAGE_SIZE:
                while self.pool.num_free == 0 and sequence.pages:
                    self._preempt_youngest()
                if sequence.pages:
                    page = self.pool.allocate()
                    grants.append(PageGrant(sequence.slot, len(sequence.pages), (page,)))
                    sequence.pages.append(page)
            if not sequence.pages:
                break
            sequence.planned += span
            sequence.samples_in_flight += 1
            if self.snapshots:
                self.snapshots.plan_decode(sequence, span)
            decoding.append(sequence)
        return decoding

    def _plan_chunk(self, sequence: Progress, end: int) -> PrefillRow:
        start, sequence.planned = sequence.planned, end
        if sequence.planned == len(sequence.token_ids):
            sequence.decoding = True
            sequence.samples_in_flight += 1
        self._publish(sequence)
        if self.snapshots:
            self.snapshots.plan_chunk(sequence)
        return PrefillRow(sequence.slot, start, sequence.token_ids[start:end], sequence.decoding)

    def _admit(
        self, admissions: list[Admission], grants: list[PageGrant], encoder_busy: bool
    ) -> Progress | None:
        """Give the first waiting sequence a slot and pages for all its tokens, if they fit."""
        # A preempted sequence is recomputed from its tokens, so the last one must have arrived.
        if not self.waiting or not self._free_slots or self.waiting[0].samples_in_flight:
            return None
        sequence = self.waiting[0]
        if encoder_busy and sequence.request.images:
            return None
        length = len(sequence.token_ids)
        # The last token always runs, since its logits are needed.
        reusable = (length - 1) // PAGE_SIZE if self._prefix_caching else 0
        hits = self.pool.match(map(sequence.key, range(reusable)))
        matched = len(hits)
        if self.snapshots:
            if (resumed := self.snapshots.resume_length(sequence, matched)) is None:
                return None
            del hits[resumed // PAGE_SIZE :]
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
            waited = self._clock() - sequence.arrived_at
            self.queue_seconds += waited
            self.queue_counts[bisect_left(QUEUE_BUCKETS_S, waited)] += 1
        self.running.append(self.waiting.popleft())

        request, slot = sequence.request, sequence.slot
        snapshot = self.snapshots.admit(sequence, matched) if self.snapshots else None
        text = request.prompt_ids, sequence.token_ids[len(request.prompt_ids) :]
        images = tuple(image._replace(patches=b"") for image in request.images)
        sampling = request.sampling, request.choice
        admissions.append(Admission(slot, *sampling, *text, sequence.state, snapshot, images))
        grants.append(PageGrant(slot, 0, tuple(sequence.pages)))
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
        if self.snapshots:
            self.snapshots.vacate(sequence)
        if self.images:
            self.images.vacate(sequence)
        sequence.pages = []
        sequence.planned = sequence.published = 0
        sequence.decoding = False
