"""Matrices times a few tokens. Reading the weights is all the work, so inputs stay as they are.

Each program takes a few rows, and reads them in pieces that give a thread eight columns. It asks
for its first pieces before it waits for its input, so the memory is busy even while the small
kernels before it run.
"""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.quantization import FP8_BLOCK
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.kernels.inputs import Fp8Matrix
from moesaic.kernels.triton.activation import activated
from moesaic.kernels.triton.few_tiles import (
    VectorTiles,
    choose_down_vectors,
    choose_gate_vectors,
    choose_linear_vectors,
)
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.tiles import shares_reads
from moesaic.kernels.triton.weights import parts, widened
from moesaic.models.spec import Activation

_BLOCK = tl.constexpr(FP8_BLOCK)


@triton.jit
def _fetch(values, scales, which, first_row, start, FORM: tl.constexpr, TILES: tl.constexpr):
    """Start to read a piece of the matrix `which`, where -1 has only zeros.

    Return [1, rows, columns] values, and the scales of the sums that `_sums` makes of them.
    """
    K: tl.constexpr = FORM.depth
    rows = tl.arange(0, TILES.rows)[None, :, None]
    columns = start + tl.arange(0, TILES.columns)[None, None, :]
    real = (which >= 0) & (first_row + rows < FORM.height)
    top = tl.cast(which, tl.int64) * FORM.height + first_row
    at, factors = rows * K + columns, 1.0
    if scales is not None:
        # As many a thread as of the input, or one of the two would pass through shared memory.
        at = tl.max_contiguous(at, (1, 1, 8 if K % 8 == 0 else 1))
        if FORM.by_row:
            factors = tl.load(scales + top + rows, real, 0.0)
        else:
            group = which * ((FORM.height + FORM.group - 1) // FORM.group) + first_row // FORM.group
            firsts = start + tl.arange(0, TILES.columns // 8)[None, None, :] * 8
            scales += group * ((K + _BLOCK - 1) // _BLOCK) + firsts // _BLOCK
            factors = tl.load(scales, (which >= 0) & (firsts < K), 0.0)
    inside = real & (columns < K)
    POLICY: tl.constexpr = "" if TILES.shared else "evict_first"
    return tl.load(values + top * K + at, inside, 0.0, eviction_policy=POLICY), factors


@triton.jit
def _place(TILES: tl.constexpr):
    """Return this program's first row, and its pair or token. Programs start along axis 0."""
    ROW_AXIS: tl.constexpr = 1 if TILES.shared else 0
    return tl.program_id(ROW_AXIS) * TILES.rows, tl.program_id(1 - ROW_AXIS)


def _grid(height: int, count: int, tiles: VectorTiles) -> tuple[int, int]:
    row_tiles = triton.cdiv(height, tiles.rows)
    return (count, row_tiles) if tiles.shared else (row_tiles, count)


@triton.jit
def _read(x, real, start, FORM: tl.constexpr, TILES: tl.constexpr):
    columns = start + tl.arange(0, TILES.columns)[None, None, :]
    return tl.load(x + columns, real & (columns < FORM.depth), 0.0).to(tl.float32)


@triton.jit
def _sums(piece, x):
    """Multiply, and add up each thread's eight columns."""
    terms = widened(piece[0], tl.float32) * x
    return tl.sum(terms.reshape(terms.shape[0], terms.shape[1], x.shape[2] // 8, 8), 3) * piece[1]


@triton.jit
def _fetch_several(
    values,
    scales,
    which,
    first,
    start,
    COUNT: tl.constexpr,
    N: tl.constexpr,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
):
    """Fetch the next pieces, each with that of the up projection if the matrix has one."""
    pieces = ()  # type: tuple[tuple[tl.tensor, tl.tensor], ...]
    for piece in tl.static_range(COUNT):
        for half in tl.static_range(FORM.height // N):
            column = start + piece * TILES.columns
            pieces += (_fetch(values, scales, which, half * N + first, column, FORM, TILES),)
    return pieces


@triton.jit
def _add_several(
    total, up, pieces, x, real, start, N: tl.constexpr, FORM: tl.constexpr, TILES: tl.constexpr
):
    HALVES: tl.constexpr = FORM.height // N
    for piece in tl.static_range(len(pieces) // HALVES):
        inputs = _read(x, real, start + piece * TILES.columns, FORM, TILES)
        total += _sums(pieces[HALVES * piece], inputs)
        if HALVES == 2:
            up += _sums(pieces[2 * piece + 1], inputs)
    return total, up


@overlapping
@triton.jit(do_not_specialize=["count"])
def _project(
    out,
    x,
    values,
    scales,
    bias,
    expert_ids,
    count,
    ACTIVATION: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
):
    """Run a linear layer, or with `expert_ids`, one pair's first product."""
    GATED: tl.constexpr = FORM.height > N
    STEP: tl.constexpr = TILES.pieces * TILES.columns
    PIECES: tl.constexpr = (FORM.depth + TILES.columns - 1) // TILES.columns
    HELD: tl.constexpr = TILES.pieces + (PIECES % TILES.pieces == 1)  # so that none is read alone
    first, tokens = _place(TILES)[0], tl.arange(0, TOKENS)[:, None]
    rows, which = first + tl.arange(0, TILES.rows)[None, :], 0
    if expert_ids is not None:
        wait_for_earlier(HOLD_NEXT=True)
        pair = _place(TILES)[1]
        which = tl.load(expert_ids + pair)
        x += pair // TOP_K * X_STRIDE
        out += pair * OUT_STRIDE
    pieces = _fetch_several(values, scales, which, first, 0, HELD, N, FORM, TILES)
    if bias is not None:
        bias += tl.maximum(which, 0) * FORM.height + rows
        offsets = tl.load(bias, rows < N), tl.load(bias + FORM.height - N, rows < N)
    if expert_ids is None:
        wait_for_earlier()
    x, real = x + tokens[:, None] * X_STRIDE, tokens[:, None] < count
    total, up = _add_several(0.0, 0.0, pieces, x, real, 0, N, FORM, TILES)
    for start in range(HELD * TILES.columns, FORM.depth, STEP):
        later = _fetch_several(values, scales, which, first, start, TILES.pieces, N, FORM, TILES)
        total, up = _add_several(total, up, later, x, real, start, N, FORM, TILES)
    if GATED:
        result, ups = tl.split(tl.sum(tl.join(total, up), 2))
    else:
        result = tl.sum(total, 2)
        ups = result
    if bias is not None:
        result, ups = result + offsets[0], ups + offsets[1]
    if ACTIVATION is not None:
        result = activated(result, ups, ACTIVATION)
    tl.store(out + tokens * OUT_STRIDE + rows, result, (tokens < count) & (rows < N))


def linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor | Fp8Matrix,
    bias: Tensor | None,
    activation: Activation | None = None,
) -> None:
    (values, scales, form), (count, width) = parts(weight), out.shape
    tiles = choose_linear_vectors(form, form.height > width)
    _project[(triton.cdiv(width, tiles.rows),)](
        *(out, x, values, scales, bias, None, count, activation, out.stride(0), x.stride(0)),
        *(triton.next_power_of_2(count), 1, width, form, tiles),
        num_warps=tiles.warps,
    )


@triton.jit
def _fetch_down(
    values, scales, expert_ids, first, TOP_K: tl.constexpr, FORM: tl.constexpr, TILES: tl.constexpr
):
    """Fetch the next pieces of a token's experts, which are numbered expert by expert."""
    ACROSS: tl.constexpr = (FORM.depth + TILES.columns - 1) // TILES.columns
    top, pieces = _place(TILES)[0], ()  # type: tuple[tl.tensor, tuple[object, ...]]
    for piece in tl.static_range(tl.constexpr(TILES.pieces)):
        choice, start = (first + piece) // ACROSS, (first + piece) % ACROSS * TILES.columns
        # `_project` held this kernel back until they were written. The L1 cache may not know that.
        expert = tl.load(expert_ids + choice, choice < TOP_K, -1, cache_modifier=".cg")
        fetched = _fetch(values, scales, expert, top, start, FORM, TILES)
        pieces += ((fetched, expert >= 0, choice, start),)
    return pieces


@triton.jit
def _add_down(total, pieces, x, shares, FORM: tl.constexpr, TILES: tl.constexpr):
    for piece in tl.static_range(tl.constexpr(TILES.pieces)):
        fetched, real, choice, start = pieces[piece]
        inputs = _read(x + choice * FORM.depth, real, start, FORM, TILES)
        total += _sums((fetched[0], fetched[1] * tl.load(shares + choice, real, 0.0)), inputs)
    return total


@overlapping
@triton.jit
def _down_and_sum(
    out,
    gated,
    values,
    scales,
    bias,
    expert_ids,
    shares,
    TOP_K: tl.constexpr,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
):
    N: tl.constexpr = FORM.height
    PIECES: tl.constexpr = TOP_K * ((FORM.depth + TILES.columns - 1) // TILES.columns)
    top, token = _place(TILES)
    rows = top + tl.arange(0, TILES.rows)[None, :]
    expert_ids, shares = expert_ids + token * TOP_K, shares + token * TOP_K
    gated += token * TOP_K * FORM.depth
    pieces = _fetch_down(values, scales, expert_ids, 0, TOP_K, FORM, TILES)
    wait_for_earlier()
    total = _add_down(0.0, pieces, gated, shares, FORM, TILES)
    for first in range(TILES.pieces, PIECES, TILES.pieces):
        later = _fetch_down(values, scales, expert_ids, first, TOP_K, FORM, TILES)
        total = _add_down(total, later, gated, shares, FORM, TILES)
    result = tl.sum(total, 2)
    if bias is not None:
        choices = tl.arange(0, triton.next_power_of_2(TOP_K))[:, None]
        experts = tl.load(expert_ids + choices, choices < TOP_K, -1)
        offsets = tl.load(bias + experts * N + rows, (experts >= 0) & (rows < N), 0.0)
        result += tl.sum(offsets * tl.load(shares + choices, experts >= 0, 0.0), 0, keep_dims=True)
    tl.store(out + token * N + rows, result, rows < N)


def run_experts(
    out: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | Fp8Matrix,
    down: Tensor | Fp8Matrix,
    extras: ExpertExtras,
) -> None:
    (tokens, top_k), activation = expert_ids.shape, extras.activation
    values, scales, form = parts(gate_up)
    inner = form.height // activation.projections
    gated = x.new_empty((tokens * top_k, inner))
    tiles = choose_gate_vectors(form)._replace(shared=shares_reads(tokens))
    _project[_grid(inner, len(gated), tiles)](
        *(gated, x, values, scales, extras.gate_up_bias, expert_ids, 1, activation),
        *(inner, form.depth, 1, top_k, inner, form, tiles),
        num_warps=tiles.warps,
    )
    values, scales, form = parts(down)
    tiles = choose_down_vectors(form, top_k)._replace(shared=tiles.shared)
    _down_and_sum[_grid(form.height, tokens, tiles)](
        *(out, gated, values, scales, extras.down_bias, expert_ids, weights, top_k, form, tiles),
        num_warps=tiles.warps,
    )
