"""Products with FP8 matrices, on FP8 tensor cores. A few tokens are left to `vectors`."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moesaic.core.quantization import FP8_BLOCK
from moesaic.kernels.expert_inputs import SWIGLU_ONLY, ExpertExtras
from moesaic.kernels.inputs import FP8, FP8_MAX, Fp8Matrix, room_for_fp8
from moesaic.kernels.reference.fp8 import LEAST_SCALE
from moesaic.kernels.triton import narrow_experts, vectors
from moesaic.kernels.triton.activation import activated
from moesaic.kernels.triton.experts import group_pairs, grouped_tile, most_row_tiles, sum_pairs
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.tiles import (
    MOST_VECTOR_PAIRS,
    choose_fp8_tiling,
    choose_tilings,
    cublas_suits_fp8,
    holds_narrow_inputs,
    loads_by_descriptor,
    multiplies_as_vectors,
)
from moesaic.kernels.tuned_tiles import ExpertTiles, TileSizes

_BLOCK = tl.constexpr(FP8_BLOCK)
_LARGEST, _LEAST_SCALE = tl.constexpr(FP8_MAX), tl.constexpr(LEAST_SCALE)
_BLOCKS_AT_ONCE = 16  # with fewer, starting the programs takes longer than their work


@triton.jit
def _scale_of(blocks, AXIS: tl.constexpr):
    return tl.maximum(tl.max(tl.abs(blocks), AXIS, keep_dims=True) / _LARGEST, _LEAST_SCALE)


@overlapping
@triton.jit(do_not_specialize=["rows", "row_stride", "block_stride"])
def _quantize(
    values,
    x,
    scales,
    rows,
    row_stride,
    block_stride,
    X_STRIDE: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    wait_for_earlier()
    places = tl.arange(0, ROWS * BLOCKS)[:, None]
    row = tl.program_id(0).to(tl.int64) * ROWS + places // BLOCKS
    block = tl.program_id(1) * BLOCKS + places % BLOCKS
    columns = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    inside = (row < rows) & (columns < K)
    exact = tl.load(x + row * X_STRIDE + columns, inside, 0.0).to(tl.float32)
    scale = _scale_of(exact, 1)
    tl.store(values + row * K + columns, exact / scale, inside)
    at = row * row_stride + block * block_stride
    tl.store(scales + at, scale, (row < rows) & (block * _BLOCK < K))


def quantize_rows(values: Tensor, scales: Tensor, x: Tensor) -> None:
    rows, blocks = scales.shape
    across = min(triton.next_power_of_2(blocks), _BLOCKS_AT_ONCE)
    down = _BLOCKS_AT_ONCE // across
    _quantize[(triton.cdiv(rows, down), triton.cdiv(blocks, across))](
        values, x, scales, rows, *scales.stride(), x.stride(0), x.shape[1], down, across
    )


def _quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = room_for_fp8(len(x), x)
    quantize_rows(values, scales, x)
    return values, scales


@triton.jit
def _product(x, weights, TRANSPOSED: tl.constexpr):
    return tl.dot(weights, tl.trans(x)) if TRANSPOSED else tl.dot(x, tl.trans(weights))


@overlapping
@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    out,
    quantized,
    x,
    x_scales,
    matrices,
    tiles,
    scales,
    bias,
    pair_weights,
    members,
    counts,
    tokens,
    ACTIVATION: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Run a tile of a linear layer, or with `members`, of either product of `experts._project`.

    With `quantized`, the result goes there and `out` only gives its type. `tiles`, if given,
    describes the matrices to Hopper's tensor memory accelerator.
    """
    wait_for_earlier()
    # The tile's axes. Hopper's FP8 instructions need 64 along the first, and 8 along the other.
    ROWS: tl.constexpr = 1 if BLOCK_M < 64 else 0
    COLUMNS: tl.constexpr = 1 - ROWS
    FIRST: tl.constexpr = members is not None and pair_weights is None
    GATED: tl.constexpr = FIRST and ACTIVATION.gated
    HEIGHT: tl.constexpr = 2 * N if GATED else N
    BLOCKS: tl.constexpr = (K + _BLOCK - 1) // _BLOCK
    COLUMN_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile, first_column = tl.program_id(0) // COLUMN_TILES, tl.program_id(0) % COLUMN_TILES * BLOCK_N
    if members is None:
        rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        real = rows < tokens
        rows = tl.where(real, rows, 0)
    else:
        expert, rows, real = grouped_tile(tile, members, counts, tokens, EXPERTS, BLOCK_M)
        if expert < 0:
            return
        matrices += expert.to(tl.int64) * (HEIGHT * K)
        top = expert * HEIGHT + first_column
        scales += expert * ((HEIGHT + GROUP - 1) // GROUP * BLOCKS)
        if bias is not None:
            bias += expert * HEIGHT

    columns, depth = first_column + tl.arange(0, BLOCK_N), tl.arange(0, _BLOCK)[None, :]
    sources = (rows // TOP_K if FIRST else rows).to(tl.int64)
    x, x_scales = x + sources[:, None] * K + depth, x_scales + sources * BLOCKS
    matrices += (columns % N)[:, None] * K + depth
    if GROUP % BLOCK_N == 0:  # one scale covers the tile
        scales += first_column // GROUP * BLOCKS
    else:
        scales += tl.expand_dims(columns % N, ROWS) // GROUP * BLOCKS
    first = tl.zeros((BLOCK_N if ROWS else BLOCK_M, BLOCK_M if ROWS else BLOCK_N), tl.float32)
    second = tl.zeros_like(first)
    for block in range(BLOCKS):
        start = block * _BLOCK
        inside = depth < (_BLOCK if BLOCKS * _BLOCK == K else K - start)
        a = tl.load(x + start, inside, 0.0)
        a_scales = tl.expand_dims(tl.load(x_scales + block), COLUMNS)
        b = tl.load(matrices + start, inside, 0.0) if tiles is None else tiles.load([top, start])
        b_scales = tl.load(scales + block)
        if GATED:
            if tiles is None:
                up = tl.load(matrices + N * K + start, inside, 0.0)
            else:
                up = tiles.load([top + N, start])
            up_scales = tl.load(scales + N // GROUP * BLOCKS + block)
            second += _product(a, up, ROWS) * (a_scales * up_scales)
        first += _product(a, b, ROWS) * (a_scales * b_scales)
    rows, real = tl.expand_dims(rows, COLUMNS), tl.expand_dims(real, COLUMNS)
    columns = tl.expand_dims(columns, ROWS)
    if bias is not None:
        first += tl.load(bias + columns % N)
        if GATED:
            second += tl.load(bias + N + columns % N)
    if FIRST:
        first = activated(first, second, ACTIVATION)
    if pair_weights is not None:
        first *= tl.load(pair_weights + rows)
    at, wanted = rows.to(tl.int64) * OUT_STRIDE + columns, real & (columns < N)
    if quantized is None:
        tl.store(out + at, first, wanted)
    else:  # rounded as if it had been stored, so that every tiling gives the same result
        first = tl.where(columns < N, first, 0.0).to(out.dtype.element_ty).to(tl.float32)
        scale = _scale_of(first, COLUMNS)
        tl.store(quantized[0] + at, first / scale, wanted)
        tl.store(quantized[1] + rows * COLUMN_TILES + first_column // _BLOCK, scale, real)


def _multiply_in_cublas(out: Tensor, x: Tensor, weight: Fp8Matrix) -> None:
    values = torch.empty_like(x, dtype=FP8)
    scales = weight.scales.new_empty((weight.scales.shape[1], len(x))).T
    quantize_rows(values, scales, x)
    torch._scaled_mm(values, weight.values.T, scales, weight.scales.T, out_dtype=x.dtype, out=out)


def _by_blocks(matrix: Fp8Matrix) -> Fp8Matrix:
    """Repeat a row's one scale for each of its blocks."""
    blocks = triton.cdiv(matrix.values.shape[-1], FP8_BLOCK)
    return matrix._replace(
        scales=matrix.scales.expand(*matrix.scales.shape[:-1], blocks).contiguous()
    )


def fp8_linear(out: Tensor, x: Tensor, weight: Fp8Matrix, bias: Tensor | None) -> None:
    tokens, width = out.shape
    weight = _by_blocks(weight)
    if multiplies_as_vectors(tokens, weight.values):
        vectors.linear(out, x, weight, bias)
        return
    if bias is None and cublas_suits_fp8(out, weight):
        whole = tokens - tokens % 4  # it takes rows four at a time
        _multiply_in_cublas(out[:whole], x[:whole], weight)
        if whole < tokens:
            fp8_linear(out[whole:], x[whole:], weight, None)
        return
    tiling = choose_fp8_tiling(tokens, x.device)
    _multiply[(triton.cdiv(tokens, tiling.rows) * triton.cdiv(width, tiling.columns),)](
        *(out, None, *_quantized(x), weight.values, None, weight.scales, bias, None, None, None),
        *(tokens, None, out.stride(0), 1, 1, width, x.shape[1], weight.group),
        *(tiling.rows, tiling.columns),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def run_fp8_experts(
    out: Tensor,
    x: Tensor,
    x_scales: Tensor | None,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Fp8Matrix,
    down: Fp8Matrix,
    spread: int = 1,
    extras: ExpertExtras = SWIGLU_ONLY,
    tilings: ExpertTiles | None = None,
) -> None:
    (tokens, top_k), (experts, hidden, inner) = expert_ids.shape, down.values.shape
    pairs, gate_up, down = tokens * top_k, _by_blocks(gate_up), _by_blocks(down)
    pairs_per_expert = pairs / spread / experts
    if x_scales is None and pairs_per_expert <= MOST_VECTOR_PAIRS:
        vectors.run_experts(out, x, expert_ids, weights, gate_up, down, extras)
        return
    activation, gate_up_bias, down_bias = extras
    assert not (activation.gated and inner % gate_up.group), "up would take the gate's scales"
    groups = group_pairs(expert_ids, experts)

    def project(
        source: tuple[Tensor, Tensor],
        matrix: Fp8Matrix,
        shares: Tensor | None,
        tiling: TileSizes,
        quantized: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        width, depth = (inner, hidden) if shares is None else (hidden, inner)
        bias = gate_up_bias if shares is None else down_bias
        target = out.new_empty((pairs, width)) if quantized is None else out
        tiles = None
        if loads_by_descriptor(tiling, matrix.values):
            stack = matrix.values.view(-1, depth)
            tiles = TensorDescriptor.from_tensor(stack, [tiling.columns, FP8_BLOCK])
        row_tiles = most_row_tiles(pairs, experts, tiling.rows)
        _multiply[(row_tiles * triton.cdiv(width, tiling.columns),)](
            *(target, quantized, *source, matrix.values, tiles, matrix.scales, bias, shares),
            *(*groups, tokens, activation, width, experts, top_k, width, depth, matrix.group),
            *(tiling.rows, tiling.columns),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return target

    def gate(tiling: TileSizes) -> tuple[Tensor, Tensor]:
        source = _quantized(x) if x_scales is None else (x, x_scales)
        if tiling.columns == FP8_BLOCK:  # a program has whole blocks, so it can quantise them
            gated = room_for_fp8(pairs, down.values[0])
            project(source, gate_up, None, tiling, gated)
            return gated
        return _quantized(project(source, gate_up, None, tiling))

    first, second = tilings or choose_tilings(pairs_per_expert, down.values)
    if holds_narrow_inputs(pairs_per_expert, down):
        results = out.new_empty((pairs, hidden))
        narrow_experts.project_down(results, *gate(first), down, down_bias, weights, *groups)
    else:
        results = project(gate(first), down, weights, second)
    sum_pairs(out, results, expert_ids)
