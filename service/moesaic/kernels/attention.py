"""What an attention back end does, and the one for keys and values that runs everywhere."""

from typing import Protocol, TypeVar

import torch
from torch import Tensor

from moesaic.kernels import ops
from moesaic.kernels.inputs import HostRows, KvCache, StepInputs
from moesaic.models.spec import AttentionSpec

Memory = TypeVar("Memory", contravariant=True)  # what one layer reads, bar its queries


class AttentionBackend(Protocol[Memory]):
    name: str

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        """Get ready for a step. It runs outside any graph, before eager runs and replays alike."""

    def decode(self, out: Tensor, query: Tensor, memory: Memory, /, first_key: int = 0) -> None:
        """Attend for the step's first rows. It reads lengths on the device, so it fits a graph."""

    def prefill(self, out: Tensor, query: Tensor, memory: Memory, /) -> None:
        """Attend for the rest, outside any graph."""


class PagedAttention:
    """The back end of our own kernels. It needs no plan, and takes any type, head and window."""

    def __init__(self, spec: AttentionSpec, device: torch.device) -> None:
        self.name = "Triton" if device.type == "cuda" else "torch"
        self._spec = spec

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        self._inputs, self._first_prefill = inputs, host.num_decodes

    def decode(self, out: Tensor, query: Tensor, cache: KvCache, first_key: int = 0) -> None:
        inputs, scale, window = self._inputs, self._spec.scale, self._spec.window
        rows, counts = inputs.token_rows[: len(query)], inputs.key_counts[: len(query)]
        ops.paged_attention(
            out, query, cache, inputs.page_table, rows, counts, scale, first_key, window
        )

    def prefill(self, out: Tensor, query: Tensor, cache: KvCache) -> None:
        spec, inputs, first = self._spec, self._inputs, self._first_prefill
        ops.prompt_attention(
            out, query, cache, inputs, first, spec.scale, spec.window, spec.whole_images
        )
