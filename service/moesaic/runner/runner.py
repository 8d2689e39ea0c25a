"""Runs the model: eagerly, into a recorder, or as a replay."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.step import Capacity, GraphMode, Score, StepPlan, StepShape
from moesaic.graphs.buckets import MAX_PIECEWISE_BUCKET
from moesaic.graphs.cpu import CpuRecorder
from moesaic.graphs.cuda import CudaRecorder
from moesaic.graphs.recorder import Call, GraphBreak, Recorder, call_now
from moesaic.kernels import ops
from moesaic.kernels.inputs import StepInputs
from moesaic.layers.cache_store import CacheStore
from moesaic.layers.context import StepContext
from moesaic.layers.decoder import Decoder, Product
from moesaic.layers.draft_model import DraftModel
from moesaic.parallel.collectives import Collectives
from moesaic.parallel.dispatch import Dispatcher
from moesaic.runner.adapters import Adapters
from moesaic.runner.buffers import StepBuffers
from moesaic.runner.drafters import Drafter, HeadDrafter, Pass
from moesaic.runner.host_copies import HostCopies, upload
from moesaic.runner.image_encoder import ImageEncoder
from moesaic.runner.model_drafters import model_drafter
from moesaic.runner.narrow_head import NarrowHead, head_to_narrow
from moesaic.runner.pooler import Pooler
from moesaic.runner.results import Logprobs, PendingResult
from moesaic.runner.sampler import Sampler
from moesaic.runner.slots import NO_LOGPROBS, Slots
from moesaic.runner.text_drafter import TextDrafter

# Called with the model already queued, for the masks of the plan's guided rows. It is given a call
# that waits for the tokens of the decode rows, drafts included.
MaskSource = Callable[[Callable[[], list[int]]], NDArray[np.int32]]


class StepOutput(NamedTuple):
    """A step's tensors and result, whether replayed or eager. The next launch overwrites them."""

    embeddings: Tensor  # [tokens, hidden], with the images' merged in
    # [tokens, hidden], after the final norm. Past the largest graph's size, it may be
    # valid only at each row's last token.
    hidden: Tensor
    # [rows, real tokens], of each row's last token, before `logit_scale`. A rank has only the
    # rows that it sampled.
    logits: Tensor
    result: PendingResult


class Halves(NamedTuple):
    """What a runner needs to run decode steps in halves."""

    twin: Dispatcher
    fewest_rows: int


class Runner:
    """Runs step plans on one rank's model, and owns its buffers, caches and graphs."""

    def __init__(
        self,
        model: Decoder,
        capacity: Capacity,
        real_tokens: int,
        shard: Collectives,
        dispatcher: Dispatcher,
        draft_model: DraftModel | None = None,
    ) -> None:
        spec, like = model.spec, model.embedding
        self.model, self.capacity, self.device = model, capacity, like.device
        mrope = any(rope.mrope for rope in spec.ropes)
        self.slots = Slots(capacity, 1 if spec.pooling else real_tokens, like.device, mrope=mrope)
        self.buffers = StepBuffers(capacity, spec.hidden_size, like.device, like.dtype)
        self.caches = CacheStore(spec.shard(model.part), capacity, like)
        self._shard, self._dispatcher = shard, dispatcher
        self._recorder: Recorder = CudaRecorder() if like.is_cuda else CpuRecorder()
        self._replays: dict[tuple[Pass, GraphMode, int, bool, bool], Call] = {}
        self.adapters: Adapters | None = None  # given before warm-up
        self.real_tokens = real_tokens
        self.halves: Halves | None = None  # set before any graph is captured
        self._place_masks: Call | None = None  # of the step being launched
        # Outputs are static and shared, or each graph would keep a copy of its own alive.
        self._hidden = like.new_empty((capacity.max_step_tokens, spec.hidden_size))
        head = model.pooling_head
        self._pooler = None if head is None else Pooler(head, capacity, self._hidden)
        vocab = 0 if spec.pooling else model.part.padded_vocab_size(spec.vocab_size)
        self._logits = like.new_empty((capacity.max_rows, vocab))
        self._sampler = Sampler(
            model, shard, self.slots.state, self._logits, real_tokens, capacity.sampled_at_once
        )
        # Each row's token and its text drafts' strength, which one copy takes to the host.
        self._by_row = like.new_zeros((2, capacity.max_rows), dtype=torch.int64)
        self._sampled: Tensor = self._by_row[0]
        self.encoder: ImageEncoder | None = None
        if model.vision is not None and capacity.images is not None:
            self.encoder = ImageEncoder(model.vision, capacity.images, self._recorder, self._hidden)
        whole = head_to_narrow(model, like.itemsize, on_gpu=like.is_cuda)
        self.narrow_head = (
            NarrowHead(whole) if whole is not None and capacity.fits_narrow_head else None
        )
        self.drafter: Drafter | None = None
        self._taps: list[tuple[int, Tensor]] = []
        if draft_model is not None:
            state, caches = self.slots.state, self.caches
            self.drafter = model_drafter(draft_model, model, capacity, state, caches, real_tokens)
            self._taps = self.drafter.taps
        elif model.draft_head is not None:
            sample = partial(self._sample, product=self.narrow_head)
            self.drafter = HeadDrafter(model, capacity, self.slots.state, self.caches, sample)
        elif capacity.max_drafts:
            self.drafter = TextDrafter(capacity, self.slots.state, self.caches, self._by_row[1])

    @torch.inference_mode()
    def launch(
        self,
        plan: StepPlan,
        shape: StepShape,
        masks: MaskSource | None = None,
        *,
        capture: bool = False,
    ) -> StepOutput:
        """Queue one step on the device, drafts first, without waiting for it.

        Only a shard's first rank has `masks`.

        With `capture`, graphs are recorded instead, and the output means nothing. They are the
        drafter's if there is a `draft_shape`, and otherwise the model's.
        """
        self._follow(plan)
        if self.adapters is not None:  # before the embedding, so that kernels may read it early
            self.adapters.follow(plan, shape.adapter_loads)
            if shape.adapted:
                self.adapters.fill(plan, shape.tokens_run(plan))
        if self.encoder is not None and plan.encode is not None:
            self.encoder.encode(plan.encode)
        if shape.draft_shape is not None:
            self._draft(plan, shape.draft_shape, shape.drafts, capture)
        groups = self.buffers.fill(plan, shape, self.slots)
        inputs, _ = groups[0]
        self._place_masks = self._mask_placer(plan, inputs, masks) if plan.guided else None
        self.model.embed(inputs.embeddings, inputs.token_ids, self._shard)
        if self.encoder is not None and shape.mode is not GraphMode.DECODE:
            self.encoder.merge(inputs.embeddings, plan.merges)
        self.caches.prepare(groups)
        last_tokens = self._tokens_to_finish(plan, inputs)
        self._run(self._forward, inputs, shape, capture and not shape.draft_shape, last_tokens)
        if self.caches.routed is not None:
            self.caches.routed.keep(inputs.cache_indices)
        if self._pooler is not None:
            tokens, vectors = plan.num_tokens, self._pooler.pool(plan, inputs)
            return StepOutput(
                inputs.embeddings[:tokens], self._hidden[:tokens], self._logits, vectors
            )
        scores = [self._score(score) for score in plan.scores]
        if shape.mode is not GraphMode.DECODE and plan.num_rows and not capture:
            # How many rows there are is no part of the shape, so no graph can hold this.
            self._finish(self._hidden.index_select(0, inputs.query_ends - 1), inputs, call_now)

        rows, tokens, logprobs = plan.num_rows, plan.num_tokens, None
        logits = self._logits[:rows, : self.real_tokens]
        if ((wanted := self.slots.logprobs[plan.slots]) != NO_LOGPROBS).any() and not capture:
            sampled = shape.num_tokens if shape.mode is GraphMode.DECODE else rows
            logprobs = self._sampler.logprobs(self._sampled[:rows], sampled)
        by_row = self._by_row[: 1 + isinstance(self.drafter, TextDrafter), :rows]
        result = PendingResult(by_row, logprobs, wanted, scores)
        return StepOutput(inputs.embeddings[:tokens], self._hidden[:tokens], logits, result)

    @torch.inference_mode()
    def start_over(self) -> None:
        """Drop or make again what drafts have taken from earlier weights."""
        if isinstance(self.drafter, TextDrafter):
            self.drafter.forget()
        if self.narrow_head is not None:
            self.narrow_head.refresh()

    def _follow(self, plan: StepPlan) -> None:
        self.slots.follow(plan)
        if isinstance(self.drafter, TextDrafter):
            self.drafter.follow(plan)
        for source, target in plan.commands:
            self.caches.copy_state(source, target)

    def _draft(self, plan: StepPlan, shape: StepShape, drafts: int, capture: bool) -> None:
        """Run the drafter's passes, even with nothing to draft: others need this rank's experts."""
        assert self.drafter is not None
        if not (passes := self.drafter.passes(drafts)):
            return
        groups = self.buffers.fill(
            StepPlan(decodes=plan.drafting, prefixes=plan.prefixes), shape, self.slots
        )
        inputs, _ = groups[0]
        self.caches.prepare(groups)
        for work in passes:
            self._run(work, inputs, shape, capture)

    def _tokens_to_finish(self, plan: StepPlan, inputs: StepInputs) -> Tensor | None:
        """Return each row's last token, if the step has no graph and reads no other's result."""
        reads_all = plan.scores or self._taps or self.model.draft_head is not None
        reads_all = reads_all or (self._pooler is not None and self._pooler.reads_all)
        if reads_all or self.caches.routed or plan.num_tokens <= MAX_PIECEWISE_BUCKET:
            return None
        return inputs.query_ends - 1

    def _run(
        self,
        work: Pass,
        inputs: StepInputs,
        shape: StepShape,
        capture: bool,
        last_tokens: Tensor | None = None,
    ) -> None:
        twin = self.twin_for(shape) if work == self._forward else None

        def run(graph_break: GraphBreak) -> None:
            ctx = StepContext(
                shape=shape,
                inputs=inputs,
                caches=self.caches,
                shard=self._shard,
                dispatcher=self._dispatcher,
                graph_break=graph_break,
                last_tokens=last_tokens,
                image_features=None if self.encoder is None else self.encoder.features,
                taps=self._taps,
                twin=twin,
            )
            work(self._hidden[: len(inputs.embeddings)], ctx)

        key = (work, *shape.graph_key)
        if capture:
            if twin is not None and self.device.type == "cuda":  # to load the halves' kernels
                run(call_now)
            self._replays[key] = self._recorder.capture(run)
        elif shape.mode is GraphMode.EAGER:
            run(call_now)
        else:
            self._replays[key]()

    def twin_for(self, shape: StepShape) -> Dispatcher | None:
        """Return the second half's dispatcher, if such a step runs in halves."""
        if self.halves is None or shape.mode is not GraphMode.DECODE:
            return None
        if shape.adapted:  # its tokens are grouped by adapter over the whole step
            return None
        # A recurrent layer takes a token and its drafts together, and the cut could part them.
        if shape.tiled and self.capacity.max_drafts and self.caches.recurrent:
            return None
        return self.halves.twin if shape.num_tokens >= self.halves.fewest_rows else None

    def _forward(self, hidden: Tensor, ctx: StepContext) -> None:
        with self.adapters.applied() if self.adapters and ctx.shape.adapted else nullcontext():
            self.model(hidden, ctx.inputs.embeddings, ctx)
        if self.drafter is not None:
            self.drafter.remember(hidden, ctx)
        if ctx.shape.mode is GraphMode.DECODE:
            self._finish(hidden, ctx.inputs, ctx.graph_break)

    def _finish(self, last_hidden: Tensor, inputs: StepInputs, graph_break: GraphBreak) -> None:
        """Sample, and move each sequence past what it accepts."""
        graph_break(self._before_sampling)
        self._accept(self._sample(last_hidden, inputs), inputs)
        if self.drafter is not None:
            self.drafter.commit(self._hidden, inputs)

    def _accept(self, sampled: Tensor, inputs: StepInputs) -> None:
        ops.advance(self.slots.state, sampled, inputs)

    def _before_sampling(self) -> None:
        if self._place_masks is not None:
            self._place_masks()

    def _mask_placer(self, plan: StepPlan, inputs: StepInputs, source: MaskSource | None) -> Call:
        first = self.capacity.max_sequences
        target = self.slots.state.masks[first : first + len(plan.guided)]
        # Queued ahead of the model, so the host has the drafts while the device verifies them.
        drafts = HostCopies(inputs.token_ids[: plan.num_decode_rows])

        def place() -> None:
            if source is None:
                target.zero_()
            else:
                upload(target, source(lambda: drafts.wait()[0].tolist()))
            self._shard.all_reduce(target)

        return place

    def _score(self, score: Score) -> Logprobs:
        targets = self._sampled.new_empty(len(score.targets))
        upload(targets, np.array(score.targets, np.int64))
        hidden = self._hidden[score.step_token :][: len(targets)]
        return self._sampler.score(hidden, targets, score.top)

    def _sample(self, hidden: Tensor, inputs: StepInputs, product: Product | None = None) -> Tensor:
        self._sampler.sample(sampled := self._sampled[: len(hidden)], hidden, inputs, product)
        return sampled
