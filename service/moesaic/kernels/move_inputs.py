"""What the kernel that copies pages to and from the host reads."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple, Self

import torch
from torch import Tensor

PIECE_BYTES = 2048
_VECTOR_BYTES = 16


class PageParts(NamedTuple):
    """Tensors whose first dimension is the page. On the host, a page's parts are joined."""

    # [4, pieces] int64. For each piece of page 0: its address, the bytes to the next page's, its
    # offset on the host, and its size.
    pieces: Tensor
    parts: Sequence[Tensor]  # each is [pages, bytes] uint8
    page_bytes: int
    alignment: int  # of every number in `pieces`

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> Self:
        parts = [each.view(len(each), -1).view(torch.uint8) for each in tensors if each.numel()]
        pieces, offset = [], 0
        for part in parts:
            size, address, stride = part.shape[1], part.data_ptr(), part.stride(0)
            pieces += [
                (address + start, stride, offset + start, min(PIECE_BYTES, size - start))
                for start in range(0, size, PIECE_BYTES)
            ]
            offset += size
        table = torch.tensor(pieces, dtype=torch.int64, device=parts[0].device).T.contiguous()
        return cls(table, parts, offset, gcd(_VECTOR_BYTES, *(n for each in pieces for n in each)))
