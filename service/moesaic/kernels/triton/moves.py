"""Copies of whole pages, straight to and from pinned host memory."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.move_inputs import PIECE_BYTES, PageParts

# A copy runs beside the model's steps, so it takes few processors, with 64 KiB in flight on each.
PROGRAMS = 8
_PIECES, _WARPS = 32, 16


@triton.jit(do_not_specialize=["num_pages", "num_pieces"])
def _move(
    pieces,
    host,
    pairs,
    num_pages,
    num_pieces,
    PAGE_BYTES: tl.constexpr,
    TO_HOST: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE_BYTES: tl.constexpr,
):
    total, within = num_pages * num_pieces, tl.arange(0, PIECE_BYTES)[None, :]
    for first in range(tl.program_id(0) * PIECES, total, tl.num_programs(0) * PIECES):
        items = first + tl.arange(0, PIECES)
        real, pair, piece = items < total, items // num_pieces, items % num_pieces
        page, place = tl.load(pairs + pair, real, 0), tl.load(pairs + num_pages + pair, real, 0)
        address = tl.load(pieces + piece) + page * tl.load(pieces + num_pieces + piece)
        offset = place * PAGE_BYTES + tl.load(pieces + 2 * num_pieces + piece)
        size = tl.load(pieces + 3 * num_pieces + piece, real, 0).to(tl.int32)
        here = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), ALIGNMENT)[:, None] + within
        there = host + tl.multiple_of(offset, ALIGNMENT)[:, None] + within
        inside = within < tl.multiple_of(size, ALIGNMENT)[:, None]
        if TO_HOST:
            tl.store(there, tl.load(here, inside, eviction_policy="evict_first"), inside)
        else:
            tl.store(here, tl.load(there, inside, eviction_policy="evict_first"), inside)


def move_pages(device: PageParts, host: Tensor, pairs: Tensor, to_host: bool) -> None:
    _move[(PROGRAMS,)](
        *(device.pieces, host, pairs, pairs.shape[1], device.pieces.shape[1]),
        *(device.page_bytes, to_host, device.alignment, _PIECES, PIECE_BYTES),
        num_warps=_WARPS,
    )
