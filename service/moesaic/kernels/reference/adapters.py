"""Low-rank updates, for rows that each have an adapter of their own."""

from itertools import pairwise

import torch
from torch import Tensor

from moesaic.core.adapters import NO_ADAPTER
from moesaic.kernels.adapter_inputs import NO_ROW, Factors
from moesaic.kernels.reference.activation import activated
from moesaic.models.spec import Activation


def add_updates(
    out: Tensor,
    product: Tensor,
    x: Tensor,
    tiles: Tensor,
    factors: Factors,
    activation: Activation | None = None,
    shares: Tensor | None = None,
) -> None:
    """Write each listed row of `product` plus its update, after any activation.

    Without one, `out` is `product`. Several adjacent rows may have one row of `x`, as a token's
    pairs do. `shares` weigh the updates.
    """
    (sources, inputs), outputs = x.shape, factors.edges[-1]
    for group in tiles[:, 0].unique().tolist():
        rows = tiles[tiles[:, 0] == group, 1:]
        rows = rows[rows >= 0].long()
        result = product[rows].float()
        if group >= 0:
            slot, expert = divmod(group, factors.experts or 1)
            at_a, at_b, stride, height, *segments = factors.table[slot].tolist()
            values = factors.values[expert * stride :]
            a = values[at_a : at_a + height * inputs].view(height, inputs)
            low = (x[rows // (len(out) // sources)].float() @ a.float().T).to(a.dtype).float()
            if shares is not None:
                low *= shares.flatten()[rows, None]
            for n, (start, end) in enumerate(pairwise(factors.edges)):
                first, rank = segments[2 * n : 2 * n + 2]
                b = values[at_b : at_b + rank * outputs].view(rank, outputs)[:, start:end]
                result[:, start:end] += low[:, first : first + rank] @ b.float()
        out[rows] = (activated(result, activation) if activation else result).to(out.dtype)


def mark_routes(weights: Tensor, slots: Tensor, mask: int) -> None:
    """Put each token's adapter in the lowest bits of its first routing weight.

    So it reaches the token's experts through any dispatcher, in messages of the usual size.
    """
    bits = weights.view(torch.int32)[:, 0]
    bits.copy_(bits & ~mask | slots + 1)


def tile_pairs(
    tiles: Tensor, expert_ids: Tensor, weights: Tensor, held: Tensor | None, mask: int, experts: int
) -> None:
    """Give each pair a tile of its own. The weights have been through `mark_routes`.

    `held` has the expert that each id stands for, unless that is its own number.
    """
    slots = (weights.view(torch.int32)[:, :1] & mask) - 1
    own = expert_ids if held is None else held[expert_ids.clamp(min=0)]
    groups = torch.where(slots < 0, NO_ADAPTER, slots * experts + own)
    real = expert_ids.flatten() >= 0
    tiles[:, 0] = torch.where(real, groups.flatten(), NO_ROW)
    tiles[:, 1] = torch.where(real, torch.arange(len(tiles), device=tiles.device), -1)
