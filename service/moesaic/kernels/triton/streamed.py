"""Dense products of up to a few hundred tokens on Hopper, where reading the weights is the work.

A tile's depth is walked in steps. The steps of all tiles are numbered in turn, and each program
takes an equal run of them (stream-K), so any shape keeps the memory busy. A ring of stages in
shared memory has one warp to fill in each of its four parts, and four more warps multiply.
The weights are the tensor cores' left operand, which must have 64 rows.

It is written in Gluon, since Triton's pipeline cannot ask for weights before it waits for their
inputs. Sizes are not compiled in, so all of a model's matrices share a few variants.
"""

# ruff: noqa: RUF005 (Gluon has no starred expressions)
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moesaic.kernels.inputs import Fp8Matrix
from moesaic.kernels.triton.few_tiles import StreamTiles, choose_run
from moesaic.kernels.triton.overlap import overlapping
from moesaic.kernels.triton.splits import arrivals
from moesaic.kernels.triton.transposed import activated_rows, gate_or_up, joined
from moesaic.kernels.triton.weights import parts
from moesaic.models.spec import Activation

_BLOCK_BYTES = 128  # of a row: the width of shared memory's swizzle, and of a block of FP8
_ONE_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
# The next kernel starts this many steps before the last is asked for. Its first reads then use the
# memory while this one finishes, where earlier they would only have slowed it.
_LEAD = gl.constexpr(5)


class _Ring(NamedTuple):
    """Shared memory. A stage has an entry in the barriers, and one for each block in the rest."""

    ready: Any
    free: Any
    weights: Any
    x: Any
    scales: Any
    x_scales: Any


class _Work(NamedTuple):
    tokens: Any
    width: Any  # of the result
    blocks: Any  # of a row
    row_tiles: Any
    steps: Any  # of a tile
    begin: Any  # this program's run of steps
    end: Any
    run: Any  # the steps of each program


class _Output(NamedTuple):
    out: Any
    stride: Any
    room: Any  # for the sums of shared tiles
    counters: Any


@gluon.jit
def _tile_at(start, work):
    """Return the tile of rows and that of tokens that begin at a step, and our steps in them."""
    tile = start // work.steps
    first, end = gl.maximum(work.begin - start, 0), gl.minimum(work.end - start, work.steps)
    return tile % work.row_tiles, tile // work.row_tiles, first, end


@gluon.jit
def _next(stage, phase, ring):
    wraps = stage == ring.ready.shape[0] - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps


@gluon.jit
def _matrix_rows(tile, width, GATED: gl.constexpr, ROWS: gl.constexpr, LAYOUT: gl.constexpr):
    rows = gl.arange(0, ROWS, LAYOUT)
    if GATED:
        columns, up = gate_or_up(rows)
        return gl.minimum(tile * (ROWS // 2) + columns, width - 1) + up * width
    else:
        return gl.minimum(tile * ROWS + rows, width - 1)


@gluon.jit
def _read_tiles(ring, source, work, INPUTS: gl.constexpr):
    """Keep the ring's inputs, or its weights, filled."""
    slots = ring.x if INPUTS else ring.weights
    BLOCKS: gl.constexpr = slots.shape[0] // ring.ready.shape[0]
    if INPUTS:
        gdc_wait()
    stage, phase = 0, 1
    for start in range(work.begin - work.begin % work.steps, work.end, work.steps):
        row_tile, token_tile, first, end = _tile_at(start, work)
        top = (token_tile if INPUTS else row_tile) * source.block_shape[0]
        for step in range(first, end):
            if not INPUTS and start + step >= work.end - _LEAD:
                gdc_launch_dependents()
            ready = ring.ready.index(stage)
            mbarrier.wait(ring.free.index(stage), phase)
            mbarrier.expect(ready, BLOCKS * source.block_type.nbytes)
            for block in gl.static_range(BLOCKS):
                column = (step * BLOCKS + block) * source.block_shape[-1]
                corner = [top, 0, 0, column] if len(source.block_shape) > 2 else [top, column]
                slot = slots.index(stage * BLOCKS + block)
                tma.async_copy_global_to_shared(source, corner, ready, slot)
            stage, phase = _next(stage, phase, ring)


@gluon.jit
def _read_scales(ring, scales, group_bits, work, INPUTS: gl.constexpr):
    """Keep the ring's scales of the inputs, or of the weights, filled."""
    if scales is not None:
        slots = ring.x_scales if INPUTS else ring.scales
        BLOCKS: gl.constexpr = slots.shape[0] // ring.ready.shape[0]
        ROWS: gl.constexpr = slots.shape[1]
        if INPUTS:
            gdc_wait()
        stage, phase = 0, 1
        for start in range(work.begin - work.begin % work.steps, work.end, work.steps):
            row_tile, token_tile, first, end = _tile_at(start, work)
            if INPUTS:
                rows = token_tile * ROWS + gl.arange(0, ROWS, _ONE_WARP)
                own, stride = scales + gl.minimum(rows, work.tokens - 1), work.tokens
            else:
                GATED: gl.constexpr = len(ring.weights.shape) > 3
                rows = _matrix_rows(row_tile, work.width, GATED, ROWS, _ONE_WARP)
                own, stride = scales + (rows >> group_bits) * work.blocks, 1
            for step in range(first, end):
                mbarrier.wait(ring.free.index(stage), phase)
                for block in gl.static_range(BLOCKS):
                    at = own + gl.minimum(step * BLOCKS + block, work.blocks - 1) * stride
                    async_copy.async_copy_global_to_shared(slots.index(stage * BLOCKS + block), at)
                async_copy.mbarrier_arrive(ring.ready.index(stage), increment_count=False)
                stage, phase = _next(stage, phase, ring)


@gluon.jit
def _add_step(sums, ring, stage, BY_BLOCK: gl.constexpr, TILES: gl.constexpr):
    BLOCKS: gl.constexpr = TILES.blocks
    FP8: gl.constexpr = ring.x.dtype.is_fp8()
    LAYOUT: gl.constexpr = sums.type.layout
    products = ()  # type: tuple[gl.tensor, ...]
    for block in gl.static_range(BLOCKS):
        left = ring.weights.index(stage * BLOCKS + block)
        right = ring.x.index(stage * BLOCKS + block).permute((1, 0))
        if len(left.shape) > 2:
            left = left.reshape([gl.constexpr(TILES.rows), right.shape[0]])
        if FP8:
            empty = gl.zeros_like(sums)
            products += (hopper.warpgroup_mma(left, right, empty, use_acc=False, is_async=True),)
        else:
            sums = hopper.warpgroup_mma(left, right, sums, is_async=True)
    if FP8:
        for block in gl.static_range(BLOCKS):
            slot, down = stage * BLOCKS + block, 1.0
            across = ring.x_scales.index(slot).load(gl.SliceLayout(0, LAYOUT))[None, :]
            if BY_BLOCK:
                down = ring.scales.index(slot).load(gl.SliceLayout(1, LAYOUT))[:, None]
            product = hopper.warpgroup_mma_wait(BLOCKS - 1 - block, deps=(products[block],))
            sums += product * down * across
        return sums
    else:
        return hopper.warpgroup_mma_wait(0, deps=(sums,))


@gluon.jit
def _joined(sums, output, first, count):
    """A program has room for two tiles: one that an earlier program began, and its last."""
    SIZE: gl.constexpr = sums.shape[0] * sums.shape[1]
    AT_ONCE: gl.constexpr = min(3072 * gl.num_warps() // SIZE, 7)
    own = 2 * (gl.program_id(0) - first) + (gl.program_id(0) == first).to(gl.int32)
    room = output.room + 2 * first * SIZE
    return joined(sums, room, own, 1, 2, output.counters + first, count, AT_ONCE)


@gluon.jit
def _write(output, sums, row_tile, token_tile, work, ACTIVATION: gl.constexpr):
    sums = activated_rows(sums, ACTIVATION)
    TOKENS: gl.constexpr = sums.shape[1]
    COLUMNS: gl.constexpr = sums.shape[0]
    LINES: gl.constexpr = gl.BlockedLayout(
        [8, 1], [COLUMNS // 8, 256 // COLUMNS], [1, gl.num_warps()], [0, 1]
    )
    results = gl.convert_layout(sums.to(output.out.dtype.element_ty), LINES)
    columns = row_tile * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(1, LINES))[:, None]
    rows = token_tile * TOKENS + gl.arange(0, TOKENS, gl.SliceLayout(0, LINES))[None, :]
    inside = (rows < work.tokens) & (columns < work.width)
    gl.store(output.out + rows * output.stride + columns, results, inside)


@gluon.jit
def _multiply(ring, output, row_scales, bias, work, ACTIVATION: gl.constexpr, TILES: gl.constexpr):
    ROWS: gl.constexpr = TILES.rows
    TOKENS: gl.constexpr = TILES.tokens
    GATED: gl.constexpr = len(ring.weights.shape) > 3
    SHAPE: gl.constexpr = [16, TOKENS, ring.x.shape[2] // 4]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], SHAPE)
    stage, phase = 0, 0
    gdc_wait()
    for start in range(work.begin - work.begin % work.steps, work.end, work.steps):
        row_tile, token_tile, first, end = _tile_at(start, work)
        rows = _matrix_rows(row_tile, work.width, GATED, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
        factors = 1.0 if row_scales is None else gl.load(row_scales + rows)
        offsets = 0.0 if bias is None else gl.load(bias + rows)
        opener = start // work.run
        sharers = (start + work.steps - 1) // work.run - opener + 1
        sums = gl.zeros((ROWS, TOKENS), gl.float32, LAYOUT)
        for _step in range(first, end):
            mbarrier.wait(ring.ready.index(stage), phase)
            sums = _add_step(sums, ring, stage, row_scales is None, TILES)
            gl.thread_barrier()
            mbarrier.arrive(ring.free.index(stage))
            stage, phase = _next(stage, phase, ring)
        finished = sharers == 1
        if sharers > 1:
            sums, finished = _joined(sums, output, opener, sharers)
        if finished:
            _write(output, sums * factors + offsets, row_tile, token_tile, work, ACTIVATION)


_SIZES = ["group_bits", "tokens", "blocks", "row_tiles", "steps", "all_steps", "run"]


@overlapping
@gluon.jit(do_not_specialize=_SIZES)
def _stream(
    out,
    x,
    x_scales,
    weights,
    scales,
    row_scales,
    bias,
    room,
    counters,
    stride,
    width,
    group_bits,
    tokens,
    blocks,
    row_tiles,
    steps,
    all_steps,
    run,
    ACTIVATION: gl.constexpr,
    TILES: gl.constexpr,
):
    STAGES: gl.constexpr = TILES.stages
    SLOTS: gl.constexpr = STAGES * TILES.blocks
    ROWS: gl.constexpr = TILES.rows
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    ring = _Ring(
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(weights.dtype, [SLOTS] + weights.block_shape, weights.layout),
        gl.allocate_shared_memory(x.dtype, [SLOTS] + x.block_shape, x.layout),
        gl.allocate_shared_memory(gl.float32, [SLOTS, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [SLOTS, x.block_shape[0]], PLAIN),
    )
    # A warp that reads tiles arrives once. Of one that reads scales, each thread does.
    ARRIVALS: gl.constexpr = 2 + (0 if x_scales is None else 32) + (0 if scales is None else 32)
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.ready.index(stage), count=ARRIVALS)
        mbarrier.init(ring.free.index(stage), count=1)
    hopper.fence_async_shared()
    begin = gl.program_id(0) * run
    end = gl.minimum(begin + run, all_steps)
    work = _Work(tokens, width, blocks, row_tiles, steps, begin, end, run)
    output = _Output(out, stride, room, counters)
    gl.warp_specialize(
        [
            (_multiply, (ring, output, row_scales, bias, work, ACTIVATION, TILES)),
            (_read_tiles, (ring, weights, work, False)),
            (_read_tiles, (ring, x, work, True)),
            (_read_scales, (ring, scales, group_bits, work, False)),
            (_read_scales, (ring, x_scales, group_bits, work, True)),
        ],
        worker_num_warps=[1, 1, 1, 1],
        worker_num_regs=[40, 40, 40, 40],
    )


@cache
def _swizzled(itemsize: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(_BLOCK_BYTES, 8 * itemsize, rank)


def _described(matrix: Tensor, *rows: int) -> TensorDescriptor:
    """The tensor memory accelerator moves these tiles, and pads those at an edge with zeros."""
    size = matrix.element_size()
    block = [*rows, _BLOCK_BYTES // size]
    return TensorDescriptor.from_tensor(matrix, block, _swizzled(size, len(block)))


def multiply(
    out: Tensor,
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor | Fp8Matrix,
    bias: Tensor | None,
    activation: Activation | None,
    tiles: StreamTiles,
) -> None:
    """With FP8 weights `x` is FP8 too, and the scales of one block of all its rows are adjacent."""
    (tokens, width), (values, scales, form) = out.shape, parts(weight)
    if form.height > width:
        by_eights = values.view(2, -1, 8, form.depth).transpose(0, 1)
        weights = _described(by_eights, tiles.rows // 16, 2, 8)
    else:
        weights = _described(values, tiles.rows)
    blocks = -(-form.depth * form.itemsize // _BLOCK_BYTES)
    row_tiles = -(-form.height // tiles.rows)
    count = row_tiles * -(-tokens // tiles.tokens)
    steps, run = choose_run(count, blocks, tiles, out.device)
    programs = -(-count * steps // run)
    room = out.new_empty((2 * programs, tiles.rows, tiles.tokens), dtype=torch.float32)
    _stream[(programs,)](
        *(out, _described(x, tiles.tokens), x_scales, weights),
        *((None, scales) if form.by_row else (scales, None)),
        *(bias, room, arrivals(out.device), out.stride(0), width, form.group.bit_length() - 1),
        *(tokens, blocks, row_tiles, steps, count * steps, run, activation, tiles),
        maxnreg=128,  # which leaves room for the small kernels on either side
    )
