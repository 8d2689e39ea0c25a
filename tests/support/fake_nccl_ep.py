"""Stands in for `nccl.ep` on the CPU, over gloo, so that our bindings run in CI.

It keeps the contract of `nccl_ep.h` for the low-latency, rank-major layout, and spoils all that the
contract leaves undefined. Nothing arrives before `complete`.
"""

import sys
import traceback
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from packaging.version import Version

from moesaic.host import nvidia
from moesaic.parallel import choice

COUNTS = Counter()  # of the rows that this rank has sent to others, and of its handles' sends


class Group:
    def __init__(self, ranks, config, fault):
        self.ranks, self.config, self.fault = ranks, config, fault
        self.pending, self.handles = None, 0

    def init_handle(self, layout, *, num_topk):
        assert (layout, num_topk, self.pending) == (2, self.config.num_topk, None)
        self.handles += 1
        return Handle(self, self.handles)


class Handle:
    def __init__(self, group, number):
        self._group, self._ranks, self._number = group, group.ranks, number
        self._per_rank = group.config.num_experts // group.ranks.size()

    def update(self, topk_idx, *, stream):
        self._ids = topk_idx.buffer

    def dispatch(self, inputs, outputs, *, layout_info, config, stream):
        quantized, most = inputs.scales is not None, self._group.config.max_dispatch_tokens_per_rank
        assert (config.quantization_recipe, layout_info.recv_topk_idx_kind) == (quantized, 2)
        names = ["tokens", "topk_weights", *["scales"] * quantized]
        own = [self._ids, *(getattr(inputs, name).buffer for name in names)]
        inbox = [getattr(outputs, name).buffer for name in ["topk_idx", *names]]
        for sent, received in zip(own, inbox, strict=True):
            assert 0 < len(sent) == len(self._ids) <= most
            assert received.shape == (self._ranks.size(), most, sent.shape[1])
            assert sent.dtype == received.dtype
            assert all(each.is_contiguous() for each in (sent, received))
            received.view(torch.uint8).fill_(0x7F if received is inbox[0] else 0xFF)  # NaN
        holders = self._ids // self._per_rank
        # Its senders take their places by atomics, so in any order.
        self._sent = [(holders == n).any(1).nonzero()[:, 0].flip(0) for n in range(len(inbox[0]))]
        parts = [[each.view(torch.uint8)[rows] for each in own] for rows in self._sent]
        COUNTS["rows"] += sum(map(len, self._sent)) - len(self._sent[self._ranks.rank()])
        COUNTS[self._number] += 1

        def receive():
            ids, self._counts = inbox[0].fill_(-1), []
            for source, tensors in enumerate(self._exchange(parts)):
                self._counts.append(len(tensors[0]))
                for target, tensor in zip(inbox, tensors, strict=True):
                    target.view(torch.uint8)[source, : len(tensor)] = tensor
            ids.masked_fill_(ids // self._per_rank != self._ranks.rank(), -1)
            if self._group.fault == "weights":
                inbox[2].fill_(1)
            if self._group.fault == "scales":
                inbox[3].copy_(inbox[3].roll(1, 0))

        self._post(config, receive)

    def combine(self, inputs, outputs, *, config, stream):
        results, sums = inputs.tokens.buffer, outputs.tokens.buffer
        assert results.shape[1] == self._group.config.max_dispatch_tokens_per_rank
        assert sums.shape == (len(self._ids), results.shape[2])
        parts = [results[source, :count].clone() for source, count in enumerate(self._counts)]
        sums.fill_(torch.nan)

        def receive():
            total = torch.zeros(sums.shape)
            for rows, part in zip(self._sent, self._exchange(parts), strict=True):
                total[rows] += part
            replays = any(frame.name == "_replay" for frame in traceback.extract_stack(limit=8))
            sums.copy_(total * (2 if self._group.fault == "graph" and replays else 1))

        self._post(config, receive)

    def complete(self, *, stream):
        (handle, receive), self._group.pending = self._group.pending, None
        assert handle is self
        receive()

    def _post(self, config, receive):
        assert config.send_only
        assert self._group.pending is None, "a group has one exchange in flight"
        self._group.pending = self, receive

    def _exchange(self, parts):
        gathered = [None] * len(parts)
        dist.all_gather_object(gathered, parts, self._ranks)
        return [each[self._ranks.rank()] for each in gathered]


def install(index, fault=None):
    """Rank 1 has the `fault`."""
    fault = fault if index == 1 else None
    ep = SimpleNamespace(
        Algorithm=SimpleNamespace(LOW_LATENCY=0),
        Layout=SimpleNamespace(RANK_MAJOR=2),
        ExpertIdKind=SimpleNamespace(GLOBAL=2),
        DispatchQuantizationRecipe=SimpleNamespace(NONE=0, FWD=1),
        Tensor=lambda buffer: SimpleNamespace(buffer=buffer),
        DispatchInputs=lambda scales=None, **rest: SimpleNamespace(scales=scales, **rest),
        Group=SimpleNamespace(create=lambda comm, config: Group(comm.ranks, config, fault)),
        get_lib_version=lambda: Version("0.3.1"),
    )
    records = "GroupConfig LayoutInfo DispatchOutputs DispatchConfig CombineInputs CombineOutputs"
    vars(ep).update(dict.fromkeys([*records.split(), "CombineConfig"], SimpleNamespace))
    loaded = SimpleNamespace(version=Version("2.28.9" if fault == "old" else "2.32.3"))
    core = SimpleNamespace(get_version=lambda: SimpleNamespace(libnccl=loaded))
    sys.modules["nccl"] = SimpleNamespace(core=core, ep=ep)
    sys.modules["nccl.ep.interop.torch"] = SimpleNamespace(
        get_nccl_comm_from_group=lambda ranks: SimpleNamespace(ranks=ranks, nranks=ranks.size())
    )
    nvidia.find_nvcc = mock.Mock(return_value="nvcc")
    choice._foreseen_obstacle = lambda *_: None
