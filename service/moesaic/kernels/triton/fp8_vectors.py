"""FP8 matrices times a few tokens. Reading the weights is all the work, so inputs stay as they are.

Each program takes a few whole rows, so that nearly all of a matrix is on its way at once.
"""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.model_config import FP8_BLOCK
from moesaic.kernels.inputs import Fp8Matrix
from moesaic.kernels.triton.tiles import choose_vector_tiling

_BLOCK = tl.constexpr(FP8_BLOCK)


@triton.jit
def _rows_times(
    x,
    matrices,
    scales,
    index,
    first_row,
    HEIGHT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Return [DEPTH, ROWS] partial sums for one of the matrices, or zeros if `index` is -1."""
    BLOCKS: tl.constexpr = (K + _BLOCK - 1) // _BLOCK
    rows = (first_row + tl.arange(0, ROWS)[None, :, None]) % HEIGHT
    matrices += index.to(tl.int64) * (HEIGHT * K)
    scales += (index * ((HEIGHT + GROUP - 1) // GROUP) + first_row // GROUP) * BLOCKS
    RUN: tl.constexpr = 8 if K % 8 == 0 else 1
    sums = tl.zeros((DEPTH, ROWS), tl.float32)
    end = tl.where(index >= 0, K, 0)
    for start in range(0, BLOCKS, DEPTH):
        blocks = start + tl.arange(0, DEPTH)
        columns = blocks[:, None, None] * _BLOCK + tl.arange(0, _BLOCK)[None, None, :]
        inside = columns < end
        # As many a thread as of `x`, or one of the two would pass through shared memory.
        at = tl.max_contiguous(rows * K + columns, (1, 1, RUN))
        weights = tl.load(matrices + at, inside, 0.0).to(tl.float32)
        products = tl.sum(weights * tl.load(x + columns, inside, 0.0).to(tl.float32), 2)
        sums += products * tl.load(scales + blocks, blocks * _BLOCK < end, 0.0)[:, None]
    return sums


@triton.jit
def _linear(
    out,
    x,
    matrix,
    scales,
    bias,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    token, first, only = tl.program_id(0), tl.program_id(1) * ROWS, tl.zeros((), tl.int32)
    x += token * X_STRIDE
    total = tl.sum(_rows_times(x, matrix, scales, only, first, N, K, GROUP, ROWS, DEPTH), 0)
    rows = first + tl.arange(0, ROWS)
    if bias is not None:
        total += tl.load(bias + rows, rows < N)
    tl.store(out + token * OUT_STRIDE + rows, total, rows < N)


def linear(out: Tensor, x: Tensor, weight: Fp8Matrix, bias: Tensor | None) -> None:
    height, depth = weight.values.shape
    rows, blocks, warps = choose_vector_tiling("linear", depth, weight.group)
    _linear[(len(x), triton.cdiv(height, rows))](
        *(out, x, weight.values, weight.scales, bias, out.stride(0), x.stride(0)),
        *(height, depth, weight.group, rows, blocks),
        num_warps=warps,
    )


@triton.jit
def _gate(
    out,
    x,
    matrices,
    scales,
    expert_ids,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    first, pair = tl.program_id(0) * ROWS, tl.program_id(1)
    expert = tl.load(expert_ids + pair)
    x += pair // TOP_K * K
    gate = _rows_times(x, matrices, scales, expert, first, 2 * N, K, GROUP, ROWS, DEPTH)
    up = _rows_times(x, matrices, scales, expert, N + first, 2 * N, K, GROUP, ROWS, DEPTH)
    gate, rows = tl.sum(gate, 0), first + tl.arange(0, ROWS)
    tl.store(out + pair * N + rows, gate * tl.sigmoid(gate) * tl.sum(up, 0), rows < N)


@triton.jit
def _down_and_sum(
    out,
    gated,
    matrices,
    scales,
    expert_ids,
    pair_weights,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    first, token = tl.program_id(0) * ROWS, tl.program_id(1)
    sums = tl.zeros((DEPTH, ROWS), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        x, expert = gated + pair * K, tl.load(expert_ids + pair)
        share = tl.load(pair_weights + pair, expert >= 0, 0.0)
        sums += share * _rows_times(x, matrices, scales, expert, first, N, K, GROUP, ROWS, DEPTH)
    rows = first + tl.arange(0, ROWS)
    tl.store(out + token * N + rows, tl.sum(sums, 0), rows < N)


def run_experts(
    out: Tensor, x: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Fp8Matrix, down: Fp8Matrix
) -> None:
    (tokens, top_k), (_, hidden, inner) = expert_ids.shape, down.values.shape
    gated = x.new_empty((tokens * top_k, inner))
    rows, blocks, warps = choose_vector_tiling("experts", hidden, gate_up.group)
    _gate[(triton.cdiv(inner, rows), len(gated))](
        *(gated, x, gate_up.values, gate_up.scales, expert_ids),
        *(top_k, inner, hidden, gate_up.group, rows, blocks),
        num_warps=warps,
    )
    rows, blocks, warps = choose_vector_tiling("experts", inner, down.group)
    _down_and_sum[(triton.cdiv(hidden, rows), tokens)](
        *(out, gated, down.values, down.scales, expert_ids, weights),
        *(top_k, hidden, inner, down.group, rows, blocks),
        num_warps=warps,
    )
