"""Causal attention for the prefill rows."""

from torch import Tensor

from moesaic.kernels.inputs import KvCache, StepInputs
from moesaic.kernels.reference.attention import attend_between, window_starts


def prompt_attention(
    out: Tensor,
    query: Tensor,
    cache: KvCache,
    inputs: StepInputs,
    first: int,
    scale: float,
    window: int | None = None,
    whole_images: bool = False,
) -> None:
    """Attend for the tokens of all rows from `first` on. Each earlier row has one token."""
    tokens = slice(first, first + len(query))
    rows, counts = inputs.token_rows[tokens], inputs.key_counts[tokens]
    starts = window_starts(counts, window)
    ends = counts.maximum(inputs.image_ends[tokens]) if whole_images else counts
    attend_between(out, query, cache, inputs.page_table, rows, starts, ends, scale)


def gather_pages(out: Tensor, cache: KvCache, moves: Tensor) -> None:
    """Copy pages to `out`, [2, keys, kv_heads, head_dim], in its type and with their scales.

    Each of `moves` is a page, its first place in `out`, and how many tokens it has.
    """
    for target, pages, scale in zip(out, cache[:2], cache.scales or (1.0, 1.0), strict=True):
        for page, first, count in moves.tolist():
            target[first : first + count] = pages[page, :count].float() * scale
