"""All that a layer may know about the step that it runs in."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from moesaic.core.step import StepShape
from moesaic.graphs.recorder import GraphBreak
from moesaic.kernels.inputs import StepInputs
from moesaic.parallel.collectives import Collectives
from moesaic.parallel.dispatch import Dispatcher

if TYPE_CHECKING:
    from moesaic.layers.delta_net import RecurrentStates
    from moesaic.layers.paged_mixer import PagedMixer


@dataclass(frozen=True, slots=True)
class StepContext:
    shape: StepShape
    inputs: StepInputs
    # The mixers: each owns the memory of earlier tokens, for all the layers of its kind.
    attention: "PagedMixer[Any]"
    recurrent: "RecurrentStates | None"
    shard: Collectives
    dispatcher: Dispatcher
    graph_break: GraphBreak
    last_tokens: Tensor | None = None  # each row's, if no other token's hidden state will be read
