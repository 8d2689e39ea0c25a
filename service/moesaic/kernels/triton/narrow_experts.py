"""The second product of narrow FP8 experts, for many tokens.

It has so few steps that reading a tile's inputs anew for each tile of columns would limit it.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moesaic.core.quantization import FP8_BLOCK
from moesaic.kernels.inputs import Fp8Matrix
from moesaic.kernels.triton.experts import grouped_tile, most_row_tiles
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.tiles import FP8_NARROW, NARROW_SPAN

_BLOCK = tl.constexpr(FP8_BLOCK)


@overlapping
@triton.jit(do_not_specialize=["tokens"])
def _project_down(
    out,
    x,
    x_scales,
    tiles,
    scales,
    bias,
    pair_weights,
    members,
    counts,
    tokens,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPAN: tl.constexpr,
    BY_ROW: tl.constexpr,
):
    wait_for_earlier()
    BLOCKS: tl.constexpr = K // _BLOCK
    tile, first = tl.program_id(0) // (N // SPAN), tl.program_id(0) % (N // SPAN) * SPAN
    expert, pairs, real = grouped_tile(tile, members, counts, tokens, EXPERTS, BLOCK_M)
    if expert < 0:
        return
    pairs = pairs.to(tl.int64)[:, None]
    held = ()  # type: tuple[tuple[tl.tensor, tl.tensor], ...]
    for block in tl.static_range(BLOCKS):
        values = tl.load(x + pairs * K + block * _BLOCK + tl.arange(0, _BLOCK)[None, :])
        held += ((values, tl.load(x_scales + pairs * BLOCKS + block)),)
    shares = tl.load(pair_weights + pairs)
    for column in range(first, first + SPAN, BLOCK_N):
        top, total = expert * N + column, tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for block in tl.static_range(BLOCKS):
            product = tl.dot(held[block][0], tl.trans(tiles.load([top, block * _BLOCK])))
            factors = held[block][1]
            if not BY_ROW:
                factors *= tl.load(scales + top // _BLOCK * BLOCKS + block)
            total += product * factors
        if BY_ROW:
            total *= tl.load(scales + top + tl.arange(0, BLOCK_N))[None, :]
        if bias is not None:
            total += tl.load(bias + top + tl.arange(0, BLOCK_N))[None, :]
        at = pairs * N + column + tl.arange(0, BLOCK_N)[None, :]
        tl.store(out + at, total * shares, real[:, None])


def project_down(
    out: Tensor,
    x: Tensor,
    x_scales: Tensor | None,
    down: Fp8Matrix,
    bias: Tensor | None,
    pair_weights: Tensor,
    members: Tensor,
    counts: Tensor,
) -> None:
    (experts, width, depth), tiling = down.values.shape, FP8_NARROW
    tiles = TensorDescriptor.from_tensor(down.values.view(-1, depth), [tiling.columns, FP8_BLOCK])
    _project_down[(most_row_tiles(len(x), experts, tiling.rows) * width // NARROW_SPAN,)](
        *(out, x, x_scales, tiles, down.scales, bias, pair_weights, members, counts),
        *(members.shape[1], experts, width, depth, tiling.rows, tiling.columns, NARROW_SPAN),
        down.by_row,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
