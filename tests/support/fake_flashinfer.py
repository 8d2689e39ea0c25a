"""Stands in for FlashInfer's exchanges on the CPU, so that the code around them runs in CI.

It keeps the documented contract, and fills with NaN all that the contract leaves undefined.
"""

import sys
import traceback
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

from moesaic import kernels
from moesaic.kernels.token_formats import Fp8Tokens
from moesaic.parallel import choice, fused_sums, trials


class Exchange:
    def __init__(self, ranks, slots, tokens, max_r, timeout):
        self._format = tokens
        self._ranks, self._per_rank, self._max_r = ranks, slots // ranks.size(), max_r

    def dispatch(self, hidden, ids, weights, *, hidden_states_scale, runtime_max_tokens_per_rank):
        r, size = runtime_max_tokens_per_rank, self._ranks.size()
        assert len(hidden) <= r <= self._max_r
        fp8 = isinstance(self._format, Fp8Tokens)
        assert (hidden_states_scale is not None) == (hidden.itemsize == 1) == fp8
        own = [hidden, ids, weights, *[hidden_states_scale] * fp8]
        assert all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in own)
        own = [each.float() if each.itemsize == 1 else each.clone() for each in own]  # for pickle
        sent = [None] * size
        dist.all_gather_object(sent, own, self._ranks)
        got = [
            each.new_full((size, r, each.shape[1]), torch.nan if each.is_floating_point() else -1)
            for each in own
        ]
        self._rows = []
        for source, tensors in enumerate(sent):
            rows = (tensors[1] // self._per_rank == self._ranks.rank()).any(1).nonzero()[:, 0]
            self._rows.append(rows)
            for target, tensor in zip(got, tensors, strict=True):
                target[source, : len(rows)] = tensor[rows]
        values, ids, weights, *scales = (tensor.flatten(0, 1) for tensor in got)
        self._results = self._format.like.new_full(values.shape, torch.nan)
        return SimpleNamespace(
            hidden_states=values.to(hidden.dtype),
            hidden_states_scale=scales[0] if scales else None,
            topk_ids=ids,
            topk_weights=weights,
        )

    def get_combine_input_buffer(self, dtype):
        return self._results

    def combine(self, results, *, output):
        by_source = results.unflatten(0, (self._ranks.size(), -1))
        sums = torch.zeros_like(by_source)
        for source, rows in enumerate(self._rows):
            sums[source, rows] = by_source[source, : len(rows)]
        dist.all_reduce(sums, group=self._ranks)
        output.copy_(sums[self._ranks.rank(), : len(output)])


class AllReduce:
    """With a `fault`, it goes wrong on this rank alone."""

    def __init__(self, fault, ranks, like, max_tokens):
        if fault == "open":
            raise RuntimeError("no link")
        self._fault, self._ranks, self._like, self._max_tokens = fault, ranks, like, max_tokens
        self._waits = fault in ("waits", "stuck")
        trials.launch_aside = lambda launch, _: launch() or (lambda: not self._waits)
        self.calls = Counter()

    def all_reduce(self, tensor):
        self._note("plain")
        tensor.copy_(self._sum(tensor))

    def add_rms_norm(self, out, total, residual, addend, gain, eps):
        self._note("fused")
        assert all(each.is_contiguous() for each in (out, total, residual, gain))
        assert {each.dtype for each in (out, total, residual, gain)} == {addend.dtype}
        assert out.shape == total.shape == residual.shape == addend.shape
        total.copy_(residual + self._sum(addend))
        out.copy_(F.rms_norm(total, gain.shape, None if self._fault == "gain" else gain, eps))

    def _note(self, kernel):
        if self._waits and self.calls and kernel not in self.calls:
            raise RuntimeError("CUDA loads a kernel at its first launch, which waits for the GPU")
        self.calls[kernel] += 1

    def _sum(self, addend):
        assert (addend.dtype, addend.shape[1:]) == (self._like.dtype, self._like.shape[1:])
        assert addend.is_contiguous()
        assert 0 < len(addend) <= self._max_tokens
        dist.all_reduce(total := addend.clone(), group=self._ranks)
        replays = any(frame.name == "_replay" for frame in traceback.extract_stack(limit=8))
        return addend if self._fault == "graph" and replays else total

    def release(self):
        self._waits = self._fault == "stuck"


def install_all_reduce(index, fault=None):
    """Rank 1 has the `fault`. Steps of more than 24 tokens are too large."""
    if fault in ("open", "waits", "stuck"):
        fused_sums._Trial.time_limit_s = 3
    fault = fault if index == 1 else None
    load = mock.Mock(side_effect=RuntimeError("no link") if fault == "load" else None)
    fake = SimpleNamespace(load_all_reduce=load, AllReduce=partial(AllReduce, fault))
    fake.count_modules = lambda: 0
    kernels.flashinfer = sys.modules["moesaic.kernels.flashinfer"] = fake
    fused_sums._foreseen_obstacle = lambda *_: None
    fused_sums.most_fused_tokens = lambda *_: 24


def install(index, failing_stage=None):
    """Rank 1 fails at `failing_stage`."""

    def stage(name, function):
        broken = mock.Mock(side_effect=RuntimeError("no link"))
        return broken if (index, name) == (1, failing_stage) else function

    fake = SimpleNamespace(
        build_all_to_all=stage("build", lambda: None), open_all_to_all=stage("open", Exchange)
    )
    fake.count_modules = lambda: 0
    kernels.flashinfer = sys.modules["moesaic.kernels.flashinfer"] = fake
    choice._foreseen_obstacle = lambda *_: None
