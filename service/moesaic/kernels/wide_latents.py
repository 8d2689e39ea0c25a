"""Latent decode attention with many heads, by FlashInfer's Hopper kernel and inside graphs.

FlashInfer plans on the host, which does not know a decode's length. So a kernel of ours writes the
same plan on the device, once a step.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels import ops
from moesaic.kernels.reference.latent_work import WIDTH, Row

WIDE_HEADS = range(33, 129)  # with fewer, the read outweighs the arithmetic, and Triton keeps up
_HEADS_A_PROCESSOR = 64
_NO_MASK = 0


class WideLatents:
    """Takes the place of `ops.latent_attention`."""

    def __init__(
        self, run: Callable[..., None], scratch: Tensor, heads: int, processors: int
    ) -> None:
        """`run` is that of FlashInfer's `batch_mla` module, and `scratch` its float workspace."""
        self._run, self._scratch, self._heads = run, scratch, heads
        self._cluster_size = -(-heads // _HEADS_A_PROCESSOR)
        self._clusters = processors // self._cluster_size
        self._table = scratch.new_zeros((len(Row), WIDTH), dtype=torch.int32)
        self.start_step()

    def start_step(self) -> None:
        self._planned: tuple[int, int] | None = None

    def __call__(
        self,
        out: Tensor,
        absorbed: Tensor,
        rotated: Tensor,
        cache: Tensor,
        page_table: Tensor,
        token_rows: Tensor,
        key_counts: Tensor,
        chosen: Tensor | None,
        scale: float,
        first_key: int = 0,
    ) -> None:
        if first_key or chosen is not None:  # its keys are a run that starts a block
            keys = page_table, token_rows, key_counts, chosen
            ops.latent_attention(out, absorbed, rotated, cache, *keys, scale, first_key)
            return
        sizes = self._heads, self._clusters, self._cluster_size
        if (tokens := (key_counts.data_ptr(), len(key_counts))) != self._planned:
            ops.share_out_latents(self._table, token_rows, key_counts, page_table.stride(0), *sizes)
            self._planned = tokens
        rank, partials = out.shape[2], 2 * self._clusters * self._heads
        log_sums_at = partials * rank * out.itemsize
        assert log_sums_at + 4 * partials <= self._scratch.nbytes
        offsets = [4 * WIDTH * row for row in Row]
        plan = [self._cluster_size, self._clusters, *offsets, 0, log_sums_at]
        self._run(
            *(self._scratch, self._table, plan, absorbed, rotated),
            *(cache[..., :rank], cache[..., rank:], page_table, out, None),
            *(_NO_MASK, self._heads, PAGE_SIZE, scale, False, 1.0, 1.0, None),
        )

    def matches_our_kernel(self, rank: int, rotary: int, dtype: torch.dtype) -> bool:
        """Try whole, split and padding tokens. The plan's form is no public interface."""
        device, counts = self._table.device, [1, 700, 0, 65, 300]
        generator = torch.Generator(device).manual_seed(0)
        pages = -(-max(counts) // PAGE_SIZE)

        def drawn(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=dtype, device=device)

        query = [drawn(len(counts), self._heads, size) for size in (rank, rotary)]
        cache = drawn(2 * pages, PAGE_SIZE, rank + rotary)
        table = torch.randperm(2 * pages, generator=generator, device=device).int().view(2, -1)
        rows, key_counts = torch.tensor([[0, 1, -1, 1, 0], counts], device=device)
        ours, theirs = (torch.full_like(query[0], torch.nan) for _ in range(2))
        given = (query[0], query[1], cache, table, rows, key_counts, None, 2 * rank**-0.5)
        ops.latent_attention(ours, *given)
        self(theirs, *given)
        self.start_step()
        return theirs.allclose(ours, rtol=0.05, atol=0.05)
