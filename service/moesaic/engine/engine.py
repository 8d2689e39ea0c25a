"""A shard's engine, on its first rank: it plans the next step while the device runs this one."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from moesaic.core.adapters import ADAPTER_GONE
from moesaic.core.control import Command, ServerState, Verb
from moesaic.core.sequence import FinishReason, SequenceRequest, SequenceUpdate
from moesaic.core.settings import Settings
from moesaic.core.shard import ShardInfo, ShardStats
from moesaic.core.step import GraphMode, StepPlan, StepShape
from moesaic.engine.control import Orders
from moesaic.engine.copies import LeaderCopies
from moesaic.engine.grammars import Grammars
from moesaic.engine.guides import NO_TOKEN_LEFT, Guide
from moesaic.engine.rank import AGREEING, ReadyRank
from moesaic.engine.routed_experts import PendingExperts
from moesaic.engine.startup import start_rank
from moesaic.parallel.agree import agree, announce
from moesaic.runner.results import PendingResult
from moesaic.scheduling.adapters import AdapterSlots
from moesaic.scheduling.draft_policy import DraftPolicy
from moesaic.scheduling.scheduler import Scheduler

_IDLE = StepPlan()


class _Launched(NamedTuple):
    number: int
    plan: StepPlan
    result: PendingResult
    began: float | None  # None if its time says nothing about its own drafts
    experts: PendingExperts | None


class Engine:
    """A shard's scheduler and step loop. Not thread-safe: `EngineLoop` puts it behind a queue."""

    def __init__(
        self, rank: ReadyRank, *, prefix_caching: bool = True, adaptive_speculation: bool = True
    ) -> None:
        self.rank = rank
        self.orders = Orders(rank.topology)
        self.buckets = rank.memory.buckets
        runner, capacity, library = rank.runner, rank.memory.capacity, rank.adapters
        self._copies = copies = rank.copies if isinstance(rank.copies, LeaderCopies) else None
        self.scheduler = Scheduler(
            capacity,
            prefix_caching=prefix_caching,
            graph_tokens=max(self.buckets.piecewise, default=0),
            host_tier=copies is not None,
            adapters=AdapterSlots(library.adapters.own_slots, library.digests) if library else None,
        )
        if library is not None:
            library.in_use = lambda: self.scheduler.open_adapters
        if copies and (tier := self.scheduler.cache.tier):
            copies.serve(tier)
        passes = runner.drafter.passes if runner.drafter else lambda _: ()
        self.policy = DraftPolicy(capacity, lambda n: len(passes(n)), adaptive=adaptive_speculation)
        spec, device = runner.model.spec, runner.device
        self.info = ShardInfo(
            architecture=spec.architecture,
            vocab_size=spec.vocab_size,
            max_model_len=capacity.max_model_len,
            max_num_seqs=capacity.max_sequences,
            cache_tokens=capacity.cache_tokens,
            eos_token_ids=spec.eos_token_ids,
            dtype=str(runner.model.embedding.dtype).removeprefix("torch."),
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            revision=rank.revision,
            host_cache_tokens=copies.copier.cache_tokens if copies else 0,
            routed=capacity.routed,
            takes_commands=self.orders.gives,
            page_format=copies.transfers.page_format if copies and copies.transfers else "",
        )
        self.grammars = Grammars(rank.vocabulary, runner.real_tokens)
        self._guides: dict[str, Guide] = {}
        self._updates: list[SequenceUpdate] = []  # that the next call of `step` returns
        self._running: _Launched | None = None
        self._held: dict[str, tuple[SequenceRequest, Guide | None]] = {}  # came during a pause
        self._frozen = False
        self._drafts = 0  # the most that the group allows in the next plan
        self._last_result_at = 0.0
        self._steps: Counter[GraphMode] = Counter()
        self._idle_steps = self._step_tokens = self._padding_tokens = 0
        self._all2all_rows = self._all2all_tokens = 0
        self._sends_tokens = bool(spec.moe) and rank.topology.layout.sends_tokens
        self._compiles_when_ready = rank.compiles.count

    @classmethod
    def load(cls, settings: Settings) -> "Engine":
        return cls.on(start_rank(settings), settings)

    @classmethod
    def on(cls, rank: ReadyRank, settings: Settings) -> "Engine":
        return cls(
            rank,
            prefix_caching=settings.enable_prefix_caching,
            adaptive_speculation=settings.adaptive_speculation,
        )

    @property
    def has_work(self) -> bool:
        reading = self._copies and self._copies.reading
        may_run = self.scheduler.has_work and not self._frozen
        return may_run or bool(self._updates or self.orders.due or reading)

    def add(
        self, requests: Sequence[SequenceRequest], guides: Mapping[str, Guide] | None = None
    ) -> None:
        """Queue sequences that have passed `SequenceRequest.check`.

        Their grammars are compiled now, unless `guides` has been made on another thread.
        """
        guides = self.grammars.compile(requests) if guides is None else guides
        state = self.rank.control.state
        for request in requests:
            if request.aborts is not None and request.aborts < state.aborts:  # between two shards
                self._updates.append(SequenceUpdate(request.id, (), (), FinishReason.ABORT))
            elif state.holds_requests:
                self._held[request.id] = request, guides.get(request.id)
            elif request.adapter and not self.scheduler.digest_of(request.adapter):  # just unloaded
                self._updates.append(SequenceUpdate(request.id, (), grammar_error=ADAPTER_GONE))
            else:
                sequence = self.scheduler.add(request)
                if request.is_guided:
                    self._guides[request.id] = guide = guides[request.id]
                    sequence.fixed_mask = guide.fixed_mask
                    sequence.guided_from = guide.needed_from(len(request.output_ids))
                    self._end_if_stuck(request.id)

    def abort(self, ids: Sequence[str]) -> None:
        for sequence_id in ids:
            self.scheduler.abort(sequence_id)
            self._guides.pop(sequence_id, None)
            self._held.pop(sequence_id, None)

    def step(self) -> list[SequenceUpdate]:
        """Launch the next step, then wait for the one before it and return its tokens.

        Every call is one round of agreement, so the group's other shards must call this too.
        """
        launched = None
        if self._copies:
            self._copies.collect()
        topology, peers = self.rank.topology, self.orders.peers
        wanted = self.policy.wanted if self._drafts else None
        plan = None if self._frozen else self.scheduler.plan(self._drafts, wanted)
        if plan is None:
            plan = _IDLE
        else:
            self.policy.begin(plan)
        vote = self._vote() if peers else 0
        if self._copies:
            self._copies.start()
        topology.heartbeat.exchanges = AGREEING
        if (shape := agree(plan, self.buckets, peers, vote)) is None:
            topology.heartbeat.exchanges = 0
            if self._copies and self._running is None:
                self._copies.pause()
        else:
            announce(plan, shape, topology.links.followers)
            began = time.perf_counter() if self._only_decodes(plan, shape) else None
            number, result = topology.heartbeat.step, self.rank.launch(plan, shape, self._masks)
            self._count(plan, shape)
            self._drafts = shape.next_drafts
            if plan is _IDLE:
                self._idle_steps += 1
            else:
                launched = _Launched(number, plan, result, began, self._fetch_experts(plan))
        self._commit_running()
        self._running = launched
        if launched is not None and not launched.result.overlaps:
            self._commit_running()
        if shape is not None and not peers:  # alone, it need not choose before the latest result
            self._drafts = self._vote()
        return self.take_updates()

    def take_updates(self) -> list[SequenceUpdate]:
        updates, self._updates = self._updates, []
        return updates

    def obey(self, command: Command) -> str:
        """Run one of `orders.due`, after a call of `step`. A refusal is an InvalidRequestError."""
        if command.verb is Verb.APPLY:
            self._commit_running()
            if self._copies:
                self._copies.finish()
        old = self.rank.control.state
        report = self.rank.control.run(command)
        if command.verb is Verb.APPLY:
            self._adopt(old, command.state)
        return report

    def _adopt(self, old: ServerState, new: ServerState) -> None:
        """Follow a change of state that every rank has made."""
        if self.scheduler.adapters and (library := self.rank.adapters):
            self.scheduler.adapters.follow(library.digests, library.adapters.on_host)
        self._frozen = new.frozen
        if new.aborts != old.aborts:
            self.abort(ids := [*self.scheduler.open_ids, *self._held])
            self._updates += [SequenceUpdate(id_, (), (), FinishReason.ABORT) for id_ in ids]
        if new.cache_key != old.cache_key:
            self.scheduler.start_over(new.cache_key.encode())
        if not new.holds_requests:
            held, self._held = self._held, {}
            guides = {id_: guide for id_, (_, guide) in held.items() if guide}
            self.add([request for request, _ in held.values()], guides)

    def _fetch_experts(self, plan: StepPlan) -> PendingExperts | None:
        runner = self.rank.runner
        return PendingExperts(runner, plan, self.scheduler.samplers) if self.info.routed else None

    def _vote(self) -> int:
        return self.policy.vote(len(self.scheduler.running), self._steps.total())

    def follow_growth(self) -> bool:
        """Take note of the host tier's new memory, and return whether more is to come."""
        if self._copies is None or not self._copies.growing:
            return False
        self._copies.collect()
        return self._copies.growing

    def _masks(self, decode_tokens: Callable[[], list[int]]) -> NDArray[np.int32]:
        """Return this step's token masks. They follow from the last step, so it is committed."""
        guided = self.scheduler.guided
        self._commit_running()
        tokens = decode_tokens() if any(span > 1 for _, _, span in guided) else []
        # A released sequence's id may be another's by now.
        rows = [
            (
                each,
                None if each.released else self._guides[each.request.id],
                tokens[row + 1 : row + span],
            )
            for each, row, span in guided
        ]
        masks = self.grammars.masks(rows)
        for sequence, guide, _ in rows:
            if guide is not None:
                self._end_if_stuck(sequence.request.id)
        return masks

    def _end_if_stuck(self, sequence_id: str) -> None:
        if error := self._guides[sequence_id].error:
            self.abort([sequence_id])
            self._updates.append(SequenceUpdate(sequence_id, (), grammar_error=error))

    def _count(self, plan: StepPlan, shape: StepShape) -> None:
        tokens, layout = plan.num_tokens, self.rank.topology.layout
        self._steps[shape.mode] += 1
        self._step_tokens += tokens
        self._padding_tokens += shape.tokens_run(plan) - tokens
        if self._sends_tokens:
            self._all2all_rows += layout.tokens_per_rank(shape.num_tokens)
            self._all2all_tokens += layout.tokens_per_rank(tokens)

    def _only_decodes(self, plan: StepPlan, shape: StepShape) -> bool:
        """Whether the step's time is that of this plan's decodes and drafts alone."""
        return not shape.prefills and shape.drafts == plan.drafts and not plan.encode

    def _commit_running(self) -> None:
        step, self._running = self._running, None
        if step is None:
            return
        heartbeat = self.rank.topology.heartbeat
        heartbeat.awaited = step.number
        result, now = step.result.wait(), time.perf_counter()
        heartbeat.awaited = 0
        # A step that was queued behind another began when that one ended.
        seconds = step.began and now - max(step.began, self._last_result_at)
        self._last_result_at = now
        self.policy.note(step.plan, result, seconds)
        updates = self.scheduler.commit(result)
        if step.experts:
            updates = step.experts.add_to(updates)
        for index, update in enumerate(updates) if self._guides else ():
            if (guide := self._guides.get(update.id)) is None:
                continue
            if guide.dead_end is not None and guide.dead_end < len(update.token_ids):
                updates[index] = SequenceUpdate(update.id, (), grammar_error=NO_TOKEN_LEFT)
                self.abort([update.id])
            elif update.is_last:
                del self._guides[update.id]
        self._updates += updates

    def stats(self) -> ShardStats:
        scheduler, cache, balancer = self.scheduler, self.scheduler.cache, self.rank.balancer
        pools, states = (
            [group.pool for group in cache.page_groups],
            cache.states and cache.states.pool,
        )
        pool = min(pools, key=lambda each: each.num_free / each.num_pages)  # the fullest
        return ShardStats(
            waiting=len(scheduler.waiting),
            running=len(scheduler.running) + len(scheduler.copying),
            copying=len(scheduler.copying),
            used_pages=pool.num_pages - pool.num_free,
            total_pages=pool.num_pages,
            used_states=states.num_states - states.num_free if states else 0,
            total_states=states.num_states if states else 0,
            snapshots=states.num_snapshots if states else 0,
            preemptions=scheduler.preemptions,
            prompt_tokens=scheduler.prompt_tokens,
            device_hit_tokens=scheduler.device_hit_tokens,
            host_hit_tokens=scheduler.host_hit_tokens,
            eager_steps=self._steps[GraphMode.EAGER],
            piecewise_steps=self._steps[GraphMode.PIECEWISE],
            decode_graph_steps=self._steps[GraphMode.DECODE],
            late_compiles=self.rank.compiles.count - self._compiles_when_ready,
            idle_steps=self._idle_steps,
            step_tokens=self._step_tokens,
            padding_tokens=self._padding_tokens,
            all2all_rows=self._all2all_rows,
            all2all_tokens=self._all2all_tokens,
            queue_microseconds=round(scheduler.queue_seconds * 1e6),
            queue_counts=tuple(scheduler.queue_counts),
            expert_moves=balancer.moves if balancer else 0,
            expert_load=balancer.load if balancer else (),
            images_encoded=scheduler.images.encoded if scheduler.images else 0,
            image_hits=scheduler.images.hits if scheduler.images else 0,
            adapter_loads=scheduler.adapters.loaded if scheduler.adapters else 0,
            drafted=tuple(self.policy.acceptance.drafted.tolist()),
            accepted=tuple(self.policy.acceptance.accepted.tolist()),
            **(self._copies.stats() if self._copies else {}),
        )
