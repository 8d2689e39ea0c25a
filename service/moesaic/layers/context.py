"""All that a layer may know about the step that it runs in."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from moesaic.core.step import StepShape
from moesaic.graphs.recorder import GraphBreak
from moesaic.kernels.inputs import StepInputs
from moesaic.layers.cache_store import CacheStore
from moesaic.parallel.collectives import Collectives
from moesaic.parallel.dispatch import Dispatcher


@dataclass(frozen=True, slots=True, kw_only=True)
class StepContext:
    shape: StepShape
    inputs: StepInputs
    caches: CacheStore
    shard: Collectives
    dispatcher: Dispatcher
    graph_break: GraphBreak
    last_tokens: Tensor | None = None  # each row's, if no other token's hidden state will be read
    layer_inputs: Tensor | None = None  # [tokens, layers, width], of per-layer embeddings
    # [tapped layers of the tower, tokens or more, hidden], with zeros for text. Not for decodes.
    image_features: Tensor | None = None
    # For a drafter: a number of layers, and where to copy the stream after them.
    taps: Sequence[tuple[int, Tensor]] = ()
    twin: Dispatcher | None = None  # if the step runs in halves: the second's
    first_token: int = 0  # of this half, in buffers that outlast a sublayer
