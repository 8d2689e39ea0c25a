"""The bindings to NCCL EP's low-latency all-to-all, whose kernels drive the network themselves."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from nccl import core, ep
from nccl.ep.interop.torch import get_nccl_comm_from_group
from torch import Tensor
from torch.distributed import ProcessGroup

from moesaic.host.kernel_cache import build_folders
from moesaic.host.nvidia import NO_NVCC, find_nvcc
from moesaic.kernels.ops import opaque
from moesaic.kernels.token_formats import TokenFormat

_OLDEST_EP, _OLDEST_NCCL = (0, 3), (2, 32, 3)


def require_usable() -> None:
    """Raise for what the library would answer by ending the process. It waits for no other rank."""
    loaded = core.get_version().libnccl
    if loaded is None or loaded.version.release < _OLDEST_NCCL:
        raise RuntimeError("it needs NCCL 2.32.3 or later: see docs/parallelism.md")
    if ep.get_lib_version().release < _OLDEST_EP:
        raise RuntimeError("it needs nccl-extensions 0.2 or later")
    if (nvcc := find_nvcc()) is None:
        raise RuntimeError(NO_NVCC)
    os.environ.setdefault("NCCL_EP_JIT_NVCC", nvcc)
    # It loads what it finds there unchecked, so the folder must be local and this user's.
    builds = build_folders()["TRITON_CACHE_DIR"] / "nccl_ep"
    os.environ.setdefault("NCCL_EP_JIT_CACHE_DIR", str(builds))
    # That kernel, which it may choose for 16-bit tokens, cannot send now and receive later.
    os.environ["NCCL_EP_LL_HIER_DISPATCH"] = "0"


class Inbox(NamedTuple):
    """Each is [ranks, max_r, ...]. A source's rows come first, and the rest have the ids -1."""

    hidden: Tensor
    expert_ids: Tensor  # physical, and -1 for other ranks' experts
    weights: Tensor
    scales: Tensor | None


class Handle:
    """One batch's way there and back. `complete` must follow each send, before any handle's next.

    A send only posts the transfers, so the stream is free for other work until `complete`.
    """

    def __init__(self, group: Any, ranks: Any, tokens: TokenFormat, max_r: int) -> None:
        self._borrowed = group, ranks  # the library keeps only their addresses
        self._handle = group.init_handle(ep.Layout.RANK_MAJOR, num_topk=tokens.top_k)
        like, by_source = tokens.like, (ranks.nranks, max_r)
        hidden, scales = (
            None if each is None else each.unflatten(0, by_source)
            for each in tokens.room(ranks.nranks * max_r)
        )
        assert hidden is not None
        ids = like.new_empty((*by_source, tokens.top_k), dtype=torch.int32)
        self.inbox = Inbox(hidden, ids, torch.empty_like(ids, dtype=torch.float32), scales)
        self.results = like.new_empty((*by_source, like.shape[1]))
        self._device = like.device

    def dispatch(self, hidden: Tensor, ids: Tensor, weights: Tensor, scales: Tensor | None) -> None:
        _dispatch(self.inbox.hidden, self, hidden, ids, weights, scales)

    def combine(self, sums: Tensor) -> None:
        """Send `results` back. `sums` has a row for each token that was dispatched."""
        _combine(sums, self)

    def complete(self) -> None:
        _complete(self.results, self)

    @property
    def _stream(self) -> int:
        return torch.cuda.current_stream().cuda_stream if self._device.type == "cuda" else 0

    # The library reads a send's tensors again at `complete`, and the routing until the combine's.
    _posted: object
    _routing: object


@opaque
def _dispatch(
    out: Tensor, own: Handle, hidden: Tensor, ids: Tensor, weights: Tensor, scales: Tensor | None
) -> None:
    inbox, recipes = own.inbox, ep.DispatchQuantizationRecipe
    own._routing = ep.Tensor(ids)
    own._handle.update(own._routing, stream=own._stream)
    inputs = ep.DispatchInputs(**_described(tokens=hidden, topk_weights=weights, scales=scales))
    received = _described(
        tokens=out, topk_idx=inbox.expert_ids, topk_weights=inbox.weights, scales=inbox.scales
    )
    outputs = ep.DispatchOutputs(**received)
    layout = ep.LayoutInfo(recv_topk_idx_kind=ep.ExpertIdKind.GLOBAL)
    recipe = recipes.NONE if scales is None else recipes.FWD
    config = ep.DispatchConfig(send_only=1, quantization_recipe=recipe)
    own._handle.dispatch(inputs, outputs, layout_info=layout, config=config, stream=own._stream)
    own._posted = inputs, outputs, layout, config


@opaque
def _combine(sums: Tensor, own: Handle) -> None:
    inputs = ep.CombineInputs(tokens=ep.Tensor(own.results))
    outputs, config = ep.CombineOutputs(tokens=ep.Tensor(sums)), ep.CombineConfig(send_only=1)
    own._handle.combine(inputs, outputs, config=config, stream=own._stream)
    own._posted = inputs, outputs, config


@opaque
def _complete(_like: Tensor, own: Handle) -> None:
    own._handle.complete(stream=own._stream)


def _described(**tensors: Tensor | None) -> dict[str, Any]:
    return {name: ep.Tensor(each) for name, each in tensors.items() if each is not None}


def open_handles(
    ranks: ProcessGroup,
    physical_experts: int,
    tokens: TokenFormat,
    max_r: int,
    timeout: timedelta,
    count: int,
) -> Sequence[Handle]:
    """Connect the ranks. All handles are made at once, since a later one could move the buffers."""
    config = ep.GroupConfig(
        algorithm=ep.Algorithm.LOW_LATENCY,
        num_experts=physical_experts,
        max_dispatch_tokens_per_rank=max_r,
        max_token_bytes=tokens.like.shape[1] * tokens.like.itemsize,
        num_topk=tokens.top_k,
        timeout_ns=int(timeout.total_seconds() * 1e9),
    )
    communicator = get_nccl_comm_from_group(ranks)
    group = ep.Group.create(communicator, config)
    return [Handle(group, communicator, tokens, max_r) for _ in range(count)]
