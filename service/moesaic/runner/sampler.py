"""From hidden states to tokens and logprobs.

A rank has the logits of its part of the vocabulary. In all but the smallest steps, a shard's ranks
trade those for the whole vocabulary of a few rows each, and then tell each other their tokens.
"""

import torch
from torch import Tensor

from moesaic.core.sequence import MAX_TOP_LOGPROBS
from moesaic.kernels import ops
from moesaic.kernels.inputs import SlotState, StepInputs
from moesaic.layers.decoder import Decoder, Product
from moesaic.parallel.collectives import Collectives
from moesaic.runner.buffers import rows_of
from moesaic.runner.results import Logprobs

FEWEST_SPLIT_ROWS = 16  # with fewer, the second exchange would cost more than the bytes it saves
_ALIGNED_ROWS = 4  # a rank's inputs then start on 16 bytes, and need no kernel variant of their own
_ROWS_AT_ONCE = 256  # whose logits are copied to float32


def row_shares(rows: int, ranks: int) -> list[slice] | None:
    """Return the rows that each rank samples, or None if every rank samples all."""
    if ranks == 1 or rows < FEWEST_SPLIT_ROWS:
        return None
    size = -(-rows // (ranks * _ALIGNED_ROWS)) * _ALIGNED_ROWS
    return [slice(min(n * size, rows), min((n + 1) * size, rows)) for n in range(ranks)]


class Sampler:
    """A rank's part in sampling. All ranks of a shard make the same calls, and get one answer."""

    def __init__(
        self,
        model: Decoder,
        shard: Collectives,
        state: SlotState,
        logits: Tensor,
        real_tokens: int,
        rows_at_once: int,
    ) -> None:
        """`logits` is the static buffer, in which this rank writes the rows that it samples."""
        self._model, self._shard, self._state = model, shard, state
        self._padded, self._logits = logits, logits[:, :real_tokens]
        self._scale, self._rows_at_once = model.spec.logit_scale, rows_at_once

    def sample(
        self, sampled: Tensor, hidden: Tensor, inputs: StepInputs, product: Product | None
    ) -> None:
        if shared := self._is_shared(len(hidden)):
            sampled.zero_()
        for rows, own in self._blocks(len(hidden)):
            self._project(rows, hidden[rows], product)
            if own.stop > own.start:
                theirs = inputs if own == slice(0, len(hidden)) else rows_of(inputs, own)
                ops.sample(sampled[own], self._logits[own], self._scale, theirs, self._state)
        if shared:
            self._shard.all_reduce(sampled)

    def logprobs(self, tokens: Tensor, rows: int, top: int = MAX_TOP_LOGPROBS) -> Logprobs:
        """Return those of `tokens`, the first of the `rows` that were just sampled."""
        logits = self._logits[: len(tokens)]
        owned = [own for _, own in self._blocks(rows)]
        found = [self._logprobs_of(logits[own], tokens[own], top) for own in owned]
        if not self._is_shared(rows):
            return Logprobs.joined(found)
        top = found[0].top_ids.shape[1]
        table = logits.new_zeros((len(tokens), 1 + 2 * top), dtype=torch.float32)
        for own, (chosen, ids, values) in zip(owned, found, strict=True):
            table[own] = torch.cat([chosen[:, None], ids.float(), values], dim=1)
        chosen, ids, values = self._shard.all_reduce(table).split([1, top, top], dim=1)
        return Logprobs(chosen[:, 0].contiguous(), ids.long(), values.contiguous())

    def score(self, hidden: Tensor, targets: Tensor, top: int) -> Logprobs:
        """Return prompt logprobs, a few rows at a time: a chunk's logits are in no memory plan."""
        parts, size = [], self._rows_at_once
        for rows, tokens in zip(hidden.split(size), targets.split(size), strict=True):
            self._project(slice(0, len(rows)), rows, None)
            parts.append(self.logprobs(tokens, len(rows), top))
        return Logprobs.joined(parts)

    def _is_shared(self, rows: int) -> bool:
        return row_shares(min(rows, self._rows_at_once), self._shard.size) is not None

    def _blocks(self, total: int) -> list[tuple[slice, slice]]:
        """Return the rows of each projection, and those of them that this rank samples."""
        blocks = []
        for first in range(0, total, self._rows_at_once):
            own = rows = slice(first, min(first + self._rows_at_once, total))
            if shares := row_shares(rows.stop - first, self._shard.size):
                share = shares[self._shard.rank]
                own = slice(first + share.start, first + share.stop)
            elif self._is_shared(total) and self._shard.rank:  # a short rest is the first rank's
                own = slice(first, first)
            blocks.append((rows, own))
        return blocks

    def _project(self, rows: slice, hidden: Tensor, product: Product | None) -> None:
        shares = row_shares(len(hidden), self._shard.size)
        self._model.project(self._padded[rows], hidden, self._shard, product, shares)

    def _logprobs_of(self, logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
        blocks = zip(logits.split(_ROWS_AT_ONCE), tokens.split(_ROWS_AT_ONCE), strict=True)
        return Logprobs.joined([Logprobs.of(rows, self._scale, ids, top) for rows, ids in blocks])
