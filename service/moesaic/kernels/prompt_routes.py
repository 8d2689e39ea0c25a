"""Which way a step's chunks of prompts attend, from their sizes alone."""

import numpy as np
from numpy.typing import NDArray

from moesaic.core.step import PAGE_SIZE, Capacity, pages_for
from moesaic.host.kernel_cache import HEAD_DIMS
from moesaic.models.spec import AttentionSpec

Lengths = NDArray[np.int64]

# `benchmarks/bench_attention.py` times both sides of each of these.
LONG_CONTEXT = 2048  # below it, no chunk's keys are worth splitting
SHORT_CHUNK = 64  # tokens. FlashAttention 3 gives a head's tile 128, however few there are.
_TILES_COST = 1.3  # their time for the same arithmetic, over that of a prompt's kernel
# Queries for each key that is read, from which a copy costs less than its quicker kernel saves.
_WORTH_GATHERING = {False: 4096, True: 1024}  # by whether the cache is FP8
_LEAST_GATHERED_PAIRS = 2048 * 2048  # of a token and a key. Fewer do not pay for the launch.

_TILE_QUERIES = 128
_GATHERED_STEPS, _MOST_GATHERED_BYTES = 32, 512 << 20


def short_chunks(
    query_lens: Lengths, seq_lens: Lengths, heads: int, processors: int
) -> NDArray[np.bool_]:
    """Say which rows should have their keys split over the card, as a decode's are.

    In a prompt's kernel one program walks all of a row's keys. After a long context, a few such
    programs would still run when the other processors had long finished.
    """
    even_share = (query_lens * heads / _TILE_QUERIES) @ (seq_lens - query_lens / 2) / processors
    holds_up = (query_lens <= SHORT_CHUNK) | (seq_lens > _TILES_COST * even_share)
    return (seq_lens - query_lens >= LONG_CONTEXT) & holds_up


def suits_flashinfer(spec: AttentionSpec, itemsize: int) -> bool:
    """It would read a window's pages from the start, where they are given up, and is causal."""
    plain_mask = spec.window is None and not spec.whole_images
    return itemsize == 2 and spec.head_dim in HEAD_DIMS and plain_mask


def most_gathered(spec: AttentionSpec, capacity: Capacity) -> int:
    """Return how many keys the scratch holds: a whole context's, unless memory is short."""
    tokens = capacity.max_step_tokens
    affordable = min(_GATHERED_STEPS * tokens, _MOST_GATHERED_BYTES // _key_bytes(spec))
    return min(capacity.max_model_len + tokens, affordable)


def gathered_bytes(spec: AttentionSpec, capacity: Capacity) -> int:
    return most_gathered(spec, capacity) * _key_bytes(spec)


def worth_gathering(query_lens: Lengths, seq_lens: Lengths, group: int, *, fp8: bool) -> bool:
    """Whether to copy the rows' keys and values out of their pages, so that they lie in a row."""
    pairs = query_lens @ (seq_lens - query_lens / 2)
    return bool(pairs >= max(_LEAST_GATHERED_PAIRS, seq_lens.sum() * _WORTH_GATHERING[fp8] / group))


def moves_to_gather(seq_lens: Lengths, page_table: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return the moves of `gather_pages` that put each row's keys right after the last row's."""
    starts = PAGE_SIZE * np.arange(pages_for(int(seq_lens.max())))
    rows, columns = np.nonzero(starts < seq_lens[:, None])
    counts = np.minimum(seq_lens[rows] - starts[columns], PAGE_SIZE)
    return np.stack([page_table[rows, columns], counts.cumsum() - counts, counts], 1).astype("i4")


def _key_bytes(spec: AttentionSpec) -> int:
    """With its value, in 16 bits."""
    return 4 * spec.kv_heads * spec.head_dim
