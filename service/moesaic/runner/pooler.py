"""Reduces each input's hidden states to one vector, in place of sampling."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.step import Capacity, StepPlan, StepResult
from moesaic.kernels.inputs import StepInputs
from moesaic.layers.pooling_head import PoolingHead
from moesaic.runner.host_copies import HostCopies, upload
from moesaic.runner.results import PendingResult


class PendingVectors(PendingResult):
    """A launched step's vectors. Only those of prompts' last chunks mean anything."""

    def __init__(self, vectors: Tensor) -> None:
        self._copies = HostCopies(vectors)

    def wait(self) -> StepResult:
        [vectors] = self._copies.wait()
        return StepResult((), {}, vectors=[row.tobytes() for row in vectors.numpy()])


class Pooler:
    """Pools in float32, and carries an unfinished input's total from chunk to chunk in its slot."""

    def __init__(self, head: PoolingHead, capacity: Capacity, hidden: Tensor) -> None:
        """`hidden` is the runner's buffer of a step's hidden states."""
        self._head, self._mode, self._hidden = head, head.spec.mode, hidden
        self.reads_all = not head.spec.reads_one_token
        self._firsts = np.zeros(capacity.max_sequences, np.int64)  # each slot's `pooled_from`
        slots = capacity.max_sequences * self.reads_all
        self._totals = hidden.new_zeros((slots, hidden.shape[1]), dtype=torch.float32)

    def pool(self, plan: StepPlan, inputs: StepInputs) -> PendingVectors:
        for setup in plan.setups:
            self._firsts[setup.slot] = setup.pooled_from
        if not plan.prefills:
            return PendingVectors(self._totals[:0])
        if self.reads_all:
            pooled = self._reduce(plan, inputs.slots)
        else:  # a router ends a prompt with the one token that counts
            pooled = self._hidden.index_select(0, inputs.query_ends - 1).float()
        return PendingVectors(self._head(pooled))

    def _reduce(self, plan: StepPlan, slots: Tensor) -> Tensor:
        starts, lengths = np.array([(row.start, len(row.token_ids)) for row in plan.prefills]).T
        firsts, ends, step_ends = self._firsts[plan.slots], starts + lengths, lengths.cumsum()
        values = self._hidden[: step_ends[-1]].float()
        counts = np.maximum(ends - firsts, 1).astype(np.float64)
        if self._mode == "weightedmean":  # by position, from 1
            weights = np.arange(1, len(values) + 1) + (ends - step_ends).repeat(lengths)
            values = values * self._on_device(weights.astype(np.float32))[:, None]
            counts *= (firsts + ends + 1) / 2
        # Each row is two segments: the tokens before its first that counts, and the others.
        # Unlike an index_add, this sums in a fixed order. `unsafe` spares a wait for the device.
        skipped = (firsts - starts).clip(0, lengths)
        segments = self._on_device(np.column_stack([skipped, lengths - skipped]).ravel())
        kind = "max" if self._mode == "max" else "sum"
        totals = torch.segment_reduce(values, kind, lengths=segments, unsafe=True)[1::2]
        combine = torch.maximum if self._mode == "max" else torch.add
        continues = self._on_device(starts > firsts)[:, None]
        totals = torch.where(continues, combine(totals, self._totals[slots]), totals)
        self._totals.index_copy_(0, slots, totals)
        if self._mode == "max":
            return totals
        divisors = np.sqrt(counts) if self._mode == "mean_sqrt_len_tokens" else counts
        return totals / self._on_device(divisors.astype(np.float32))[:, None]

    def _on_device(self, values: NDArray[np.generic]) -> Tensor:
        target = torch.empty_like(torch.from_numpy(values), device=self._hidden.device)
        upload(target, values)
        return target
