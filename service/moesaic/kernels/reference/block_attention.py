"""Attention of a drafter's blocks, over their sequences' pages and their own tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import BlockMask, KvCache


def block_attention(
    out: Tensor,
    query: Tensor,
    cache: KvCache,
    own: KvCache,
    page_table: Tensor,
    key_counts: Tensor,
    scale: float,
    mask: BlockMask,
) -> None:
    """Attend for a block of equally many tokens a row, whose keys and values lie in turn in `own`.

    `key_counts` is that of each block's first token, so the pages hold one key fewer. Padding sees
    only its block.
    """
    size = len(query) // len(key_counts)
    for row, count in enumerate(key_counts.tolist()):
        length, block = max(count - 1, 0), slice(row * size, (row + 1) * size)
        first = 0 if mask.context is None else max(length - mask.context, 0)
        positions = torch.arange(first, length + size, device=query.device)
        cached, asking = positions[:-size], positions[-size:, None]
        at = page_table[row, cached // PAGE_SIZE].long(), cached % PAGE_SIZE
        keys, values = (
            torch.cat([pages[at].float(), fresh.flatten(0, 1)[block].float()])
            for pages, fresh in zip(cache[:2], own[:2], strict=True)
        )
        visible = positions <= (asking if mask.causal else asking[-1:])
        if mask.window is not None:
            visible = visible & (positions > asking - mask.window)
        q, k, v = (part.transpose(0, 1)[None] for part in (query[block].float(), keys, values))
        attended = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        out[block] = attended[0].transpose(0, 1)
