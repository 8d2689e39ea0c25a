"""All that a layer may know about the step that it runs in."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from moesaic.core.step import StepShape
from moesaic.graphs.recorder import GraphBreak
from moesaic.kernels.inputs import HostRows, StepInputs
from moesaic.parallel.collectives import Collectives
from moesaic.parallel.dispatch import Dispatcher


class Mixer(Protocol):
    """Mixes each token with those before it, and owns the memory of them, for all its layers."""

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        """Plan a step, once for all layers and outside any graph."""

    def run(
        self, layer: int, projected: Tensor, gains: Tensor | None, ctx: "StepContext"
    ) -> Tensor:
        """Map one layer's input projection to what its output projection takes."""

    def commit(self, inputs: StepInputs) -> None:
        """After sampling, keep exactly the first `seq_lens` tokens of each row."""


@dataclass(frozen=True, slots=True)
class StepContext:
    shape: StepShape
    inputs: StepInputs
    mixer: Mixer
    shard: Collectives
    dispatcher: Dispatcher
    graph_break: GraphBreak
