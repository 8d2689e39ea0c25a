"""Compressed attention: its cache writes, and its compressors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.compressed_inputs import IndexQueries, Paged, Pooling, index_size
from moesaic.kernels.inputs import FP8, FP8_MAX
from moesaic.kernels.reference.attention import write_to_pages


def turn_tail(x: Tensor, angles: Tensor, sign: int = 1) -> Tensor:
    """Rotate neighbours among the last columns. `angles` has cosines, then sines."""
    cos, sin = angles.chunk(2, dim=-1)
    plain, turning = x.float().tensor_split([-angles.shape[-1]], dim=-1)
    low, high, sin = turning[..., 0::2], turning[..., 1::2], sign * sin
    turned = torch.stack([low * cos - high * sin, high * cos + low * sin], dim=-1)
    return torch.cat([plain, turned.flatten(-2)], dim=-1)


def read_entries(paged: Paged, row: int | Tensor, places: Tensor) -> Tensor:
    """Return a row's entries, in float32. A page has as many places as it has entries."""
    each = paged.pages.shape[1]
    return paged.pages[paged.inputs.page_table[row, places // each], places % each].float()


def cache_shared_keys(
    keys: Paged,
    sources: Paged | None,
    indexing: IndexQueries | None,
    asked: Tensor | None,
    key: Tensor,
    gain: Tensor,
    pooled: Tensor | None,
    rotary: Tensor,
    eps: float,
) -> None:
    """Norm, rotate and cache each token's key, cache its sources, and rotate its queries.

    `pooled` has the sources, and then the weights of the indexer's heads. `asked` has the queries,
    which rotate in place, and then the indexer's. What is the indexer's goes to `indexing`.
    """
    angles = rotary[keys.inputs.positions[0]]
    key = F.rms_norm(key.float(), gain.shape, gain.float(), eps)
    write_to_pages(keys.pages, turn_tail(key, angles), keys.inputs)
    if asked is None:
        return
    own, others = asked.tensor_split([asked.shape[1] - index_size(indexing)], dim=1)
    own = own.unflatten(1, (-1, len(gain)))
    own.copy_(turn_tail(own, angles[:, None]))
    if sources is None or pooled is None:
        return
    given, head_weights = pooled.tensor_split([sources.pages.shape[2]], dim=1)
    write_to_pages(sources.pages, given, sources.inputs)
    if indexing is not None:
        indexing.queries.copy_(turn_tail(others.view_as(indexing.queries), angles[:, None]))
        indexing.head_weights.copy_(head_weights)


def compress(entries: Paged, sources: Paged, pooling: Pooling, rotary: Tensor, eps: float) -> None:
    """Write the entries that this step's tokens complete, each to its last token's page.

    Each column is a softmax's mean of its tokens' values. If a token has two of them, the first
    goes to the next entry. An entry is then normed, and rotated as its own first token.
    """
    (ratio, width), size, inputs = pooling.bias.shape, len(pooling.gain), entries.inputs
    ends = (inputs.key_counts > 0) & (inputs.key_counts % ratio == 0)
    counts, span = inputs.key_counts[ends], ratio * width // size
    ages = torch.arange(span, device=counts.device)
    places = counts[:, None] - span + ages
    read = read_entries(sources, inputs.token_rows[ends, None], places.clamp(min=0))
    values, gates = read[..., pooling.first :][..., : 2 * width].chunk(2, dim=2)
    gates = (gates + pooling.bias[ages % ratio]).masked_fill(places[..., None] < 0, -torch.inf)
    values, gates = (x.unflatten(2, (-1, size))[:, ages, ages // ratio] for x in (values, gates))
    entry = F.rms_norm((values * gates.softmax(dim=1)).sum(1), (size,), pooling.gain.float(), eps)
    entry = turn_tail(entry, rotary[counts - ratio])
    entry = entry.clamp(-FP8_MAX, FP8_MAX) if entries.pages.dtype == FP8 else entry
    at = inputs.cache_indices[ends] // (PAGE_SIZE // entries.pages.shape[1])
    entries.pages.flatten(0, 1)[at] = entry.to(entries.pages.dtype)


def shelve_entries(entries: Paged, newest: Paged, ratio: int, turn: int) -> None:
    """Copy an entry of several pages to its lasting place: `turn` pages after its last token's."""
    inputs = entries.inputs
    counts = inputs.key_counts - turn * PAGE_SIZE
    due = (counts > 0) & (counts % ratio == 0)
    pages = newest.inputs.page_table[inputs.token_rows[due], counts[due] // PAGE_SIZE - 1]
    entries.pages[inputs.cache_indices[due] // PAGE_SIZE] = newest.pages[pages]
