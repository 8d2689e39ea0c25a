"""Runs the model: eagerly, into a recorder, or as a replay."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.core.step import Capacity, GraphMode, StepPlan, StepShape
from moesaic.graphs.cpu import CpuRecorder
from moesaic.graphs.cuda import CudaRecorder
from moesaic.graphs.recorder import Call, GraphBreak, Recorder, call_now
from moesaic.kernels import ops
from moesaic.kernels.inputs import StepInputs
from moesaic.layers.attention import PagedAttention
from moesaic.layers.context import StepContext
from moesaic.models.decoder import Decoder
from moesaic.parallel.collectives import Collectives
from moesaic.parallel.dispatch import Dispatcher
from moesaic.runner.buffers import StepBuffers
from moesaic.runner.results import PendingResult
from moesaic.runner.slots import Slots


class StepOutput(NamedTuple):
    """The same after a replay as after an eager run. The next launch overwrites the tensors."""

    embeddings: Tensor  # [tokens, hidden]
    hidden: Tensor  # [tokens, hidden], after the final norm
    logits: Tensor  # [rows, real tokens], of each row's last token, before `logit_scale`
    result: PendingResult


class Runner:
    def __init__(
        self,
        model: Decoder,
        capacity: Capacity,
        real_tokens: int,
        shard: Collectives,
        dispatcher: Dispatcher,
    ) -> None:
        config, like = model.slices.narrow(model.config), model.embedding
        self.model, self.capacity, self.device = model, capacity, like.device
        self.slots = Slots(capacity, real_tokens, like.device)
        self.buffers = StepBuffers(capacity, config.hidden_size, like.device, like.dtype)
        self.mixer = PagedAttention(config, capacity, like.device, like.dtype)
        self.captures = 0
        self._shard, self._dispatcher = shard, dispatcher
        self._recorder: Recorder = CudaRecorder() if like.is_cuda else CpuRecorder()
        self._replays: dict[StepShape, Call] = {}
        self._real_tokens = real_tokens
        # Outputs are static and shared, or each graph would keep a copy of its own alive.
        self._hidden = like.new_empty((capacity.max_step_tokens, config.hidden_size))
        self._logits = like.new_empty((capacity.max_rows, model.slices.padded_vocab_size))
        self._sampled = like.new_zeros(capacity.max_rows, dtype=torch.int64)

    @torch.inference_mode()
    def launch(self, plan: StepPlan, shape: StepShape, *, capture: bool = False) -> StepOutput:
        """Queue one step on the device, without waiting for it.

        With `capture`, the shape's graphs are recorded instead, and the output means nothing.
        """
        self.slots.follow(plan)
        inputs, host = self.buffers.fill(plan, shape, self.slots)
        self.model.embed(inputs.embeddings, inputs.token_ids, self._shard)
        self.mixer.prepare(inputs, host)
        if capture:
            self._replays[shape] = self._recorder.capture(partial(self._forward, inputs, shape))
            self.captures += 1
        else:
            if shape.mode is GraphMode.EAGER:
                self._forward(inputs, shape, call_now)
            else:
                self._replays[shape]()
            if shape.mode is not GraphMode.DECODE and plan.num_rows:
                # How many rows there are is no part of the shape, so no graph can hold this.
                self._sample(self._hidden.index_select(0, inputs.query_ends - 1), inputs)

        rows, tokens = plan.num_rows, plan.num_tokens
        logits = self._logits[:rows, : self._real_tokens]
        wanted = self.slots.logprobs[plan.slots]
        result = PendingResult(self._sampled[:rows], logits, self.model.config.logit_scale, wanted)
        return StepOutput(inputs.embeddings[:tokens], self._hidden[:tokens], logits, result)

    def _forward(self, inputs: StepInputs, shape: StepShape, graph_break: GraphBreak) -> None:
        ctx = StepContext(shape, inputs, self.mixer, self._shard, self._dispatcher, graph_break)
        hidden = self._hidden[: len(inputs.embeddings)]
        self.model(hidden, inputs.embeddings, ctx)
        if shape.mode is GraphMode.DECODE:
            self._sample(hidden, inputs)

    def _sample(self, hidden: Tensor, inputs: StepInputs) -> None:
        logits, sampled = self._logits[: len(hidden)], self._sampled[: len(hidden)]
        self.model.project(logits, hidden, self._shard)
        scale, state = self.model.config.logit_scale, self.slots.state
        ops.sample(sampled, logits[:, : self._real_tokens], scale, inputs, state)
        self.mixer.commit(inputs)
        ops.advance(state, sampled, inputs)
