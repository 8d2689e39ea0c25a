"""What the adapters' kernels read.

A **group** is the factors that some rows share: an adapter's slot, or in a stack of experts,
`slot * experts + expert`. A **tile** is a row of int32: a group, then rows of it or -1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.core.adapters import NO_ADAPTER
from moesaic.kernels.inputs import FourBitMatrix, Fp8Matrix

NO_ROW = NO_ADAPTER - 1  # as a group
# An entry of the table. After these come each segment's first row of A, and its rank.
A_OFFSET, B_OFFSET, EXPERT_STRIDE, A_ROWS, SEGMENTS = range(5)
ALIGNMENT = 8  # of the offsets and the stride
SMALL_TILE, LARGE_TILE = 16, 64

Stack = Tensor | Fp8Matrix | FourBitMatrix  # of experts' matrices


class Factors(NamedTuple):
    """One matrix's updates, for each slot: A is [rows, inputs], and scaled B [rank, outputs].

    A fused matrix has a segment of outputs for each projection, which reads its own rows of A.
    """

    values: Tensor  # flat, of all slots and matrices
    table: Tensor  # [slots, entry] int64
    edges: tuple[int, ...]  # of the segments
    most_rows: int  # of A
    experts: int | None = None  # of a stack


def tile_size(rows: int) -> int:
    """Decodes have few rows for each adapter, and prompts many."""
    return SMALL_TILE if rows <= 256 else LARGE_TILE


def count_tiles(rows: int, groups: int, size: int) -> int:
    """Return how many hold these rows in any groups. The last takes those that are `NO_ROW`."""
    return min(rows, (rows + groups * (size - 1)) // size) + 1


def fill_tiles(tiles: Tensor, groups: Tensor) -> None:
    """Sort the rows into tiles, by their `groups`. It never waits for the device."""
    size = tiles.shape[1] - 1
    ordered, rows = groups.contiguous().sort(stable=True)
    earlier = torch.arange(len(rows), device=rows.device) - torch.searchsorted(ordered, ordered)
    places, real = earlier % size, ordered != NO_ROW
    tile = torch.where(real, (real & (places == 0)).cumsum(0) - 1, len(tiles) - 1)
    tiles.fill_(-1)
    tiles.view(-1).scatter_(0, tile * (1 + size), ordered)
    tiles.view(-1).scatter_(0, tile * (1 + size) + 1 + places, torch.where(real, rows, -1).int())
