"""The scheduler: continuous batching, with chunked prefill beside decode, and preemption."""

import time
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, MutableSequence
from itertools import accumulate, count
from operator import attrgetter
from typing import NamedTuple

from moesaic.cache.manager import Admission, CacheManager
from moesaic.cache.sequence import Sequence
from moesaic.core.adapters import ADAPTER_GONE, NO_ADAPTER
from moesaic.core.sequence import FinishReason, SequenceRequest, SequenceUpdate, TokenLogprobs
from moesaic.core.shard import QUEUE_BUCKETS_S
from moesaic.core.step import (
    MAX_REPLY_TOKENS,
    REJECTED,
    Capacity,
    DecodeRow,
    PrefillRow,
    Reply,
    Score,
    SharedPrefix,
    SlotSetup,
    StepPlan,
    StepResult,
)
from moesaic.scheduling.adapters import AdapterSlots
from moesaic.scheduling.images import ImagePlanner
from moesaic.scheduling.shared_prefixes import SharedPrefixes
from moesaic.scheduling.turns import Turns

_PRECEDENCE = attrgetter("precedence")


class _InFlight(NamedTuple):
    samplers: list[tuple[Sequence, int, int]]  # each with its first row and its number of rows
    guided: list[tuple[Sequence, int, int]]  # those of them that need masks
    scored: list[Sequence]  # one for each of the plan's scores


class Scheduler:
    """Decides which tokens run in each step, by priority and then by arrival.

    `plan` may be called again before the last plan's `commit`.
    """

    def __init__(
        self,
        capacity: Capacity,
        *,
        prefix_caching: bool,
        graph_tokens: int = 0,  # of the largest step that has a graph
        host_tier: bool = False,
        adapters: AdapterSlots | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.cache = CacheManager(capacity, prefix_caching=prefix_caching, host_tier=host_tier)
        has_chats = prefix_caching and not capacity.pools
        self.turns = Turns(self.cache, capacity, clock) if has_chats else None
        self.images = ImagePlanner(capacity.images) if capacity.images else None
        self.adapters = adapters
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # by precedence, like those that wait
        self.copying: deque[Sequence] = deque()  # each has its room, and waits for the host tier
        self.preemptions = self.prompt_tokens = self.device_hit_tokens = self.host_hit_tokens = 0
        self.queue_seconds = 0.0
        self.queue_counts = [0] * (len(QUEUE_BUCKETS_S) + 1)
        self._clock = clock
        self._capacity = capacity
        self._graph_tokens = graph_tokens
        self._open: dict[str, Sequence] = {}
        self._free_slots = list(reversed(range(capacity.max_sequences)))
        self._decode_rows = [DecodeRow(slot) for slot in range(capacity.max_sequences)]
        self._in_flight: deque[_InFlight] = deque()  # the plans not yet committed
        self._arrivals = count()
        may_share = prefix_caching and capacity.page_groups[0].window is None
        self._prefixes = SharedPrefixes() if may_share else None
        self._replies: list[Reply] = []  # for the next plan
        self._cache_key = b""

    @property
    def has_work(self) -> bool:
        tier = self.cache.tier
        return bool(self._open or self._in_flight or (tier and tier.has_work))

    @property
    def open_ids(self) -> list[str]:
        return list(self._open)

    @property
    def samplers(self) -> list[tuple[Sequence, int, int]]:
        """Those that sample in the latest plan, each with its first row and its rows."""
        return self._in_flight[-1].samplers

    @property
    def guided(self) -> list[tuple[Sequence, int, int]]:
        """Those that need masks in the latest plan, each with its first row and its rows."""
        return self._in_flight[-1].guided

    def sequence_for(self, request: SequenceRequest) -> Sequence:
        sequence = Sequence(request, self._clock(), next(self._arrivals))
        sequence.cache_key = self._cache_key
        if request.adapter:  # one that is gone must not have the base's keys
            sequence.adapter = self.digest_of(request.adapter) or ADAPTER_GONE
        return sequence

    def digest_of(self, adapter: str) -> str | None:
        return self.adapters.digests.get(adapter) if self.adapters else None

    @property
    def open_adapters(self) -> set[str]:
        return {each.adapter for each in self._open.values() if each.adapter}

    def add(self, request: SequenceRequest) -> Sequence:
        if request.id in self._open:
            raise ValueError(f"sequence {request.id!r} is already open")
        self._open[request.id] = sequence = self.sequence_for(request)
        place = bisect_left(self.waiting, sequence.precedence, key=_PRECEDENCE)
        before = self.waiting[place - 1] if place else None
        if before and request.shares_prompt(before.request) and before.adapter == sequence.adapter:
            sequence.sibling = before
        self.waiting.insert(place, sequence)
        if self.turns:
            self.turns.add(sequence)
        return sequence

    def abort(self, sequence_id: str) -> None:
        if (sequence := self._open.get(sequence_id)) is not None:
            self._release(sequence)

    def start_over(self, cache_key: bytes) -> None:
        """Forget all that is cached, and compute the open sequences again under new keys.

        No step or copy may be running.
        """
        while self.running:
            self._vacate(sequence := self.running.pop())
            insort(self.waiting, sequence, key=_PRECEDENCE)
        while self.copying:
            insort(self.waiting, self.copying.pop(), key=_PRECEDENCE)
        self._cache_key, self._replies = cache_key, []
        for sequence in self.waiting:
            self.cache.forget(sequence)
            self._let_go_of_adapter(sequence)
            sequence.rekey(cache_key)
        self.cache.clear()
        if self.images:
            self.images.clear()

    def plan(self, max_drafts: int = 0, wanted: list[int] | None = None) -> StepPlan | None:
        """Plan the next step, or return None if nothing can run until a commit or a copy's end.

        `wanted` has a number of drafts for each slot. Without it, all decodes get as many.
        """
        due = [each for each in self.running if each.decoding and each.needs_more_tokens]
        spans = self._spans(due, max_drafts, wanted)
        decoding = self._plan_decodes(due, spans)
        del spans[len(decoding) :]
        samplers = list(zip(decoding, accumulate(spans, initial=0), spans, strict=False))
        decode_rows, span = sum(spans), max(spans, default=1)
        prefills: list[PrefillRow] = []
        setups: list[SlotSetup] = []
        scores: dict[Sequence, Score] = {}
        budget = self._capacity.max_step_tokens - decode_rows
        begun = deque(sequence for sequence in self.running if not sequence.decoding)
        encoder_busy = starved = False
        while budget > 0:
            sequence = begun.popleft() if begun else self._admit(setups, encoder_busy)
            if sequence is None:
                break
            step_token = self._capacity.max_step_tokens - budget
            size = len(sequence.token_ids) - sequence.planned
            if decoding and not begun and not self.waiting:
                size = self._cut_to_fit_graphs(size, step_token, decode_rows / len(decoding))
            end = self.cache.reach(sequence, sequence.planned + min(size, budget))
            if starved := end == sequence.planned:  # of a window's pages, or of room for a block
                break
            if self.images and sequence.request.images:
                end = self.images.plan_chunk(sequence, end, step_token)
                encoder_busy |= end < len(sequence.token_ids)
                if end == sequence.planned:
                    continue
            if sequence.unscored and end > sequence.unscored.start:
                scores[sequence] = _plan_score(sequence, end, step_token)
            row = self._plan_chunk(sequence, end)
            if row.samples:
                samplers.append((sequence, decode_rows + len(prefills), 1))
            prefills.append(row)
            budget -= len(row.token_ids)
        encode, merges = self.images.end_plan() if self.images else (None, ())
        cache = self.cache.end_plan()
        if not decoding and not prefills and not encode:
            if starved and not self._in_flight:  # no step is left that could free a page
                self._preempt_last()
                return self.plan(max_drafts, wanted)
            return None
        if self.turns:
            self.turns.steps += 1
        masked = [each for each in samplers if each[0].planned >= each[0].guided_from]
        self._in_flight.append(_InFlight(samplers, masked, list(scores)))
        adapted = self.adapters is not None and self.adapters.in_use
        if self._capacity.pools:  # these need no further step, so the next may have their room
            for sequence, _, _ in samplers:
                self._release(sequence)
        guided = [row for _, first, rows in masked for row in range(first, first + rows)]
        replies, self._replies = tuple(self._replies), []
        return StepPlan(
            decodes=tuple([self._decode_rows[sequence.slot] for sequence in decoding]),
            prefills=tuple(prefills),
            drafts=span - 1,
            draft_counts=tuple(n - 1 for n in spans) if decode_rows < span * len(spans) else (),
            prefixes=self._shared_prefixes(decoding),
            setups=tuple(setups),
            replies=replies,
            grants=tuple(cache.grants),
            commands=tuple(cache.commands),
            snapshots=tuple(cache.snapshots),
            encode=encode,
            merges=merges,
            scores=tuple(scores.values()),
            guided=tuple(guided),
            adapted=adapted,
            adapter_loads=self.adapters.take_loads() if self.adapters else (),
        )

    def commit(self, result: StepResult) -> list[SequenceUpdate]:
        """Take the result of the oldest plan that is not yet committed."""
        samplers, _, scored = self._in_flight.popleft()
        if self._capacity.pools:
            return [_pooled(sequence, result.vectors[row]) for sequence, row, _ in samplers]
        prompts = [
            SequenceUpdate(sequence.request.id, (), prompt_logprobs=logprobs)
            for sequence, logprobs in zip(scored, result.scores, strict=True)
            if not sequence.released
        ]
        return prompts + [
            self._extend(sequence, result, row, span)
            for sequence, row, span in samplers
            if not sequence.released
        ]

    def _shared_prefixes(self, decoding: list[Sequence]) -> tuple[SharedPrefix, ...]:
        if self._prefixes is None:
            return ()
        tables = self.cache.page_groups[0].tables
        return self._prefixes.find({each.slot: tables[each].pages for each in decoding})

    def _cut_to_fit_graphs(self, size: int, step_token: int, span: float) -> int:
        """End the last chunk with the largest graph, if the rest fits the next step's.

        Most decodes need that step anyway, and an eager launch would hold them up for longer.
        """
        room = self._graph_tokens - step_token
        next_room = self._graph_tokens - span * (len(self.running) - 1)
        return room if self._capacity.longest_block <= room < size <= room + next_room else size

    def _extend(
        self, sequence: Sequence, result: StepResult, row: int, span: int
    ) -> SequenceUpdate:
        token_ids = [each for each in result.token_ids[row : row + span] if each != REJECTED]
        sequence.samples_in_flight -= 1
        if sequence.decoding:  # or it has been preempted since
            sequence.planned -= span - len(token_ids)
        for kept, token_id in enumerate(token_ids, 1):
            sequence.token_ids.append(token_id)
            if (reason := sequence.finish_reason) is not None:
                token_ids = token_ids[:kept]
                break
        if sequence.decoding:
            self.cache.commit(sequence)
        lent = None
        if reason is not None:
            if sequence.hands_over and reason is FinishReason.LENGTH:
                lent = self.cache.offer(sequence)
            self._release(sequence)
        logprobs: tuple[TokenLogprobs, ...] = ()
        if row in result.logprobs:
            logprobs = tuple(result.logprobs[each] for each in range(row, row + len(token_ids)))
        cached = sequence.cached_tokens or 0
        update = SequenceUpdate(sequence.request.id, tuple(token_ids), logprobs, reason, cached)
        if lent is not None:
            update = update._replace(finish_reason=None, lent_tokens=lent)
        if sequence.delays is None:
            return update
        (waited, preemptions), sequence.delays = sequence.delays, None
        return update._replace(queue_seconds=waited, preemptions=preemptions)

    def _spans(self, due: list[Sequence], most: int, wanted: list[int] | None) -> list[int]:
        """Return the rows of each decode. If they are too many, the longest drafts give way."""
        fitting = min(most, self._capacity.drafts_that_fit(len(due)))
        if wanted is None or not most:
            return [1 + fitting] * len(due)
        spans = [1 + min(wanted[sequence.slot], most) for sequence in due]
        while most > fitting and sum(spans) > self._capacity.max_verify_rows:
            spans, most = [min(span, most) for span in spans], most - 1
        return spans

    def _plan_decodes(self, due: list[Sequence], spans: list[int]) -> list[Sequence]:
        decoding = []
        # Preemption takes the last, so only sequences that this loop has yet to plan.
        for sequence, span in zip(due, spans, strict=True):
            while sequence.running and not self.cache.extend(sequence, sequence.planned + span):
                self._preempt_last()
            if not sequence.running:
                break
            sequence.samples_in_flight += 1
            decoding.append(sequence)
        return decoding

    def _plan_chunk(self, sequence: Sequence, end: int) -> PrefillRow:
        start = sequence.planned
        self.cache.extend(sequence, end)  # which is within its reach
        if end == len(sequence.token_ids):
            sequence.decoding = True
            sequence.samples_in_flight += 1
        return PrefillRow(sequence.slot, start, sequence.token_ids[start:end], sequence.decoding)

    def _admit(self, setups: list[SlotSetup], encoder_busy: bool) -> Sequence | None:
        """Give the next sequence a slot, if there is room. One that needs a copy waits aside."""
        while True:
            arrived = self.copying and self.cache.has_arrived(self.copying[0])
            sequence = self.copying[0] if arrived else self._next_waiting()
            if sequence is None or (encoder_busy and sequence.request.images):
                return None
            outcome = self.cache.admit(sequence, self._free_slots[-1])
            if arrived:
                self.copying.popleft()
            elif outcome is Admission.REFUSED:
                return None
            else:
                self._dequeue(sequence)
            if outcome is Admission.STARTED:
                setups.append(self._start(sequence))
                return sequence
            if outcome is Admission.COPYING:
                self.copying.append(sequence)
                self._hold_adapter(sequence)
            else:
                self._let_go_of_adapter(sequence)
                insort(self.waiting, sequence, key=_PRECEDENCE)

    def _next_waiting(self) -> Sequence | None:
        if (sequence := self._next_in_turn()) is None or self.adapters is None:
            return sequence
        return self.adapters.choose(sequence, self.waiting)

    def _hold_adapter(self, sequence: Sequence) -> int:
        return self.adapters.hold(sequence) if self.adapters else NO_ADAPTER

    def _let_go_of_adapter(self, sequence: Sequence) -> None:
        if self.adapters:
            self.adapters.let_go(sequence)

    def _next_in_turn(self) -> Sequence | None:
        if not self.waiting or len(self._free_slots) <= len(self.copying):
            return None
        # A preempted sequence is recomputed from its tokens, so the last one must have arrived.
        if (front := self.waiting[0]).samples_in_flight:
            return None
        if self.turns is None:
            return front
        running = self.running
        may_wait = bool(running) and running[-1].request.priority <= front.request.priority
        return self.turns.choose(front, may_wait=may_wait)

    def _dequeue(self, sequence: Sequence) -> None:
        if sequence is self.waiting[0]:
            self.waiting.popleft()
        else:
            _remove(self.waiting, sequence)
        if self.turns:
            self.turns.leave_queue(sequence)

    def _start(self, sequence: Sequence) -> SlotSetup:
        self._free_slots.pop()
        sequence.running = True
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hit = sequence.planned
            self.prompt_tokens += len(sequence.token_ids)
            self.device_hit_tokens += (near := min(hit, sequence.device_hit))
            self.host_hit_tokens += hit - near
            waited = self._clock() - sequence.arrived_at
            sequence.delays = waited, 0
            self.queue_seconds += waited
            self.queue_counts[bisect_left(QUEUE_BUCKETS_S, waited)] += 1
        insort(self.running, sequence, key=_PRECEDENCE)
        return _set_up_slot(sequence, self._hold_adapter(sequence))

    def _preempt_last(self) -> None:
        sequence = self.running.pop()
        self._vacate(sequence)
        insort(self.waiting, sequence, key=_PRECEDENCE)
        waited, preemptions = sequence.delays or (0.0, 0)
        sequence.delays = waited, preemptions + 1
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        """End a sequence. Every way of ending comes through here, once."""
        del self._open[sequence.request.id]
        sequence.released = True
        if self._capacity.max_drafts and (reply := _salted_reply(sequence)):
            self._replies.append(reply)
        if sequence.running:
            _remove(self.running, sequence)
            self._vacate(sequence)
            return
        if sequence in self.copying:
            self.copying.remove(sequence)
        else:
            self._dequeue(sequence)
        self.cache.forget(sequence)
        self._let_go_of_adapter(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        if self.turns:
            self.turns.vacate(sequence)
        self.cache.release(sequence)
        self._let_go_of_adapter(sequence)
        self._free_slots.append(sequence.slot)
        if self.images:
            self.images.vacate(sequence)
        sequence.running = sequence.decoding = False


def _remove(queue: MutableSequence[Sequence], sequence: Sequence) -> None:
    del queue[bisect_left(queue, sequence.precedence, key=_PRECEDENCE)]


def _set_up_slot(sequence: Sequence, adapter: int) -> SlotSetup:
    request = sequence.request
    setup = SlotSetup(
        slot=sequence.slot,
        sampling=request.sampling,
        choice=request.choice,
        prompt_ids=request.prompt_ids,
        output_ids=sequence.token_ids[len(request.prompt_ids) :],
        state=sequence.state,
        images=tuple(image._replace(patches=b"") for image in request.images),
        fixed_mask=sequence.fixed_mask,
        cache_salt=sequence.reply_salt,
        adapter=adapter,
        pooled_from=request.pooled_from or 0,
    )
    # A step's own masks hold the stop tokens back by themselves.
    has_masks = sequence.fixed_mask or request.grammar
    if request.min_tokens and request.stop_token_ids and not has_masks:
        least = len(request.prompt_ids) + request.min_tokens
        return setup._replace(min_length=least, held_back=[*request.stop_token_ids])
    return setup


def _pooled(sequence: Sequence, vector: bytes) -> SequenceUpdate:
    waited, preemptions = sequence.delays or (0.0, 0)
    return SequenceUpdate(
        sequence.request.id,
        (),
        finish_reason=FinishReason.STOP,
        cached_tokens=sequence.cached_tokens or 0,
        queue_seconds=waited,
        preemptions=preemptions,
        vector=vector,
    )


def _salted_reply(sequence: Sequence) -> Reply | None:
    salt, ids = sequence.reply_salt, sequence.token_ids
    first = max(len(sequence.request.prompt_ids), len(ids) - MAX_REPLY_TOKENS)
    return Reply(salt, ids[first:]) if salt and first < len(ids) else None


def _plan_score(sequence: Sequence, end: int, step_token: int) -> Score:
    """Cover what is unscored in the chunk that begins at `step_token`."""
    first, last = sequence.unscored.start, sequence.unscored.stop
    end = min(end, last)
    sequence.unscored = range(end, last)
    targets, top = sequence.token_ids[first + 1 : end + 1], sequence.request.prompt_logprobs
    return Score(step_token + first - sequence.planned, targets, top or 0)
