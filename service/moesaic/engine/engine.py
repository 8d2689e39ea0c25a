"""A shard's engine, on its first rank: it plans the next step while the device runs this one."""

from collections import Counter
from collections.abc import Sequence

import torch

from moesaic.core.sequence import SequenceRequest, SequenceUpdate
from moesaic.core.settings import Settings
from moesaic.core.shard import ShardInfo, ShardStats
from moesaic.core.step import PAGE_SIZE, GraphMode, StepPlan
from moesaic.engine.rank import AGREEING, ReadyRank
from moesaic.engine.startup import start_rank
from moesaic.parallel.agree import agree, announce
from moesaic.runner.results import PendingResult
from moesaic.scheduling.scheduler import Scheduler


class Engine:
    """Not thread-safe: `EngineLoop` puts it behind a queue."""

    def __init__(self, rank: ReadyRank, *, prefix_caching: bool = True) -> None:
        self.rank = rank
        self.buckets = rank.memory.buckets
        runner, capacity = rank.runner, rank.memory.capacity
        self.scheduler = Scheduler(capacity, prefix_caching=prefix_caching)
        config, device = runner.model.config, runner.device
        self.info = ShardInfo(
            architecture=config.architecture,
            vocab_size=config.vocab_size,
            max_model_len=capacity.max_model_len,
            max_num_seqs=capacity.max_rows,
            cache_tokens=capacity.num_pages * PAGE_SIZE,
            eos_token_ids=config.eos_token_ids,
            dtype=str(runner.model.embedding.dtype).removeprefix("torch."),
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        )
        self._running: PendingResult | None = None
        self._steps: Counter[GraphMode] = Counter()
        self._idle_steps = 0
        self._compiles_when_ready, self._captures_when_ready = rank.compiles.count, runner.captures

    @classmethod
    def load(cls, settings: Settings) -> "Engine":
        return cls(start_rank(settings), prefix_caching=settings.enable_prefix_caching)

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add(self, requests: Sequence[SequenceRequest]) -> None:
        """Queue sequences that have passed `SequenceRequest.check`."""
        for request in requests:
            self.scheduler.add(request)

    def abort(self, ids: Sequence[str]) -> None:
        for sequence_id in ids:
            self.scheduler.abort(sequence_id)

    def step(self) -> list[SequenceUpdate]:
        """Launch the next step, then wait for the one before it and return its tokens.

        Every call is one round of agreement, so the group's other shards must call this too.
        """
        previous, self._running = self._running, None
        topology, plan = self.rank.topology, self.scheduler.plan() or StepPlan()
        topology.pulse.exchanges = AGREEING
        if (shape := agree(plan, self.buckets, topology.links.peers)) is None:
            topology.pulse.exchanges = 0
        else:
            announce(plan, shape, topology.links.followers)
            result = self.rank.launch(plan, shape)
            self._steps[shape.mode] += 1
            if not plan.num_rows:
                self._idle_steps += 1
            elif result.overlaps:
                self._running = result
            else:
                return self.scheduler.commit(result.wait())
        return self.scheduler.commit(previous.wait()) if previous else []

    def stats(self) -> ShardStats:
        scheduler, pool, balancer = self.scheduler, self.scheduler.pool, self.rank.balancer
        return ShardStats(
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            used_pages=pool.num_pages - pool.num_free,
            total_pages=pool.num_pages,
            preemptions=scheduler.preemptions,
            eager_steps=self._steps[GraphMode.EAGER],
            piecewise_steps=self._steps[GraphMode.PIECEWISE],
            decode_graph_steps=self._steps[GraphMode.DECODE],
            late_compiles=self.rank.compiles.count - self._compiles_when_ready,
            late_captures=self.rank.runner.captures - self._captures_when_ready,
            idle_steps=self._idle_steps,
            expert_moves=balancer.moves if balancer else 0,
            expert_load=balancer.load if balancer else (),
        )
