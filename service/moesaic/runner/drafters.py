"""Where drafts come from. They decide only the speed: a wrong one changes no output."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from moesaic.core.step import Capacity
from moesaic.kernels import ops
from moesaic.kernels.inputs import SlotState, StepInputs
from moesaic.layers.cache_store import CacheStore
from moesaic.layers.context import StepContext
from moesaic.layers.decoder import Decoder

Sample = Callable[[Tensor, StepInputs], Tensor]  # from hidden states to tokens
Pass = Callable[[Tensor, StepContext], None]  # takes the buffer for its hidden states


class Drafter(Protocol):
    """A source of draft tokens for speculative decoding."""

    def passes(self, drafts: int) -> Sequence[Pass]:
        """Return what must run, with a row for each sequence, to add drafts to `next_tokens`.

        Each distinct pass has a graph, so one draft must need them all.
        """

    def remember(self, hidden: Tensor, ctx: StepContext) -> None:
        """Take in a step's tokens, in its graph. It runs whether or not the step had drafts."""

    def commit(self, hidden: Tensor, inputs: StepInputs) -> None:
        """After sampling, keep what the next drafts start from."""


def take_draft(sampled: Tensor, state: SlotState, ctx: StepContext) -> None:
    """Make each row's sample its next draft, and move the row on to that token."""
    ops.note_draft(state, sampled, ctx.inputs)
    for group in ctx.caches.group_inputs:
        ops.locate_tokens(group, state)


class HeadDrafter:
    """Drafts with the checkpoint's MTP head. It samples with the noise that the model will use."""

    def __init__(
        self,
        model: Decoder,
        capacity: Capacity,
        state: SlotState,
        caches: CacheStore,
        sample: Sample,
    ) -> None:
        assert model.draft_head is not None
        self._model, self._head = model, model.draft_head
        self._state, self._sample = state, sample
        # The hidden state at each sequence's last token, and at each page's for prefix hits.
        width, window = model.spec.carried(capacity.page_groups[0].window)
        self._caches, self._group = caches, capacity.group_of(window)
        rows = [capacity.max_sequences, capacity.page_groups[self._group].num_pages]
        self._carried = model.embedding.new_empty((sum(rows), width))
        self._by_slot, self._by_page = self._carried.split(rows)
        caches.add_pages(self._by_page, self._group)

    def passes(self, drafts: int) -> Sequence[Pass]:
        return [self.propose] * drafts

    def propose(self, hidden: Tensor, ctx: StepContext) -> None:
        # A draft is always text, so this graph may start from ids and go on to the next.
        inputs = ctx.inputs
        self._model.embed(inputs.embeddings, inputs.token_ids, ctx.shard)
        self._head(hidden, self._carried, self._in_group(ctx))
        take_draft(self._sample(hidden, inputs), self._state, ctx)

    def remember(self, hidden: Tensor, ctx: StepContext) -> None:
        ctx, states = self._in_group(ctx), self._caches.last_states(hidden)
        ops.carry_page_ends(self._by_page, states, ctx.inputs)  # first: a row may share this page
        self._head.remember(hidden, self._carried, ctx)

    def commit(self, hidden: Tensor, inputs: StepInputs) -> None:
        ops.carry_hidden(self._by_slot, self._caches.last_states(hidden), inputs)

    def _in_group(self, ctx: StepContext) -> StepContext:
        """Return the step as the pages that carry the states see it."""
        return replace(ctx, inputs=self._caches.group_inputs[self._group])
