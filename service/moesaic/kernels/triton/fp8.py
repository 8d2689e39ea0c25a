"""Products with FP8 matrices. A few tokens are left to `vectors` and `streamed`.

Inputs are rounded to FP8 by blocks, for FP8 tensor cores. A card without them widens the weights.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moesaic.core.quantization import FP8_BLOCK
from moesaic.kernels import cards
from moesaic.kernels.expert_inputs import SWIGLU_ONLY, ExpertExtras
from moesaic.kernels.inputs import FP8, FP8_MAX, Fp8Matrix, room_for_fp8
from moesaic.kernels.reference.fp8 import LEAST_SCALE
from moesaic.kernels.triton import dense, narrow_experts, streamed, vectors
from moesaic.kernels.triton.activation import activated
from moesaic.kernels.triton.experts import (
    count_tiles,
    group_pairs,
    grouped_tile,
    row_tiles_to_launch,
    sum_pairs,
)
from moesaic.kernels.triton.few_tiles import choose_stream_tiling, multiplies_as_vectors
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.tiles import (
    choose_fp8_tiling,
    choose_tilings,
    cublas_suits_fp8,
    holds_narrow_inputs,
    loads_by_descriptor,
    multiplies_pairs_alone,
)
from moesaic.kernels.triton.weights import parts, widened
from moesaic.kernels.tuned_tiles import ExpertTiles, TileSizes
from moesaic.models.spec import Activation

_BLOCK = tl.constexpr(FP8_BLOCK)
_LARGEST, _LEAST_SCALE = tl.constexpr(FP8_MAX), tl.constexpr(LEAST_SCALE)
_BLOCKS_AT_ONCE = 16  # with fewer, starting the programs takes longer than their work
_UNSWIZZLED = [0]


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
    WIDTH: tl.constexpr,
):
    wait_for_earlier()
    places = tl.arange(0, ROWS * BLOCKS)[:, None]
    row = tl.program_id(0).to(tl.int64) * ROWS + places // BLOCKS
    block = tl.program_id(1) * BLOCKS + places % BLOCKS
    columns = block * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (columns < K)
    exact = tl.load(x + row * X_STRIDE + columns, inside, 0.0).to(tl.float32)
    scale = _scale_of(exact, 1)
    tl.store(values + row * K + columns, exact / scale, inside)
    at = row * row_stride + block * block_stride
    tl.store(scales + at, scale, (row < rows) & (block * WIDTH < K))


def quantize_rows(values: Tensor, scales: Tensor, x: Tensor) -> None:
    """With one scale for a row, its block is the whole row."""
    rows, blocks = scales.shape
    width = FP8_BLOCK if blocks > 1 else max(triton.next_power_of_2(x.shape[1]), FP8_BLOCK)
    across = min(triton.next_power_of_2(blocks), _BLOCKS_AT_ONCE)
    down = max(_BLOCKS_AT_ONCE * FP8_BLOCK // (across * width), 1)
    _quantize[(triton.cdiv(rows, down), triton.cdiv(blocks, across))](
        *(values, x, scales, rows, *scales.stride(), x.stride(0), x.shape[1], down, across, width),
        num_warps=min(max(width // 1024, 4), 16),
    )


def _quantized(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the inputs as `_multiply` takes them on this card."""
    if not cards.has_fp8(x.device):
        return x.contiguous(), None
    values, scales = room_for_fp8(len(x), x)
    quantize_rows(values, scales, x)
    return values, scales


@overlapping
@triton.jit(do_not_specialize=["tokens"])
def _quantize_pairs(
    values,
    scales,
    x,
    members,
    counts,
    tokens,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
):
    wait_for_earlier()
    block = tl.program_id(1)
    columns = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    for tile in range(tl.program_id(0), count_tiles(counts, EXPERTS, ROWS), tl.num_programs(0)):
        _, pairs, real = grouped_tile(tile, members, counts, tokens, EXPERTS, ROWS)
        pairs, inside = pairs.to(tl.int64)[:, None], real[:, None] & (columns < K)
        exact = tl.load(x + pairs * K + columns, inside, 0.0).to(tl.float32)
        scale = _scale_of(exact, 1)
        tl.store(values + pairs * K + columns, exact / scale, inside)
        tl.store(scales + pairs * tl.num_programs(1) + block, scale, real[:, None])


def _quantized_pairs(
    x: Tensor, members: Tensor, counts: Tensor, spread: int
) -> tuple[Tensor, Tensor]:
    """Quantise only the rows of pairs that have an expert here."""
    (values, scales), (experts, tokens) = room_for_fp8(len(x), x), members.shape
    grid = row_tiles_to_launch(len(x), experts, _BLOCKS_AT_ONCE, spread), scales.shape[1]
    _quantize_pairs[grid](
        values, scales, x, members, counts, tokens, experts, x.shape[1], _BLOCKS_AT_ONCE
    )
    return values, scales


def _quantized_by_column(x: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
    """Return the inputs with the scales of one block of all their rows adjacent."""
    values = x.new_empty(x.shape, dtype=FP8)
    scales = x.new_empty((blocks, len(x)), dtype=torch.float32).T
    quantize_rows(values, scales, x)
    return values, scales


@triton.jit
def _add_block(sums, x, x_scales, weights, scales, TRANSPOSED: tl.constexpr):
    """Add a block's product. Either scale may be missing."""
    weights = widened(weights, x.dtype)
    left, right = (weights, tl.trans(x)) if TRANSPOSED else (x, tl.trans(weights))
    if x_scales is None and scales is None:
        return tl.dot(left, right, sums, input_precision="ieee")
    else:
        factors = scales if x_scales is None else x_scales if scales is None else x_scales * scales
        return sums + tl.dot(left, right, input_precision="ieee") * factors


@triton.jit
def _multiply_tile(
    program,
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
    FORM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOPS: tl.constexpr,
):
    """Run a tile of a linear layer, or with `members`, of either product of `experts._project`.

    With `quantized`, the result goes there and `out` only gives its type. `tiles`, if given,
    describes the matrices to Hopper's tensor memory accelerator.
    """
    # The tile's axes. Hopper's FP8 instructions need 64 along the first, and 8 along the other.
    ROWS: tl.constexpr = 1 if BLOCK_M < 64 else 0
    COLUMNS: tl.constexpr = 1 - ROWS
    FIRST: tl.constexpr = members is not None and pair_weights is None
    HEIGHT: tl.constexpr = FORM.height
    K: tl.constexpr = FORM.depth
    GATED: tl.constexpr = HEIGHT > N
    BLOCKS: tl.constexpr = (K + _BLOCK - 1) // _BLOCK
    GROUP: tl.constexpr = 1 if FORM.by_row else FORM.group
    ACROSS: tl.constexpr = 1 if FORM.by_row else BLOCKS  # the scales of a row
    COLUMN_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile, first_column = program // COLUMN_TILES, program % COLUMN_TILES * BLOCK_N
    if members is None:
        rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        real = rows < tokens
        rows, top = tl.where(real, rows, 0), first_column
    else:
        expert, rows, real = grouped_tile(tile, members, counts, tokens, EXPERTS, BLOCK_M)
        if not LOOPS:  # noqa: SIM102
            if expert < 0:
                return
        matrices += expert.to(tl.int64) * (HEIGHT * K)
        top = expert * HEIGHT + first_column
        scales += expert * ((HEIGHT + GROUP - 1) // GROUP * ACROSS)
        if bias is not None:
            bias += expert * HEIGHT

    columns, depth = first_column + tl.arange(0, BLOCK_N), tl.arange(0, _BLOCK)[None, :]
    sources = (rows // TOP_K if FIRST else rows).to(tl.int64)
    x += sources[:, None] * K + depth
    matrices += (columns % N).to(tl.int64 if HEIGHT * K >= 2**31 else tl.int32)[:, None] * K + depth
    if GROUP % BLOCK_N == 0:  # one scale covers the tile
        scales += first_column // GROUP * ACROSS
    else:
        scales += tl.expand_dims(columns % N, ROWS) // GROUP * ACROSS
    up_scales = scales + N // GROUP * ACROSS
    first = tl.zeros((BLOCK_N if ROWS else BLOCK_M, BLOCK_M if ROWS else BLOCK_N), tl.float32)
    second = tl.zeros_like(first)
    for block in range(BLOCKS):
        start = block * _BLOCK
        inside = depth < (_BLOCK if BLOCKS * _BLOCK == K else K - start)
        a = tl.load(x + start, inside, 0.0)
        a_scales = None
        if x_scales is not None:
            a_scales = tl.expand_dims(tl.load(x_scales + sources * BLOCKS + block), COLUMNS)
        b = tl.load(matrices + start, inside, 0.0) if tiles is None else tiles.load([top, start])
        b_scales = None if FORM.by_row else tl.load(scales + block)
        if GATED:
            if tiles is None:
                up = tl.load(matrices + N * K + start, inside, 0.0)
            else:
                up = tiles.load([top + N, start])
            factors = None if FORM.by_row else tl.load(up_scales + block)
            second = _add_block(second, a, a_scales, up, factors, ROWS)
        first = _add_block(first, a, a_scales, b, b_scales, ROWS)
    if FORM.by_row:
        first *= tl.load(scales)
        if GATED:
            second *= tl.load(up_scales)
    rows, real = tl.expand_dims(rows, COLUMNS), tl.expand_dims(real, COLUMNS)
    columns = tl.expand_dims(columns, ROWS)
    if bias is not None:
        first += tl.load(bias + columns % N)
        if GATED:
            second += tl.load(bias + N + columns % N)
    if FIRST and ACTIVATION is not None:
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
    FORM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOPS: tl.constexpr,
):
    wait_for_earlier()
    if LOOPS:
        programs = count_tiles(counts, EXPERTS, BLOCK_M) * ((N + BLOCK_N - 1) // BLOCK_N)
        for program in range(tl.program_id(0), programs, tl.num_programs(0)):
            _multiply_tile(
                program, out, quantized, x, x_scales, matrices, tiles, scales, bias, pair_weights,
                members, counts, tokens, ACTIVATION, OUT_STRIDE, EXPERTS, TOP_K, N, FORM, BLOCK_M,
                BLOCK_N, LOOPS,
            )  # fmt: skip
    else:
        _multiply_tile(
            tl.program_id(0), out, quantized, x, x_scales, matrices, tiles, scales, bias,
            pair_weights, members, counts, tokens, ACTIVATION, OUT_STRIDE, EXPERTS, TOP_K, N, FORM,
            BLOCK_M, BLOCK_N, LOOPS,
        )  # fmt: skip


def _multiply_in_cublas(out: Tensor, x: Tensor, weight: Fp8Matrix, bias: Tensor | None) -> None:
    blocks = weight.scales.shape[1]
    (values, x_scales), matrix = _quantized_by_column(x, blocks), weight.values.T
    if blocks == 1:
        x_scales = x_scales.T.view(-1, 1)
        torch._scaled_mm(
            values, matrix, x_scales, weight.scales.T, bias, out_dtype=x.dtype, out=out
        )
        return
    scales = F.pad(weight.scales, (0, -blocks % 4)) if blocks % 4 else weight.scales
    torch._scaled_mm_v2(
        *(values, matrix, [x_scales], [F.ScalingType.BlockWise1x128.value], _UNSWIZZLED),
        *([scales.T], [F.ScalingType.BlockWise128x128.value], _UNSWIZZLED, None, x.dtype),
        out=out,
    )
    if bias is not None:
        out += bias


def _described(values: Tensor, tiling: TileSizes) -> TensorDescriptor | None:
    if not loads_by_descriptor(tiling, values):
        return None
    return TensorDescriptor.from_tensor(values.flatten(0, -2), [tiling.columns, FP8_BLOCK])


def fp8_linear(
    out: Tensor,
    x: Tensor,
    weight: Fp8Matrix,
    bias: Tensor | None,
    activation: Activation | None = None,
) -> None:
    (tokens, width), (values, scales, form) = out.shape, parts(weight)
    if multiplies_as_vectors(tokens, values):
        vectors.linear(out, x, weight, bias, activation)
    elif tiles := choose_stream_tiling(out, x, values):
        inputs = _quantized_by_column(x, triton.cdiv(form.depth, FP8_BLOCK))
        streamed.multiply(out, *inputs, weight, bias, activation, tiles)
    elif tokens % 4 and not form.by_row and cublas_suits_fp8(out, weight):
        # It takes rows four at a time. The rest keep the activation, as in warm-up's small steps.
        for rows in (slice(tokens // 4 * 4), slice(tokens // 4 * 4, None)):
            fp8_linear(out[rows], x[rows], weight, bias, activation)
    elif activation:
        fp8_linear(product := x.new_empty((tokens, form.height)), x, weight, bias)
        dense.activate(out, product, activation)
    elif cublas_suits_fp8(out, weight):
        _multiply_in_cublas(out, x, weight, bias)
    else:
        tiling = choose_fp8_tiling(tokens, x.device)
        _multiply[(triton.cdiv(tokens, tiling.rows) * triton.cdiv(width, tiling.columns),)](
            *(out, None, *_quantized(x), values, _described(values, tiling), scales, bias),
            *(None, None, None, tokens, None, out.stride(0), 1, 1, width, form),
            *(tiling.rows, tiling.columns, False),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def _launch(
    out: Tensor,
    source: tuple[Tensor, Tensor | None],
    stack: Fp8Matrix,
    bias: Tensor | None,
    routing: tuple[Tensor | None, tuple[Tensor, Tensor], int],
    tiling: TileSizes,
    activation: Activation | None = None,
    quantized: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Run a grouped product. `routing` has the pairs' weights, their groups and the spread."""
    (shares, groups, spread), (values, scales, form) = routing, parts(stack)
    (pairs, width), (experts, tokens) = (quantized[0] if quantized else out).shape, groups[0].shape
    row_tiles = row_tiles_to_launch(pairs, experts, tiling.rows, spread)
    _multiply[(row_tiles * triton.cdiv(width, tiling.columns),)](
        *(out, quantized, *source, values, _described(values, tiling), scales, bias, shares),
        *(*groups, tokens, activation, width, experts, pairs // tokens, width, form),
        *(tiling.rows, tiling.columns, spread > 1),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def project_pairs(
    out: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    shares: Tensor | None,
    stack: Fp8Matrix,
    bias: Tensor | None,
    spread: int,
) -> None:
    experts = len(stack.values)
    _, tiling = choose_tilings(len(out) / spread / experts, stack.values)
    routing = shares, group_pairs(expert_ids, experts), spread
    _launch(out, _quantized(x), stack, bias, routing, tiling)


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
    pairs = tokens * top_k
    pairs_per_expert = pairs / spread / experts
    if x_scales is None and multiplies_pairs_alone(pairs_per_expert):
        vectors.run_experts(out, x, expert_ids, weights, gate_up, down, extras)
        return
    activation, gate_up_bias, down_bias = extras
    assert not (activation.gated and inner % gate_up.group), "up would take the gate's scales"
    groups = group_pairs(expert_ids, experts)

    def project(
        source: tuple[Tensor, Tensor | None],
        matrix: Fp8Matrix,
        shares: Tensor | None,
        tiling: TileSizes,
        quantized: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        width, bias = (inner, gate_up_bias) if shares is None else (hidden, down_bias)
        target = out.new_empty((pairs, width)) if quantized is None else out
        routing = shares, groups, spread
        _launch(target, source, matrix, bias, routing, tiling, activation, quantized)
        return target

    def gate(tiling: TileSizes) -> tuple[Tensor, Tensor | None]:
        source = _quantized(x) if x_scales is None else (x, x_scales)
        if tiling.columns == FP8_BLOCK and source[1] is not None:  # whole blocks to quantise
            gated = room_for_fp8(pairs, down.values[0])
            project(source, gate_up, None, tiling, gated)
            return gated
        exact = project(source, gate_up, None, tiling)
        if spread == 1 or source[1] is None:
            return _quantized(exact)
        return _quantized_pairs(exact, *groups, spread)

    first, second = tilings or choose_tilings(pairs_per_expert, down.values)
    if holds_narrow_inputs(pairs_per_expert, down):
        results = out.new_empty((pairs, hidden))
        narrow_experts.project_down(results, *gate(first), down, down_bias, weights, *groups)
    else:
        results = project(gate(first), down, weights, second)
    sum_pairs(out, results, expert_ids, spread)
