"""A rank that is ready to serve, and what it does in every step."""

from dataclasses import dataclass
from functools import partial

from moesaic.core.step import StepPlan, StepShape
from moesaic.engine.adapters import AdapterLibrary
from moesaic.engine.control import RankControl
from moesaic.engine.copies import FollowerCopies, LeaderCopies
from moesaic.kernels.backends import CompileCounter
from moesaic.parallel.agree import await_step
from moesaic.parallel.topology import Topology
from moesaic.runner.balancer import Balancer
from moesaic.runner.memory import MemoryPlan
from moesaic.runner.results import PendingResult
from moesaic.runner.runner import MaskSource, Runner
from moesaic.runner.warmup import WarmupReport
from moesaic.text.tokenizer import GrammarVocabulary

# What `Heartbeat.exchanges` reads before a step's first collective.
AGREEING, LAUNCHING = 1, 2


@dataclass(frozen=True, slots=True)
class ReadyRank:
    """A rank with its model loaded and warmed up."""

    runner: Runner
    topology: Topology
    balancer: Balancer | None
    memory: MemoryPlan
    warmup: WarmupReport
    compiles: CompileCounter
    vocabulary: GrammarVocabulary | None
    revision: str
    copies: LeaderCopies | FollowerCopies | None  # if there is a host tier
    control: RankControl
    adapters: AdapterLibrary | None = None

    def launch(
        self, plan: StepPlan, shape: StepShape, masks: MaskSource | None = None
    ) -> PendingResult:
        heartbeat = self.topology.heartbeat
        heartbeat.exchanges = LAUNCHING
        result = self.runner.launch(plan, shape, masks).result
        if self.balancer is not None:
            self.balancer.after_launch()
        heartbeat.next_step()
        return result

    def follow_step(self) -> None:
        """Sleep until this shard's leader hands out a step, and launch it."""
        heartbeat, leader = self.topology.heartbeat, self.topology.links.leader
        assert leader is not None
        heartbeat.rest()
        heartbeat.exchanges = LAUNCHING  # only its leader keeps it from that
        source = self.copies if isinstance(self.copies, FollowerCopies) else leader
        plan, shape = await_step(partial(self.control.next_step, source.receive))
        heartbeat.begin()
        self.launch(plan, shape)
