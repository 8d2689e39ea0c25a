"""Drafters with checkpoints of their own. They sample with the noise that the model will use."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moesaic.core.step import PAGE_SIZE, Capacity, pages_for
from moesaic.kernels import ops
from moesaic.kernels.inputs import KvCache, SlotState, StepInputs
from moesaic.layers.cache_store import CacheStore
from moesaic.layers.context import StepContext
from moesaic.layers.decoder import Decoder
from moesaic.layers.dflash import DFlash
from moesaic.layers.draft_model import DraftModel, DraftPages
from moesaic.layers.eagle import Eagle
from moesaic.runner.drafters import Pass, take_draft


class _ModelDrafter:
    """The base of drafters that read the target's layers."""

    def __init__(
        self,
        own: DraftModel,
        target: Decoder,
        capacity: Capacity,
        state: SlotState,
        caches: CacheStore,
        real: int,
    ) -> None:
        """`real` counts the token ids that may be sampled."""
        spec, like, hidden = own.drafter, target.embedding, own.spec.hidden_size
        self.model, self._target, self._state, self._real = own, target, state, real
        self._cache = DraftPages(spec.shard(own.part), capacity, like)
        self.pages = list(map(caches.add_pages, self._cache.pages))  # keys and values
        self._tapped = like.new_zeros((capacity.max_step_tokens, len(spec.taps) * hidden))
        self.taps = list(zip(spec.taps, self._tapped.split(hidden, 1), strict=True))
        self._logits_width = own.part.padded_vocab_size(own.spec.vocab_size)

    def _pick(self, logits: Tensor, ctx: StepContext) -> None:
        """Sample each row's next draft. The noise and the penalties go by the target's ids."""
        own, target, rows = self.model, self._target.spec, len(logits)
        if own.spec.vocab_size < target.vocab_size:
            wide = logits.new_full(
                (rows, own.part.padded_vocab_size(target.vocab_size)), -torch.inf
            )
            logits = wide.index_copy_(1, own.token_ids, logits[:, : own.spec.vocab_size])
        scale = target.logit_scale if own.own_head is None else 1.0
        sampled = logits.new_empty(rows, dtype=torch.int64)
        ops.sample(sampled, logits[:, : self._real], scale, ctx.inputs, self._state)
        take_draft(sampled, self._state, ctx)


class EagleDrafter(_ModelDrafter):
    """Drafts with EAGLE-3, a token a pass."""

    def __init__(
        self,
        own: Eagle,
        target: Decoder,
        capacity: Capacity,
        state: SlotState,
        caches: CacheStore,
        real: int,
    ) -> None:
        super().__init__(own, target, capacity, state, caches, real)
        self._eagle, like, hidden = own, target.embedding, own.spec.hidden_size
        self._fused, self._embeddings = like.new_zeros((2, capacity.max_step_tokens, hidden))
        # The fused state at each sequence's last token, and at each page's for prefix hits.
        rows = [capacity.max_sequences, capacity.page_groups[0].num_pages]
        self._carried = like.new_zeros((sum(rows), hidden))
        self._by_slot, self._by_page = self._carried.split(rows)
        caches.add_pages(self._by_page)

    def passes(self, drafts: int) -> Sequence[Pass]:
        return [self._propose] * drafts

    def remember(self, hidden: Tensor, ctx: StepContext) -> None:
        # It is trained on token ids, so it sees an image only through the target's states.
        inputs = ctx.inputs._replace(embeddings=self._embeddings[: len(hidden)])
        self._eagle.embed_as(self._target, inputs.embeddings, inputs.token_ids, ctx.shard)
        self._eagle.fused(fused := self._fused[: len(hidden)], self._tapped[: len(hidden)])
        ops.carry_page_ends(self._by_page, fused, inputs)  # first: a row may share this page
        self._eagle.remember(fused, self._carried, self._cache, inputs)

    def commit(self, hidden: Tensor, inputs: StepInputs) -> None:
        ops.carry_hidden(self._by_slot, self._fused, inputs)

    def _propose(self, hidden: Tensor, ctx: StepContext) -> None:
        self._eagle.embed_as(self._target, ctx.inputs.embeddings, ctx.inputs.token_ids, ctx.shard)
        normed = self._eagle.draft(hidden, self._carried, self._cache, ctx)
        logits = hidden.new_empty((len(hidden), self._logits_width))
        self._eagle.logits_as(self._target, normed, logits, ctx.shard)
        self._pick(logits, ctx)


class BlockDrafter(_ModelDrafter):
    """Drafts with DFlash or DSpark: one pass makes a block's logits, and small ones sample them."""

    def __init__(
        self,
        own: DFlash,
        target: Decoder,
        capacity: Capacity,
        state: SlotState,
        caches: CacheStore,
        real: int,
    ) -> None:
        super().__init__(own, target, capacity, state, caches, real)
        self._dflash, like, block = own, target.embedding, own.design
        rows, drafts = capacity.max_drafting, own.drafter.drafts
        self._indices = torch.arange(max(rows, 1) * block.size, device=like.device)
        self._ids = self._indices.new_full((rows, block.size), block.mask_token)
        self._positions = self._indices.new_zeros((3, rows, block.size))
        # A block may reach past its sequence's pages, so its keys and values have their own.
        shape = (pages_for(rows * block.size), PAGE_SIZE, *self._cache.pages[0].shape[2:])
        self._own_keys = KvCache(like.new_zeros(shape), like.new_zeros(shape))
        self._hidden = like.new_zeros((rows, drafts, own.spec.hidden_size))
        self._logits = like.new_empty((rows, drafts, self._logits_width))
        self._memory = like.new_zeros((rows, block.markov.rank if block.markov else 0))

    def passes(self, drafts: int) -> Sequence[Pass]:
        return [self._fill_blocks] + [self._sample_next] * drafts

    def remember(self, hidden: Tensor, ctx: StepContext) -> None:
        self._dflash.remember(self._tapped[: len(hidden)], self._cache, ctx.inputs)

    def commit(self, hidden: Tensor, inputs: StepInputs) -> None:
        """Do nothing, since its pages hold all that it needs."""

    def _fill_blocks(self, hidden: Tensor, ctx: StepContext) -> None:
        own, (rows, width), anchors = self._dflash, hidden.shape, ctx.inputs.token_ids
        size, first = own.design.size, own.design.first_draft
        ids, positions = self._ids[:rows], self._positions[:, :rows]
        ids[:, 0].copy_(anchors)
        positions.copy_(self._cache.placed(ctx.inputs).positions[..., None] + self._indices[:size])
        block = ctx.inputs._replace(
            positions=positions.flatten(1), cache_indices=self._indices[: rows * size]
        )
        # Kernels that overlap may read the positions early, so they stand before this.
        stream = hidden.new_empty((rows * size, width))
        own.embed_as(self._target, stream, ids.flatten(), ctx.shard)
        normed = own.fill_blocks(stream, self._own_keys, block, self._cache, ctx)
        normed = normed.view(rows, size, width)
        drafting = self._hidden[:rows].copy_(normed[:, first:]).flatten(0, 1)
        own.logits_as(self._target, drafting, self._logits[:rows].flatten(0, 1), ctx.shard)
        if own.markov is not None and own.markov.cell is not None:
            memory = self._memory[:rows].zero_()
            if first:  # the anchor's place gives no draft, but counts in the recurrence
                own.markov(anchors, normed[:, 0], memory)

    def _sample_next(self, hidden: Tensor, ctx: StepContext) -> None:
        rows = len(hidden)
        at = self._indices[:rows], ctx.inputs.draft_index
        logits = self._logits[at]
        if (markov := self._dflash.markov) is not None:
            states = self._hidden[at] if markov.reads_hidden else None
            logits.add_(markov(ctx.inputs.token_ids, states, self._memory[:rows]))
        self._pick(logits, ctx)


def model_drafter(
    own: DraftModel,
    target: Decoder,
    capacity: Capacity,
    state: SlotState,
    caches: CacheStore,
    real: int,
) -> EagleDrafter | BlockDrafter:
    if isinstance(own, Eagle):
        return EagleDrafter(own, target, capacity, state, caches, real)
    assert isinstance(own, DFlash)
    return BlockDrafter(own, target, capacity, state, caches, real)
