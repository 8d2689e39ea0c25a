"""The bindings to FlashInfer: attention, the all-to-all and the all-reduce."""

import ctypes
import logging
import math
import os
import shutil
import sysconfig
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import flashinfer
import numpy as np
import torch
from flashinfer.jit import env as jit_env
from flashinfer.jit import jit_spec_registry
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ProcessGroup

from moesaic.core.step import PAGE_SIZE, Capacity
from moesaic.host.kernel_cache import LATENT_DIMS, prebuilt_folder
from moesaic.kernels import ops
from moesaic.kernels.attention import PagedAttention
from moesaic.kernels.inputs import FP8, HostRows, KvCache, Latents, StepInputs
from moesaic.kernels.latent_attention import LatentBackend
from moesaic.kernels.prompt_routes import most_gathered, moves_to_gather, worth_gathering
from moesaic.kernels.token_formats import Fp8Tokens, TokenFormat
from moesaic.kernels.wide_latents import WIDE_HEADS, WideLatents
from moesaic.models.spec import AttentionSpec, LatentSpec

logger = logging.getLogger(__name__)

ALL_REDUCE_MAJORS = (9, 10, 12)  # the capabilities for which FlashInfer builds it
_WORKSPACE_BYTES = 32 << 20
_LONGEST_TIMEOUT = timedelta(days=1)  # that the all-to-all takes


class FlashInferAttention(PagedAttention):
    """Prefills with FlashAttention 3 on Hopper, else 2. Decode is left to the Triton kernels.

    FA3 reads pages with its threads, in small rounds, but adjacent keys by TMA, in larger ones. So
    for long prompts each layer first gathers their keys into scratch. That also widens an FP8
    cache, whose pages FA3 cannot read. Triton takes that cache's other prompts.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        capacity: Capacity,
        device: torch.device,
        dtype: torch.dtype,
        *,
        fp8_cache: bool,
    ) -> None:
        super().__init__(spec, capacity, device, dtype)
        _prepare_to_load(device)
        self._dtype, self._fp8 = dtype, fp8_cache
        backend = attention_backend(torch.cuda.get_device_capability(device))
        self.name = f"FlashInfer {backend.upper()} and Triton"
        workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        wrapping = {"float_workspace_buffer": workspace, "kv_layout": "NHD", "backend": backend}
        self._paged = self._ragged = None
        if backend == "fa2" or not fp8_cache:
            self._paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(**wrapping)
        if backend == "fa3":
            self._ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(**wrapping)
            shape = (2, most_gathered(spec, capacity), spec.kv_heads, spec.head_dim)
            self._scratch = torch.zeros(shape, dtype=dtype, device=device)
            self._build_gathering()

    def _build_gathering(self) -> None:
        """Run it once, since warm-up may have no step that is worth it."""
        spec, one, like = self._spec, np.ones(1, np.int64), self._scratch
        self._plan_gathered(one, one, np.zeros((1, 1), np.int32))
        query = like.new_zeros((1, spec.heads, spec.head_dim))
        page = like.new_zeros((1, PAGE_SIZE, *like.shape[2:]), dtype=FP8 if self._fp8 else None)
        self._attend_prompts(torch.empty_like(query), query, KvCache(page, page))

    def _plan_prompts(self, host: HostRows) -> None:
        spec, lengths = self._spec, (host.query_lens, host.seq_lens)
        self._moves: Tensor | None = None
        fits = self._ragged is not None and host.seq_lens.sum() <= self._scratch.shape[1]
        if fits and worth_gathering(*lengths, spec.heads // spec.kv_heads, fp8=self._fp8):
            self._plan_gathered(*lengths, host.page_table)
        elif self._paged is None:
            super()._plan_prompts(host)
        else:
            self._paged.plan(
                *_offsets_and_pages(*lengths, host.page_table),
                _pinned_int32((host.seq_lens - 1) % PAGE_SIZE + 1),
                *(spec.heads, spec.kv_heads, spec.head_dim, PAGE_SIZE),
                causal=True,
                sm_scale=spec.scale,
                q_data_type=self._dtype,
                kv_data_type=FP8 if self._fp8 else self._dtype,
                disable_split_kv=True,  # FA2's splits need a workspace that grows with the model
            )

    def _plan_gathered(
        self, query_lens: NDArray[np.int64], seq_lens: NDArray[np.int64], table: NDArray[np.int32]
    ) -> None:
        assert self._ragged is not None
        spec = self._spec
        self._moves = self._upload(moves_to_gather(seq_lens, table))
        self._gathered = self._scratch[:, : int(seq_lens.sum())]
        self._ragged.plan(
            *(_pinned_int32(np.append(0, each.cumsum())) for each in (query_lens, seq_lens)),
            *(spec.heads, spec.kv_heads, spec.head_dim),
            causal=True,
            sm_scale=spec.scale,
            q_data_type=self._dtype,
            kv_data_type=self._dtype,
        )

    def _attend_prompts(self, out: Tensor, query: Tensor, cache: KvCache) -> None:
        if self._ragged is not None and self._moves is not None:
            ops.gather_pages(self._gathered, cache, self._moves)
            run = partial(self._ragged.run, query, *self._gathered, out=out)
        elif self._paged is not None:
            keys, values = cache.scales or (None, None)
            run = partial(self._paged.run, query, cache[:2], out=out, k_scale=keys, v_scale=values)
        else:
            super()._attend_prompts(out, query, cache)
            return
        if cache.sinks is None:
            run()
            return
        _, log2_sums = run(return_lse=True)
        keys_share = torch.sigmoid(log2_sums * math.log(2) - cache.sinks)
        out.mul_(keys_share[..., None])


class FlashInferLatentBackend(LatentBackend):
    """MLA prefill in both forms, and on Hopper, decode with many heads. Triton does the rest."""

    def __init__(
        self,
        spec: LatentSpec,
        capacity: Capacity,
        device: torch.device,
        dtype: torch.dtype,
        *,
        fp8_cache: bool,
    ) -> None:
        super().__init__(spec, capacity, device, dtype)
        _prepare_to_load(device)
        self._backend = attention_backend(torch.cuda.get_device_capability(device))
        self.name = f"FlashInfer {self._backend.upper()} and Triton"
        self._dtype, self._mla = dtype, None
        self._wide: WideLatents | None = None
        if not fp8_cache:  # which is left to Triton
            workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
            self._mla = flashinfer.mla.BatchMLAPagedAttentionWrapper(
                workspace, backend=self._backend
            )
            if self._backend == "fa3" and spec.heads in WIDE_HEADS and not spec.indexer:
                wide = wide_latents(workspace, spec.heads, dtype)
                if wide.matches_our_kernel(spec.rank, spec.rope.dim, dtype):
                    self._attend_each = self._wide = wide
                else:
                    logger.warning("FlashInfer's latent decode differs from ours, which is kept.")

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        super().prepare(inputs, host)
        if self._wide is not None:
            self._wide.start_step()
        if self._mla is None or not self._absorbed:
            return
        rows = [row.number for row in self._absorbed]
        tokens = np.concatenate([np.r_[row.tokens] for row in self._absorbed])
        self._tokens = torch.from_numpy(tokens).pin_memory()
        self._tokens = self._tokens.to(inputs.token_ids.device, non_blocking=True)
        paging = _offsets_and_pages(
            host.query_lens[rows], host.seq_lens[rows], host.page_table[rows]
        )
        self._mla.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(
                *paging, _pinned_int32(host.seq_lens[rows])
            ),
            num_heads=self._heads_at_once,
            head_dim_ckv=self._latent.rank,
            head_dim_kpe=self._latent.rope.dim,
            page_size=PAGE_SIZE,
            causal=True,
            sm_scale=self._scale,
            q_data_type=self._dtype,
            kv_data_type=self._dtype,
            query_layout="split",
        )

    def _prefill_absorbed(self, out: Tensor, query: Tensor, layer: Latents) -> None:
        if (mla := self._mla) is None:
            super()._prefill_absorbed(out, query, layer)
            return

        def attend(mixed: Tensor, absorbed: Tensor, rotated: Tensor) -> None:
            mla.run(query=(absorbed, rotated), kv_cache=layer.cache, out=mixed)

        for heads in self._head_groups(query):
            own = query[:, heads].index_select(0, self._tokens)
            results = own.new_empty((*own.shape[:2], out.shape[2]))
            self._absorb(results, own, layer.expansion[heads], attend)
            out[:, heads].index_copy_(0, self._tokens, results)

    def _attend_expanded(
        self, query: Tensor, keys: Tensor, values: Tensor, *, causal: bool
    ) -> tuple[Tensor, Tensor]:
        out, log2_sums = flashinfer.single_prefill_with_kv_cache(
            *(query, keys, values),
            causal=causal,
            sm_scale=self._scale,
            backend=self._backend,
            return_lse=True,
        )
        return out, log2_sums * math.log(2)


def wide_latents(workspace: Tensor, heads: int, dtype: torch.dtype) -> WideLatents:
    from flashinfer.jit.attention.modules import gen_batch_mla_module

    _prepare_to_load(workspace.device)
    rank, _, rotary, _ = LATENT_DIMS
    module = gen_batch_mla_module("fa3", dtype, dtype, dtype, torch.int32, rank, rotary, False)
    processors = torch.cuda.get_device_properties(workspace.device).multi_processor_count
    return WideLatents(module.build_and_load().run, workspace, heads, processors)


def attention_backend(capability: tuple[int, int]) -> str:
    """Name FlashInfer's back end. "auto" would build another module at the first short prompt."""
    return "fa3" if capability[0] == 9 else "fa2"


def build_all_to_all() -> None:
    """Raise if this rank cannot use the all-to-all. It waits for no other rank."""
    from flashinfer.moe_ep.backends.split.comm.nvlink_one_sided import kernels

    _require_nvlink()
    _prepare_to_load(torch.device("cuda"))
    kernels.get_nvlink_one_sided_alltoall_module()


def open_all_to_all(
    ranks: ProcessGroup, physical_experts: int, tokens: TokenFormat, max_r: int, timeout: timedelta
) -> Any:
    """Map the ranks' workspaces into each other."""
    from flashinfer import moe_ep
    from flashinfer.comm.comm_backend import TorchDistBackend
    from flashinfer.fused_moe.api import QuantFormat

    like, top_k, fp8 = tokens.like, tokens.top_k, isinstance(tokens, Fp8Tokens)
    types = {"dtype": like.dtype, "dispatch_format": QuantFormat.DeepSeekFp8 if fp8 else None}
    # It "splits" the ranks into one group of all, which would cost a whole NCCL communicator.
    handles = TorchDistBackend(ranks)
    handles.Split = lambda color, key: handles
    seconds = int(min(timeout, _LONGEST_TIMEOUT).total_seconds())
    return moe_ep.NVLinkOneSidedAlltoAll(
        moe_ep.BootstrapConfig(
            ranks.size(), ranks.rank(), device=like.device.index, process_group=ranks
        ),
        moe_ep.MoEEpCommParams(physical_experts, top_k, max_r, like.shape[1], **types),
        moe_ep.NVLinkOneSidedConfig(timeout_sec=seconds, comm_backend=handles),
    )


def load_all_reduce(device: torch.device) -> None:
    """Raise if this rank cannot use the all-reduce. It waits for no other rank."""
    from flashinfer.comm.trtllm_ar import get_trtllm_comm_module
    from flashinfer.jit.comm import gen_trtllm_comm_module

    _require_nvlink()
    if (capability := torch.cuda.get_device_capability(device))[0] not in ALL_REDUCE_MAJORS:
        raise RuntimeError("it needs a Hopper or Blackwell card")
    _prepare_to_load(device)
    if not place_of(gen_trtllm_comm_module(), prebuilt_folder(capability)).exists():
        raise RuntimeError("`moesaic precompile` has not built it")
    get_trtllm_comm_module()


class AllReduce:
    """The one-shot all-reduce: each rank writes its part to all, and sums them in rank order."""

    def __init__(self, ranks: ProcessGroup, like: Tensor, max_tokens: int) -> None:
        from flashinfer import comm
        from flashinfer.comm.comm_backend import TorchDistBackend

        self._comm = comm
        self._workspace = comm.create_allreduce_fusion_workspace(
            backend="trtllm",  # the others need NVLink's multicast
            world_size=ranks.size(),
            rank=ranks.rank(),
            max_token_num=max_tokens,
            hidden_dim=like.shape[1],
            dtype=like.dtype,
            comm_backend=TorchDistBackend(ranks),
            group=ranks,
        )

    def all_reduce(self, tensor: Tensor) -> None:
        self._launch(tensor, self._comm.AllReduceFusionPattern.kAllReduce, output=tensor)

    def add_rms_norm(
        self, out: Tensor, total: Tensor, residual: Tensor, addend: Tensor, gain: Tensor, eps: float
    ) -> None:
        pattern = self._comm.AllReduceFusionPattern.kARResidualRMSNorm
        tensors = {"norm_out": out, "residual_out": total, "residual_in": residual}
        self._launch(addend, pattern, **tensors, rms_gamma=gain, rms_eps=eps)

    def _launch(self, addend: Tensor, pattern: int, **arguments: Any) -> None:
        how = {"launch_with_pdl": True, "use_oneshot": True, "fp32_acc": True}
        self._comm.allreduce_fusion(addend, self._workspace, pattern, **how, **arguments)

    def release(self) -> None:
        """End a kernel that waits for a peer, by writing zeros where that peer's part should be."""
        from flashinfer.comm.cuda_ipc import cudart

        workspace = self._workspace
        inbox = ctypes.c_void_p(workspace.ipc_handles[2][workspace.rank])
        cudart.cudaMemset(inbox, 0, workspace.metadata["lamport_buffer_size"])


def _require_nvlink() -> None:
    from flashinfer.comm.mnnvl import MnnvlMemory

    if not MnnvlMemory.supports_mnnvl():
        raise RuntimeError("its GPU has no NVLink, or not all its links are up")


def place_of(module: Any, folder: Path) -> Path:
    return Path(folder, module.name, module.jit_library_path.name)


def count_modules() -> int:
    """Return how many modules FlashInfer has set out to build or load in this process."""
    return len(jit_spec_registry.get_all_specs())


def _prepare_to_load(device: torch.device) -> None:
    put_ninja_on_path()
    if (folder := prebuilt_folder(torch.cuda.get_device_capability(device))).is_dir():
        jit_env.FLASHINFER_AOT_DIR = folder


def put_ninja_on_path() -> None:
    """Let FlashInfer find the ninja that pip installed, even if the environment is not active."""
    if shutil.which("ninja") is None:
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def _offsets_and_pages(
    query_lens: NDArray[np.int64], seq_lens: NDArray[np.int64], page_table: NDArray[np.int32]
) -> list[Tensor]:
    """Return where each row's queries start, where its pages start, and those pages."""
    page_counts = -(-seq_lens // PAGE_SIZE)
    in_use = np.arange(page_table.shape[1]) < page_counts[:, None]
    offsets = [np.append(0, counts.cumsum()) for counts in (query_lens, page_counts)]
    return [_pinned_int32(values) for values in (*offsets, page_table[in_use])]


def _pinned_int32(values: NDArray[np.integer]) -> Tensor:
    """Return a pinned int32 copy. Only here do our int64 lengths become FlashInfer's type."""
    # From pageable memory, the upload could wait for the step that is running.
    return torch.from_numpy(values.astype(np.int32)).pin_memory()
