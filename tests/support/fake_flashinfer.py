"""Stands in for FlashInfer's all-to-all on the CPU, so that the code around it runs in CI.

It keeps the documented contract, and fills with NaN all that the contract leaves undefined.
"""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from moesaic import kernels
from moesaic.parallel import choice


class Exchange:
    def __init__(self, ranks, slots, top_k, max_r, like, timeout):
        self._ranks, self._per_rank, self._max_r = ranks, slots // ranks.size(), max_r

    def dispatch(self, hidden, ids, weights, *, runtime_max_tokens_per_rank):
        r, size = runtime_max_tokens_per_rank, self._ranks.size()
        assert len(hidden) <= r <= self._max_r
        assert all(tensor.is_contiguous() for tensor in (hidden, ids, weights))
        assert all(tensor.data_ptr() % 16 == 0 for tensor in (hidden, ids, weights))
        sent = [None] * size
        dist.all_gather_object(sent, (hidden.clone(), ids, weights.clone()), self._ranks)
        got = [
            tensor.new_full((size, r, tensor.shape[1]), blank)
            for tensor, blank in ((hidden, torch.nan), (ids, -1), (weights, torch.nan))
        ]
        self._rows = []
        for source, tensors in enumerate(sent):
            rows = (tensors[1] // self._per_rank == self._ranks.rank()).any(1).nonzero()[:, 0]
            self._rows.append(rows)
            for target, tensor in zip(got, tensors, strict=True):
                target[source, : len(rows)] = tensor[rows]
        hidden, ids, weights = (tensor.flatten(0, 1) for tensor in got)
        self._results = torch.full_like(hidden, torch.nan)
        return SimpleNamespace(hidden_states=hidden, topk_ids=ids, topk_weights=weights)

    def get_combine_input_buffer(self, dtype):
        return self._results

    def combine(self, results, *, output):
        by_source = results.unflatten(0, (self._ranks.size(), -1))
        sums = torch.zeros_like(by_source)
        for source, rows in enumerate(self._rows):
            sums[source, rows] = by_source[source, : len(rows)]
        dist.all_reduce(sums, group=self._ranks)
        output.copy_(sums[self._ranks.rank(), : len(output)])


def install(index, failing_stage=None):
    """Rank 1 fails at `failing_stage`."""

    def stage(name, function):
        broken = mock.Mock(side_effect=RuntimeError("no link"))
        return broken if (index, name) == (1, failing_stage) else function

    fake = SimpleNamespace(
        build_all_to_all=stage("build", lambda: None), open_all_to_all=stage("open", Exchange)
    )
    kernels.flashinfer = sys.modules["moesaic.kernels.flashinfer"] = fake
    choice._foreseen_obstacle = lambda *_: None
