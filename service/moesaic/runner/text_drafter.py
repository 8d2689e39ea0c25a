"""Drafts from text: a sequence's own, and earlier replies under its cache salt."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moesaic.core.step import MAX_REPLY_TOKENS, PAGE_SIZE, Capacity, Reply, StepPlan
from moesaic.kernels import ops
from moesaic.kernels.inputs import SlotState, StepInputs
from moesaic.kernels.text_inputs import END_OF_REPLY, Texts
from moesaic.layers.cache_store import CacheStore
from moesaic.layers.context import StepContext
from moesaic.runner.host_copies import upload

MAX_SALTS = 256
_RING = MAX_REPLY_TOKENS + 1
REPLY_BYTES = 4 * MAX_SALTS * _RING


@dataclass(slots=True)
class _Ring:
    """One salt's part of the replies. The newest overwrite the oldest."""

    start: int
    next: int = 0
    filled: int = 0  # past this lies what another salt left


class TextDrafter:
    """Drafts by suffix decoding, at the end of each step, so it has no passes of its own.

    The host lags a step, so the text is on the device. Every rank follows the same plans, and so
    keeps the same replies.
    """

    def __init__(
        self, capacity: Capacity, state: SlotState, caches: CacheStore, strengths: Tensor
    ) -> None:
        """`strengths` gets each row's number of next drafts."""
        group, slots = capacity.page_groups[0], capacity.max_sequences
        self._state, self._strengths = state, strengths
        self.texts = Texts(
            pages=strengths.new_zeros((group.num_pages, PAGE_SIZE), dtype=torch.int32),
            replies=strengths.new_empty(MAX_SALTS * _RING, dtype=torch.int32),
            spans=strengths.new_zeros((slots, 2), dtype=torch.int32),
            window=group.window,
        )
        caches.add_pages(self.texts.pages)
        self._salts: dict[int, bytes] = {}  # by slot, where there is one
        self._rings: OrderedDict[bytes, _Ring] = OrderedDict()  # the least recently used first

    def follow(self, plan: StepPlan) -> None:
        """Keep the plan's replies, and show each slot those of its own salt alone."""
        changed = bool(plan.replies)
        for setup in plan.setups:
            changed |= self._salts.pop(setup.slot, b"") != setup.cache_salt
            if setup.cache_salt:
                self._salts[setup.slot] = setup.cache_salt
            if setup.cache_salt in self._rings:
                self._rings.move_to_end(setup.cache_salt)
        for reply in plan.replies:
            self._keep(reply)
        if changed:
            spans = np.zeros(self.texts.spans.shape, np.int32)
            for slot, salt in self._salts.items():
                if ring := self._rings.get(salt):
                    spans[slot] = ring.start, ring.filled
            upload(self.texts.spans, spans)

    def forget(self) -> None:
        """Drop all earlier replies."""
        self._rings.clear()
        self.texts.spans.zero_()

    def _keep(self, reply: Reply) -> None:
        rings, salt = self._rings, reply.cache_salt
        if salt not in rings:
            full = len(rings) == MAX_SALTS
            rings[salt] = _Ring(rings.popitem(last=False)[1].start if full else len(rings) * _RING)
        rings.move_to_end(salt)
        ring, tokens = rings[salt], np.array([*reply.token_ids, END_OF_REPLY], np.int32)
        if ring.next + len(tokens) > _RING:
            ring.next = 0
        upload(self.texts.replies[ring.start + ring.next :][: len(tokens)], tokens)
        ring.next += len(tokens)
        ring.filled = max(ring.filled, ring.next)

    def passes(self, drafts: int) -> tuple[()]:
        """Return none, since the last step's `commit` has drafted."""
        return ()

    def remember(self, hidden: Tensor, ctx: StepContext) -> None:
        ops.note_tokens(self.texts.pages, ctx.inputs)

    def commit(self, hidden: Tensor, inputs: StepInputs) -> None:
        ops.draft_from_text(self._strengths[: len(inputs.slots)], self._state, self.texts, inputs)
