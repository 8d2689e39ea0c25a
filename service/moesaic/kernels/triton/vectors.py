"""Matrices times a few tokens. Reading the weights is all the work, so inputs stay as they are.

Each program holds a few whole rows in registers. It asks for them before it waits for its input, so
the memory is busy even while the small kernels before it run.
"""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.quantization import FP8_BLOCK
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.kernels.inputs import Fp8Matrix
from moesaic.kernels.triton.activation import activated
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.tiles import choose_vector_tiling

_BLOCK = tl.constexpr(FP8_BLOCK)


@triton.jit
def _fetch(
    values,
    scales,
    which,
    first_row,
    HEIGHT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Start to read rows of the matrices `which`, where -1 has only zeros.

    Return [matrices, ROWS, columns] values, and the scale of each column.
    """
    WIDTH: tl.constexpr = triton.next_power_of_2(K)
    rows, columns = tl.arange(0, ROWS)[None, :, None], tl.arange(0, WIDTH)[None, None, :]
    inside = (which >= 0) & (first_row + rows < HEIGHT) & (columns < K)
    at = (which.to(tl.int64) * HEIGHT + first_row) * K + (rows * K + columns)
    factors = 1.0
    if scales is not None:
        # As many a thread as of the input, or one of the two would pass through shared memory.
        at = tl.max_contiguous(at, (1, 1, 8 if K % 8 == 0 else 1))
        BLOCKS: tl.constexpr = (K + _BLOCK - 1) // _BLOCK
        scales += (which * ((HEIGHT + GROUP - 1) // GROUP) + first_row // GROUP) * BLOCKS
        RUN: tl.constexpr = min(WIDTH, 8)
        firsts = tl.arange(0, WIDTH // RUN)[None, None, :] * RUN
        factors = tl.load(scales + firsts // _BLOCK, (which >= 0) & (firsts < K), 0.0)
        factors = factors[:, :, :, None].broadcast_to(which.shape[0], 1, WIDTH // RUN, RUN)
        factors = factors.reshape(which.shape[0], 1, WIDTH)
    return tl.load(values + at, inside, 0.0, eviction_policy="evict_first"), factors


@triton.jit
def _read(x, real, K: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(K))[None, None, :]
    return tl.load(x + columns, real & (columns < K), 0.0).to(tl.float32)


@triton.jit
def _products(fetched, x):
    return fetched[0].to(tl.float32) * (x * fetched[1])


@overlapping
@triton.jit(do_not_specialize=["count"])
def _linear(
    out,
    x,
    values,
    scales,
    bias,
    count,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
):
    first, tokens = tl.program_id(0) * ROWS, tl.arange(0, TOKENS)[:, None]
    rows = first + tl.arange(0, ROWS)[None, :]
    matrix = _fetch(values, scales, tl.zeros((1, 1, 1), tl.int32), first, N, K, GROUP, ROWS)
    offsets = 0.0 if bias is None else tl.load(bias + rows, rows < N)
    wait_for_earlier()
    x = _read(x + tokens[:, None] * X_STRIDE, tokens[:, None] < count, K)
    total = tl.sum(_products(matrix, x), 2) + offsets
    tl.store(out + tokens * OUT_STRIDE + rows, total, (tokens < count) & (rows < N))


def _parts(matrix: Tensor | Fp8Matrix) -> tuple[Tensor, Tensor | None, int]:
    return (matrix, None, FP8_BLOCK) if isinstance(matrix, Tensor) else matrix


def linear(out: Tensor, x: Tensor, weight: Tensor | Fp8Matrix, bias: Tensor | None) -> None:
    (values, scales, group), count = _parts(weight), len(x)
    rows, warps = choose_vector_tiling("linear", values, group, 1)
    _linear[(triton.cdiv(len(values), rows),)](
        *(out, x, values, scales, bias, count, out.stride(0), x.stride(0)),
        *(triton.next_power_of_2(count), *values.shape, group, rows),
        num_warps=warps,
    )


@overlapping
@triton.jit
def _gate(
    out,
    x,
    values,
    scales,
    bias,
    expert_ids,
    ACTIVATION: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
):
    first, pair = tl.program_id(0) * ROWS, tl.program_id(1)
    wait_for_earlier(HOLD_NEXT=True)
    expert = tl.load(expert_ids + pair) + tl.zeros((1, 1, 1), tl.int32)
    HEIGHT: tl.constexpr = 2 * N if ACTIVATION.gated else N
    gate = _fetch(values, scales, expert, first, HEIGHT, K, GROUP, ROWS)
    if ACTIVATION.gated:
        up = _fetch(values, scales, expert, N + first, HEIGHT, K, GROUP, ROWS)
    x = _read(x + pair // TOP_K * K, True, K)
    if ACTIVATION.gated:
        gate, up = tl.split(tl.sum(tl.join(_products(gate, x), _products(up, x)), 2))
    else:
        gate = tl.sum(_products(gate, x), 2)
        up = gate
    rows = first + tl.arange(0, ROWS)[None, :]
    if bias is not None:
        bias += tl.maximum(expert, 0).reshape(1, 1) * HEIGHT + rows
        gate += tl.load(bias, rows < N)
        if ACTIVATION.gated:
            up += tl.load(bias + N, rows < N)
    tl.store(out + pair * N + rows, activated(gate, up, ACTIVATION), rows < N)


@overlapping
@triton.jit
def _down_and_sum(
    out,
    gated,
    values,
    scales,
    bias,
    expert_ids,
    pair_weights,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
):
    first, token = tl.program_id(0) * ROWS, tl.program_id(1)
    choices = tl.arange(0, triton.next_power_of_2(TOP_K))[:, None, None]
    pairs = token * TOP_K + choices
    # `_gate` held this kernel back until they were written. The L1 cache may not know that yet.
    experts = tl.load(expert_ids + pairs, choices < TOP_K, -1, cache_modifier=".cg")
    down = _fetch(values, scales, experts, first, N, K, GROUP, ROWS)
    wait_for_earlier()
    x = _read(gated + pairs * K, experts >= 0, K)
    shares = tl.load(pair_weights + pairs, experts >= 0, 0.0)
    rows = first + tl.arange(0, ROWS)
    total = tl.sum(tl.sum(_products(down, x * shares), 0), 1)
    if bias is not None:
        columns = rows[None, :, None]
        offsets = tl.load(bias + experts * N + columns, (experts >= 0) & (columns < N), 0.0)
        total += tl.sum(offsets * shares, 0).reshape(ROWS)
    tl.store(out + token * N + rows, total, rows < N)


def run_experts(
    out: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | Fp8Matrix,
    down: Tensor | Fp8Matrix,
    extras: ExpertExtras,
) -> None:
    (tokens, top_k), (_, hidden, inner) = expert_ids.shape, _parts(down)[0].shape
    gated = x.new_empty((tokens * top_k, inner))
    values, scales, group = _parts(gate_up)
    rows, warps = choose_vector_tiling("gate", values, group, 2)
    _gate[(triton.cdiv(inner, rows), len(gated))](
        *(gated, x, values, scales, extras.gate_up_bias, expert_ids, extras.activation),
        *(top_k, inner, hidden, group, rows),
        num_warps=warps,
    )
    values, scales, group = _parts(down)
    rows, warps = choose_vector_tiling("down", values, group, top_k)
    _down_and_sum[(triton.cdiv(hidden, rows), tokens)](
        *(out, gated, values, scales, extras.down_bias, expert_ids, weights),
        *(top_k, hidden, inner, group, rows),
        num_warps=warps,
    )
