"""Drafts from text that a sequence has already seen."""

import torch
from torch import Tensor

from moesaic.core.step import PAGE_SIZE, Capacity
from moesaic.kernels import ops
from moesaic.kernels.inputs import SlotState, StepInputs
from moesaic.layers.cache_store import CacheStore
from moesaic.layers.context import StepContext


class TextDrafter:
    """Drafts by n-gram lookup. The host lags a step, so the text is kept on the device, by page."""

    def __init__(self, capacity: Capacity, state: SlotState, caches: CacheStore) -> None:
        group = capacity.page_groups[0]
        self._state, self._window = state, group.window
        self._texts = state.lengths.new_zeros((group.num_pages, PAGE_SIZE), dtype=torch.int32)
        caches.add_pages(self._texts)

    def passes(self, drafts: int) -> int:
        return 1

    def propose(self, hidden: Tensor, ctx: StepContext) -> None:
        ops.draft_from_text(self._state, self._texts, ctx.inputs, self._window)

    def remember(self, hidden: Tensor, ctx: StepContext) -> None:
        ops.note_tokens(self._texts, ctx.inputs)

    def commit(self, hidden: Tensor, inputs: StepInputs) -> None:
        """Do nothing, since its pages hold all that it needs."""
