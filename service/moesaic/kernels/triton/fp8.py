"""Products with FP8 matrices, on FP8 tensor cores. A few tokens are left to `vectors`."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.model_config import FP8_BLOCK
from moesaic.kernels.inputs import FP8_MAX, Fp8Matrix, room_for_fp8
from moesaic.kernels.reference.fp8 import LEAST_SCALE
from moesaic.kernels.triton import vectors
from moesaic.kernels.triton.experts import group_pairs, grouped_tile, most_row_tiles, sum_pairs
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.tiles import (
    MOST_VECTOR_PAIRS,
    choose_fp8_tiling,
    choose_tilings,
    multiplies_as_vectors,
)
from moesaic.kernels.tuned_tiles import Tiling, Tilings

_BLOCK = tl.constexpr(FP8_BLOCK)
_LARGEST, _LEAST_SCALE = tl.constexpr(FP8_MAX), tl.constexpr(LEAST_SCALE)


@overlapping
@triton.jit
def _quantize(values, scales, x, STRIDE: tl.constexpr, K: tl.constexpr, AT_ONCE: tl.constexpr):
    wait_for_earlier()
    BLOCKS: tl.constexpr = (K + _BLOCK - 1) // _BLOCK
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    columns = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    exact = tl.load(x + row * STRIDE + columns, columns < K, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(exact), 1) / _LARGEST, _LEAST_SCALE)
    tl.store(values + row * K + columns, exact / scale[:, None], columns < K)
    tl.store(scales + row * BLOCKS + blocks, scale, blocks < BLOCKS)


def quantize_rows(values: Tensor, scales: Tensor, x: Tensor) -> None:
    grid = (len(x), triton.cdiv(scales.shape[1], 8))
    _quantize[grid](values, scales, x, x.stride(0), x.shape[1], 8, num_warps=2)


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
    x,
    x_scales,
    matrices,
    scales,
    bias,
    pair_weights,
    members,
    counts,
    tokens,
    OUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Without members, a linear layer. With them, either product of `experts._project`."""
    wait_for_earlier()
    # The tile's axes. Hopper's FP8 instructions need 64 along the first, and 8 along the other.
    ROWS: tl.constexpr = 1 if BLOCK_M < 64 else 0
    COLUMNS: tl.constexpr = 1 - ROWS
    GATED: tl.constexpr = members is not None and pair_weights is None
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
        scales += expert * ((HEIGHT + GROUP - 1) // GROUP * BLOCKS)

    columns, depth = first_column + tl.arange(0, BLOCK_N), tl.arange(0, _BLOCK)[None, :]
    sources = (rows // TOP_K if GATED else rows).to(tl.int64)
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
        b, b_scales = tl.load(matrices + start, inside, 0.0), tl.load(scales + block)
        if GATED:
            up = tl.load(matrices + N * K + start, inside, 0.0)
            up_scales = tl.load(scales + N // GROUP * BLOCKS + block)
            second += _product(a, up, ROWS) * (a_scales * up_scales)
        first += _product(a, b, ROWS) * (a_scales * b_scales)
    if GATED:
        first *= tl.sigmoid(first) * second
    rows, real = tl.expand_dims(rows, COLUMNS), tl.expand_dims(real, COLUMNS)
    columns = tl.expand_dims(columns, ROWS)
    if pair_weights is not None:
        first *= tl.load(pair_weights + rows)
    if bias is not None:
        first += tl.load(bias + columns % N)
    tl.store(out + rows.to(tl.int64) * OUT_STRIDE + columns, first, real & (columns < N))


def fp8_linear(out: Tensor, x: Tensor, weight: Fp8Matrix, bias: Tensor | None) -> None:
    tokens, width = out.shape
    if multiplies_as_vectors(tokens, weight.values):
        vectors.linear(out, x, weight, bias)
        return
    tiling = choose_fp8_tiling(tokens, x.device)
    _multiply[(triton.cdiv(tokens, tiling.rows) * triton.cdiv(width, tiling.columns),)](
        *(out, *_quantized(x), weight.values, weight.scales, bias, None, None, None, tokens),
        *(out.stride(0), 1, 1, width, x.shape[1], weight.group, tiling.rows, tiling.columns),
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
    tilings: Tilings | None = None,
) -> None:
    (tokens, top_k), (experts, hidden, inner) = expert_ids.shape, down.values.shape
    pairs = tokens * top_k
    pairs_per_expert = pairs / spread / experts
    if x_scales is None and pairs_per_expert <= MOST_VECTOR_PAIRS:
        vectors.run_experts(out, x, expert_ids, weights, gate_up, down)
        return
    assert inner % gate_up.group == 0, "the up projection would take the gate's scales"
    groups = group_pairs(expert_ids, experts)

    def project(
        source: tuple[Tensor, Tensor], matrix: Fp8Matrix, shares: Tensor | None, tiling: Tiling
    ) -> Tensor:
        width, depth = (inner, hidden) if shares is None else (hidden, inner)
        target = out.new_empty((pairs, width))
        row_tiles = most_row_tiles(pairs, experts, tiling.rows)
        _multiply[(row_tiles * triton.cdiv(width, tiling.columns),)](
            *(target, *source, matrix.values, matrix.scales, None, shares, *groups, tokens),
            *(width, experts, top_k, width, depth, matrix.group, tiling.rows, tiling.columns),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return target

    first, second = tilings or choose_tilings(pairs_per_expert, down.values)
    gated = project(_quantized(x) if x_scales is None else (x, x_scales), gate_up, None, first)
    sum_pairs(out, project(_quantized(gated), down, weights, second), expert_ids)
