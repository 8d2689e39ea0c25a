"""FlashInfer's attention: planned for prefill, and XQA for decode."""

import flashinfer
import numpy as np
import torch
from flashinfer.jit import jit_spec_registry
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.model_config import ModelConfig
from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.attention import TokenAttention
from moesaic.kernels.inputs import HostRows, KvCache, StepInputs

_WORKSPACE_BYTES = 32 << 20


class FlashInferAttention(TokenAttention):
    """XQA and FlashAttention 3 on Hopper. Other cards get Triton decode and FlashAttention 2."""

    def __init__(
        self, config: ModelConfig, device: torch.device, dtype: torch.dtype, max_rows: int
    ) -> None:
        super().__init__(config, device)
        self._dtype = dtype
        self._hopper = self.is_hopper(device)
        self.name = "FlashInfer FA3 and XQA" if self._hopper else "FlashInfer FA2 and Triton"
        # XQA keeps its semaphores here, and needs them to start at zero.
        self._xqa_workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._seq_lens = torch.zeros(max_rows, dtype=torch.int32, device=device)
        # "auto" would switch to another module on a short prompt, and build it while serving.
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            torch.empty_like(self._xqa_workspace), "NHD", backend="fa3" if self._hopper else "fa2"
        )

    @staticmethod
    def is_hopper(device: torch.device) -> bool:
        return torch.cuda.get_device_capability(device)[0] == 9

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        """The one place where the registry's int64 lengths become FlashInfer's int32."""
        super().prepare(inputs, host)
        self._seq_lens[: len(inputs.seq_lens)].copy_(inputs.seq_lens)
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

    def decode(self, out: Tensor, query: Tensor, cache: KvCache) -> None:
        if not self._hopper:
            return super().decode(out, query, cache)
        page_table = self._inputs.page_table[: len(query)]
        flashinfer.decode.xqa_batch_decode_with_kv_cache(
            query,
            tuple(cache),
            self._xqa_workspace,
            page_table,
            self._seq_lens[: len(query)],
            max_seq_len=page_table.shape[1] * PAGE_SIZE,
            bmm1_scale=self._config.attention_scale,
            out=out,
        )

    def prefill(self, out: Tensor, query: Tensor, cache: KvCache) -> None:
        self._prefill.run(query, tuple(cache), out=out)


def count_modules() -> int:
    """Return how many modules FlashInfer has set out to build or load in this process."""
    return len(jit_spec_registry.get_all_specs())


def _pinned_int32(values: NDArray[np.integer]) -> Tensor:
    # From pageable memory, the upload could wait for the step that is running.
    return torch.from_numpy(values.astype(np.int32)).pin_memory()
