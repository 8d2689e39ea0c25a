"""The bindings to FlashInfer: attention for prefill, and the all-to-all."""

import os
import shutil
import sysconfig
from datetime import timedelta
from typing import Any

import flashinfer
import numpy as np
import torch
from flashinfer.jit import env as jit_env
from flashinfer.jit import jit_spec_registry
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ProcessGroup

from moesaic.core.kernel_cache import prebuilt_folder
from moesaic.core.model_config import ModelConfig
from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.attention import TokenAttention
from moesaic.kernels.inputs import HostRows, KvCache, StepInputs

_WORKSPACE_BYTES = 32 << 20


class FlashInferAttention(TokenAttention):
    """FlashAttention 3 on Hopper, else 2. Decode is left to the Triton kernel."""

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(config, device)
        _prepare_to_load(device)
        self._dtype = dtype
        backend = attention_backend(torch.cuda.get_device_capability(device))
        self.name = f"FlashInfer {backend.upper()} and Triton"
        workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            workspace, "NHD", backend=backend
        )

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        """The one place where the registry's int64 lengths become FlashInfer's int32."""
        super().prepare(inputs, host)
        if len(host.seq_lens) == 0:
            return
        page_counts = -(-host.seq_lens // PAGE_SIZE)
        in_use = np.arange(host.page_table.shape[1]) < page_counts[:, None]
        config = self._config
        self._prefill.plan(
            _pinned_int32(np.append(0, host.query_lens.cumsum())),
            _pinned_int32(np.append(0, page_counts.cumsum())),
            _pinned_int32(host.page_table[in_use]),
            _pinned_int32((host.seq_lens - 1) % PAGE_SIZE + 1),
            config.num_heads,
            config.num_kv_heads,
            config.head_dim,
            PAGE_SIZE,
            causal=True,
            sm_scale=config.attention_scale,
            q_data_type=self._dtype,
            disable_split_kv=True,  # FA2's splits need a workspace that grows with the model
        )

    def prefill(self, out: Tensor, query: Tensor, cache: KvCache) -> None:
        self._prefill.run(query, tuple(cache), out=out)


def attention_backend(capability: tuple[int, int]) -> str:
    """Not "auto": it would switch to another module on a short prompt, and build it then."""
    return "fa3" if capability[0] == 9 else "fa2"


def build_all_to_all() -> None:
    """Raise if this rank cannot use the all-to-all. It waits for no other rank."""
    from flashinfer.comm.mnnvl import MnnvlMemory
    from flashinfer.moe_ep.backends.split.comm.nvlink_one_sided import kernels

    if not MnnvlMemory.supports_mnnvl():
        raise RuntimeError("its GPU has no NVLink, or not all its links are up")
    _prepare_to_load(torch.device("cuda"))
    kernels.get_nvlink_one_sided_alltoall_module()


def open_all_to_all(
    ranks: ProcessGroup, slots: int, top_k: int, max_r: int, like: Tensor, timeout: timedelta
) -> Any:
    """Map the ranks' workspaces into each other. To FlashInfer, each slot is an expert."""
    from flashinfer import moe_ep
    from flashinfer.comm.comm_backend import TorchDistBackend

    # It "splits" the ranks into one group of all, which would cost a whole NCCL communicator.
    handles = TorchDistBackend(ranks)
    handles.Split = lambda color, key: handles
    return moe_ep.NVLinkOneSidedAlltoAll(
        moe_ep.BootstrapConfig(
            ranks.size(), ranks.rank(), device=like.device.index, process_group=ranks
        ),
        moe_ep.MoEEpCommParams(slots, top_k, max_r, like.shape[1], dtype=like.dtype),
        moe_ep.NVLinkOneSidedConfig(timeout_sec=int(timeout.total_seconds()), comm_backend=handles),
    )


def count_modules() -> int:
    """Return how many modules FlashInfer has set out to build or load in this process."""
    return len(jit_spec_registry.get_all_specs())


def _prepare_to_load(device: torch.device) -> None:
    put_ninja_on_path()
    if (folder := prebuilt_folder(torch.cuda.get_device_capability(device))).is_dir():
        jit_env.FLASHINFER_AOT_DIR = folder


def put_ninja_on_path() -> None:
    """FlashInfer runs the ninja that pip installed, which only an activated environment finds."""
    if shutil.which("ninja") is None:
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def _pinned_int32(values: NDArray[np.integer]) -> Tensor:
    # From pageable memory, the upload could wait for the step that is running.
    return torch.from_numpy(values.astype(np.int32)).pin_memory()
