"""A gated MLP's first product with its activation, so that gate and up never reach memory."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moesaic.kernels.triton.activation import activated
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.tuned_tiles import TileSizes
from moesaic.models.spec import Activation

_BAND = 16  # tiles of rows that run together, and share their weights in the L2 cache


@overlapping
@triton.jit(do_not_specialize=["row_tiles"])
def _gated(
    out,
    x,
    weight,
    row_tiles,
    ACTIVATION: tl.constexpr,
    COLUMN_TILES: tl.constexpr,
    K: tl.constexpr,
    BAND: tl.constexpr,
):
    ROWS: tl.constexpr = out.block_shape[0]
    COLUMNS: tl.constexpr = out.block_shape[1]
    DEPTH: tl.constexpr = x.block_shape[1]
    wait_for_earlier()
    tiles = row_tiles * COLUMN_TILES
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        first, within = tile // (BAND * COLUMN_TILES) * BAND, tile % (BAND * COLUMN_TILES)
        height = tl.minimum(row_tiles - first, BAND)
        row, column = (first + within % height) * ROWS, within // height * COLUMNS
        both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for start in range(0, K, DEPTH):
            halves = weight.load([0, column, start]).reshape(2 * COLUMNS, DEPTH)
            both = tl.dot(x.load([row, start]), halves.T, both)
        gate, up = tl.split(both.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1))
        out.store([row, column], activated(gate, up, ACTIVATION).to(out.dtype))


def multiply(
    out: Tensor, x: Tensor, weight: Tensor, activation: Activation, tiling: TileSizes, programs: int
) -> None:
    """Write the gated product. Hopper's TMA moves the tiles, and pads or cuts those at an edge."""
    (tokens, width), describe = out.shape, TensorDescriptor.from_tensor
    _gated[(programs,)](
        describe(out, [tiling.rows, tiling.columns]),
        describe(x, [tiling.rows, tiling.depth]),
        describe(weight.view(2, width, -1), [2, tiling.columns, tiling.depth]),
        *(triton.cdiv(tokens, tiling.rows), activation, triton.cdiv(width, tiling.columns)),
        *(x.shape[1], _BAND),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
