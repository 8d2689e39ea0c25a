"""What an attention back end does, and the one for keys and values that runs everywhere."""

from typing import Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.step import Capacity
from moesaic.kernels import ops
from moesaic.kernels.inputs import HostRows, KvCache, StepInputs, TokenRuns
from moesaic.kernels.prompt_routes import short_chunks
from moesaic.kernels.tile_plan import CPU_WIDTHS, TilePlanner, Tiles, Widths
from moesaic.models.spec import AttentionSpec

Memory = TypeVar("Memory", contravariant=True)  # what one layer reads, bar its queries
_CHUNK_WAVES = 4  # of pieces. With fewer, a chunk of some hundred tokens could not be split evenly.


class AttentionBackend(Protocol[Memory]):
    name: str

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        """Get ready for a step. It runs outside any graph, before eager runs and replays alike."""

    def decode(self, out: Tensor, query: Tensor, memory: Memory, /, first_key: int = 0) -> None:
        """Attend for the step's first rows. It reads lengths on the device, so it fits a graph."""

    def prefill(self, out: Tensor, query: Tensor, memory: Memory, /) -> None:
        """Attend for the rest, outside any graph."""


class PagedAttention:
    """The back end of our own kernels. It takes any type, head and window."""

    def __init__(
        self, spec: AttentionSpec, capacity: Capacity, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.name = "Triton" if device.type == "cuda" else "torch"
        self._spec, self._device = spec, device
        self._decode_planner: TilePlanner | None = None
        self._chunk_planner: TilePlanner | None = None
        if widths := tile_widths(spec, device, dtype):
            self._decode_planner = TilePlanner(widths, capacity.max_rows, device, spec.window)
            self._processors = widths.wide.pieces * spec.kv_heads
            if spec.window is None and not spec.whole_images:
                waves = (each._replace(pieces=_CHUNK_WAVES * each.pieces) for each in widths)
                self._chunk_planner = TilePlanner(
                    Widths._make(waves), capacity.max_step_tokens, device
                )

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        self._inputs, self._first_prefill = inputs, host.num_decodes
        planner = self._decode_planner
        self._decode_tiles = planner.for_decodes(inputs, host) if planner else None
        self._chunk_tiles: Tiles | None = None
        if len(host.seq_lens) == 0:
            return
        self._has_other_rows = True
        if self._chunk_planner is not None:
            short = short_chunks(host.query_lens, host.seq_lens, self._spec.heads, self._processors)
            if short.any():
                ends = host.query_lens.cumsum()
                counts = host.query_lens[short]
                runs = TokenRuns(ends[short] - counts, counts, host.seq_lens[short])
                self._chunk_tiles = self._chunk_planner.plan(runs, int(ends[-1]))
                self._has_other_rows = not short.all()
                # The kernel of the other rows can skip none. So there these get no context.
                host = host._replace(seq_lens=np.where(short, host.query_lens, host.seq_lens))
        if self._has_other_rows:
            self._plan_prompts(host)

    def decode(self, out: Tensor, query: Tensor, cache: KvCache, first_key: int = 0) -> None:
        places, rest = self._places(0, len(query)), (self._spec.scale, first_key, self._spec.window)
        if self._decode_tiles is None:
            ops.paged_attention(out, query, cache, *places, *rest)
        else:
            ops.tiled_attention(out, query, cache, *places, self._decode_tiles, *rest)

    def prefill(self, out: Tensor, query: Tensor, cache: KvCache) -> None:
        if self._has_other_rows:
            self._attend_prompts(out, query, cache)
        if self._chunk_tiles is not None:
            places = self._places(self._first_prefill, len(query))
            ops.tiled_attention(out, query, cache, *places, self._chunk_tiles, self._spec.scale)

    def attend_for(self, tokens: Tensor, out: Tensor, query: Tensor, cache: KvCache) -> None:
        """Attend only for some of the step's tokens, one of each row."""
        inputs, spec = self._inputs, self._spec
        places = (inputs.page_table, inputs.token_rows[tokens], inputs.key_counts[tokens])
        asking = query[tokens]  # last: the kernel reads the places before it waits for this
        own = torch.empty_like(asking)
        ops.paged_attention(own, asking, cache, *places, spec.scale, 0, spec.window)
        out.index_copy_(0, tokens, own)

    def _places(self, first: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
        inputs, tokens = self._inputs, slice(first, first + count)
        return inputs.page_table, inputs.token_rows[tokens], inputs.key_counts[tokens]

    def _plan_prompts(self, host: HostRows) -> None:
        self._prompts = self._inputs
        if self._chunk_tiles is not None:
            lengths = np.append(np.zeros(host.num_decodes, np.int64), host.seq_lens)
            self._prompts = self._inputs._replace(seq_lens=self._upload(lengths))

    def _attend_prompts(self, out: Tensor, query: Tensor, cache: KvCache) -> None:
        spec, first = self._spec, self._first_prefill
        ops.prompt_attention(
            out, query, cache, self._prompts, first, spec.scale, spec.window, spec.whole_images
        )

    def _upload(self, values: NDArray[np.integer]) -> Tensor:
        host = torch.from_numpy(values)
        pinned = host.pin_memory() if self._device.type == "cuda" else host
        return pinned.to(self._device, non_blocking=True)


def tile_widths(spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> Widths | None:
    if device.type != "cuda":
        return CPU_WIDTHS
    from moesaic.kernels.triton.tiled import attention_widths

    query = torch.empty((0, spec.heads, spec.head_dim), dtype=dtype, device=device)
    return attention_widths(query, spec.kv_heads)
