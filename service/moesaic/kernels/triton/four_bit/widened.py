"""A large step's dense products. cuBLAS gains more on them than it costs to widen the weights."""

from math import ceil

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moesaic.core.quantization import FOUR_BIT_SCRATCH
from moesaic.kernels.inputs import FourBitMatrix
from moesaic.kernels.reference.dense import linear as cublas
from moesaic.kernels.triton.four_bit.decoder import decode, true_size
from moesaic.kernels.triton.four_bit.shapes import Problem
from moesaic.kernels.triton.four_bit.tile import across, down, lines

_ROWS, _BLOCKS = gl.constexpr(32), gl.constexpr(8)  # of a program


@gluon.jit
def _of_halves(table, rows, columns, P: gl.constexpr):
    """Load the scales or zero points of both halves of the blocks that start at these columns."""
    first = gl.load(table + columns // P.group * P.height + rows, columns < P.depth, 0)
    second = gl.load(table + (columns + 16) // P.group * P.height + rows, columns + 16 < P.depth, 0)
    return first[:, :, None], second[:, :, None]


@gluon.jit(do_not_specialize=["first", "end"])
def _widen(out, words, scales, zeros, row_scales, first, end, P: gl.constexpr):
    """Write the matrix's rows from `first` to `end`."""
    DTYPE: gl.constexpr = out.dtype.element_ty
    WORDS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [4, 8, 1], [4, 1, 1], [2, 1, 0])
    BLOCKS: gl.constexpr = gl.SliceLayout(2, WORDS)
    top, left = first + gl.program_id(1) * _ROWS, gl.program_id(0) * _BLOCKS * 32
    rows = gl.minimum(top + down(_ROWS, BLOCKS), end - 1)
    columns = left + across(_BLOCKS, BLOCKS) * 32
    word = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, WORDS)))[None, :][:, None, :]
    at = (rows.to(gl.int64) * P.words + columns // 32 * 4)[:, :, None] + word
    codes = gl.load(words + at, (columns < P.depth)[:, :, None])
    points = (8, 8) if zeros is None else _of_halves(zeros, rows, columns, P)
    weights = decode(codes, _of_halves(scales, rows, columns, P), points, DTYPE, P)

    LINES: gl.constexpr = lines(_BLOCKS * 32, 8, 4)
    weights = gl.convert_layout(weights.reshape(_ROWS, _BLOCKS * 32), LINES)
    weights = true_size(weights.to(gl.float32), DTYPE)
    rows, columns = top + down(_ROWS, LINES), left + across(_BLOCKS * 32, LINES)
    if row_scales is not None:
        weights *= gl.load(row_scales + rows, rows < end)
    inside = (rows < end) & (columns // 8 * 8 < P.depth)
    gl.store(out + (rows - first) * P.depth + columns, weights, inside)


def multiply(
    out: Tensor, x: Tensor, weight: FourBitMatrix, bias: Tensor | None, problem: Problem
) -> None:
    """Widen as many rows at once as the scratch holds, in equal parts."""
    height, depth = problem.height, problem.depth
    most = max(FOUR_BIT_SCRATCH // (x.itemsize * depth) // 256, 1) * 256
    count = ceil(height / ceil(height / most) / 256) * 256
    room = x.new_empty((min(count, height), depth))
    for first in range(0, height, count):
        own = slice(first, end := min(first + count, height))
        _widen[(ceil(depth / 32 / _BLOCKS.value), ceil((end - first) / _ROWS.value))](
            *(room, weight.values, weight.scales, weight.zero_points, weight.row_scales),
            *(first, end, problem),
        )
        cublas(out[:, own], x, room[: end - first], None if bias is None else bias[own])
