"""The recurrent states of Gated DeltaNet, KDA or Mamba-2 layers of one kind."""

from collections.abc import Collection
from functools import partial

from torch import Tensor

from moesaic.core.step import Capacity, GraphMode
from moesaic.graphs.recorder import GraphBreak
from moesaic.kernels import ops
from moesaic.kernels.delta_inputs import DeltaWeights, cut_into_chunks, new_state
from moesaic.kernels.inputs import HostRows, StepInputs
from moesaic.models.spec import RecurrentSpec


class RecurrentStates:
    """A state for each sequence and each snapshot."""

    def __init__(
        self,
        kind: RecurrentSpec,
        layers: Collection[int],
        eps: float,
        capacity: Capacity,
        like: Tensor,
    ) -> None:
        self.states = new_state(kind, capacity.max_drafts, (len(layers), capacity.num_states), like)
        self.snapshots = self.states.matrices, self.states.recent  # a snapshot has no backlog
        self.of_layer = {layer: self.states.at(index) for index, layer in enumerate(layers)}
        self._eps = eps
        # Static, because the call at a graph break reads the one and writes the other.
        self.projected = like.new_zeros((capacity.max_step_tokens, kind.projected_size))
        self._results = like.new_zeros((capacity.max_step_tokens, kind.value_heads, kind.value_dim))

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        self._inputs, self._decoded = inputs, self._results[: host.num_decodes]
        self._has_decodes, self._verifies = host.num_decodes > 0, host.verifies
        self._filled = self._results[: len(inputs.token_ids)]
        self._chunks = cut_into_chunks(host, self._results.device) if len(host.seq_lens) else None

    def run(
        self,
        layer: int,
        tokens: int,
        weights: DeltaWeights,
        mode: GraphMode,
        graph_break: GraphBreak,
    ) -> Tensor:
        """Take the tokens in `projected` through the recurrence."""
        results = self._results[:tokens]
        if mode is GraphMode.DECODE:
            self._decode(results, layer, weights)
        else:
            graph_break(partial(self._decode_and_prefill, layer, weights))
        return results.flatten(1)

    def _decode(self, out: Tensor, layer: int, weights: DeltaWeights) -> None:
        state = self.of_layer[layer]
        ops.delta_decode(
            out, state, self.projected, weights, self._inputs, self._eps, self._verifies
        )

    def _decode_and_prefill(self, layer: int, weights: DeltaWeights) -> None:
        if self._has_decodes:
            self._decode(self._decoded, layer, weights)
        if (chunks := self._chunks) is not None:
            state = self.of_layer[layer]
            ops.delta_prefill(self._filled, state, self.projected, weights, chunks, self._eps)
