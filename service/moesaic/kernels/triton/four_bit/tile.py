"""One tile of a product. Its operands pass through shared memory, several steps ahead.

Weights are decoded in registers, so they are the tensor cores' first operand, and a tile's sums are
[rows of the matrix, tokens]. P is a `Problem`, and T its `Tiles`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from moesaic.kernels.triton.four_bit.decoder import decode, true_size
from moesaic.kernels.triton.overlap import wait_for_earlier
from moesaic.kernels.triton.transposed import gate_or_up

_copy = async_copy.async_copy_global_to_shared


@gluon.constexpr_function
def lines(width, run, warps):
    """Return a layout for lines of `width`, of which a thread moves `run` elements at once."""
    lanes = min(width // run, 32)
    return gl.BlockedLayout([1, run], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.constexpr_function
def _sums_layout(tiles):
    if tiles.hopper:
        return gl.NVMMADistributedLayout([3, 0], [tiles.warps, 1], [16, tiles.tokens, 16])
    return gl.NVMMADistributedLayout([2, 0], [tiles.warps, 1], [16, 8])


@gluon.jit
def down(SIZE: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, SIZE, gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def across(SIZE: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def matrix_rows(first, row, P: gl.constexpr):
    """Return where a tile's rows are in the matrix, from the output's column `first` on."""
    if P.gated:
        column, up = gate_or_up(row)
        return (first + column) % P.columns + up * P.columns
    else:
        return (first + row) % P.columns


@gluon.jit
def _room_for_groups(table, P: gl.constexpr, T: gl.constexpr):
    SHAPE: gl.constexpr = [T.stages, max(T.depth // P.group, 1), T.rows]
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return gl.allocate_shared_memory(table.dtype.element_ty, SHAPE, PLAIN)


@gluon.jit
def _copy_groups(room, table, first, start, P: gl.constexpr, T: gl.constexpr):
    """Ask for a step's scales or zero points, eight bytes at a time."""
    LAYOUT: gl.constexpr = lines(T.rows, 64 // table.dtype.element_ty.primitive_bitwidth, T.warps)
    GROUPS: gl.constexpr = room.shape[0]
    group = down(GROUPS, LAYOUT)
    if P.group == 16:  # the first halves of all blocks, then their second
        group = group % (GROUPS // 2) * 2 + group // (GROUPS // 2)
    at = (start // P.group + group) * P.height + matrix_rows(first, across(T.rows, LAYOUT), P)
    inside = start + group * P.group < P.depth if P.depth % T.depth else None
    _copy(room, gl.max_contiguous(gl.multiple_of(table + at, [8, 8]), [1, 8]), inside)


@gluon.jit
def _read_groups(room, START: gl.constexpr, words, P: gl.constexpr):
    """Return the scales or zero points of the first halves of these words' blocks, and the rest."""
    COUNT: gl.constexpr = words.shape[1]
    LAYOUT: gl.constexpr = gl.SliceLayout(2, words.type.layout)
    FIRST: gl.constexpr = START // max(P.group, 32)
    first = room.slice(FIRST, COUNT).permute((1, 0)).load(LAYOUT)[:, :, None]
    second = first
    if P.group == 16:
        later = room.slice(room.shape[0] // 2 + FIRST, COUNT)
        second = later.permute((1, 0)).load(LAYOUT)[:, :, None]
    return first, second


@gluon.jit
def _copy_weights(rooms, stage, matrix, first, start, P: gl.constexpr, T: gl.constexpr):
    LAYOUT: gl.constexpr = lines(T.depth // 8, 4, T.warps)
    word = across(T.depth // 8, LAYOUT)
    words = matrix[0] + (matrix_rows(first, down(T.rows, LAYOUT), P) * P.words + word)
    inside = start + word // 4 * 32 < P.depth if P.depth % T.depth else None
    _copy(rooms[0].index(stage), words + start // 32 * 4, inside)
    for table in gl.static_range(1, len(matrix)):
        _copy_groups(rooms[table].index(stage), matrix[table], first, start, P, T)


@gluon.jit
def _copy_inputs(room, x, real, start, P: gl.constexpr, T: gl.constexpr):
    column = across(T.depth, lines(T.depth, 8, T.warps))
    if P.depth % T.depth:
        real &= start + column // 8 * 8 < P.depth
    _copy(room, x + column + start // 32 * 32, real)


@gluon.jit
def _weights(
    rooms, stage, START: gl.constexpr, DTYPE: gl.constexpr, P: gl.constexpr, T: gl.constexpr
):
    """Decode a part of a step."""
    SUMS: gl.constexpr = _sums_layout(T)
    PART: gl.constexpr = T.depth // T.parts
    GROUPS: gl.constexpr = max(PART // max(P.group, 32), 1)
    words = rooms[0].index(stage).slice(START // 8, PART // 8, 1)
    words = words.load(gl.DotOperandLayout(0, SUMS, 1)).reshape(T.rows, GROUPS, PART // 8 // GROUPS)
    scales, zeros = _read_groups(rooms[1].index(stage), START, words, P), (8, 8)
    if not P.symmetric:
        zeros = _read_groups(rooms[2].index(stage), START, words, P)
    weights = decode(words, scales, zeros, DTYPE, P).reshape(T.rows, PART)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)


@gluon.jit
def multiply(
    x, real, matrix, first, start, end, WAITS: gl.constexpr, P: gl.constexpr, T: gl.constexpr
):
    """Return the sums over the depth from `start` to `end`.

    `x` points to each token's row, and `matrix` to words, scales and any zero points.
    With WAITS, this waits for earlier kernels once the first weights are on their way.
    """
    DTYPE: gl.constexpr = x.dtype.element_ty
    SUMS: gl.constexpr = _sums_layout(T)
    PARTS: gl.constexpr = T.parts
    PART: gl.constexpr = T.depth // PARTS
    AHEAD: gl.constexpr = T.stages if T.drains else T.stages - 1
    WORDS: gl.constexpr = T.depth // 8
    SWIZZLE: gl.constexpr = gl.SwizzledSharedLayout(
        4, max(32 // WORDS, 1), min(WORDS // 4, 8), [1, 0]
    )
    inputs = gl.allocate_shared_memory(
        DTYPE, [T.stages, T.tokens, T.depth], gl.NVMMASharedLayout(128, 16)
    )
    rooms = (gl.allocate_shared_memory(gl.int32, [T.stages, T.rows, WORDS], SWIZZLE),)
    for table in gl.static_range(1, len(matrix)):
        rooms += (_room_for_groups(matrix[table], P, T),)  # type: ignore[assignment]

    for stage in gl.static_range(AHEAD):
        if start + stage * T.depth < end:
            _copy_weights(rooms, stage, matrix, first, start + stage * T.depth, P, T)
    if WAITS:
        wait_for_earlier()
    for stage in gl.static_range(AHEAD):
        if start + stage * T.depth < end:
            _copy_inputs(inputs.index(stage), x, real, start + stage * T.depth, P, T)
        async_copy.commit_group()

    sums = gl.full((T.rows, T.tokens), 0, gl.float32, SUMS)
    read, written = gl.to_tensor(0), gl.to_tensor(AHEAD % T.stages)
    if not T.drains:
        gl.assume(start < end)  # or ptxas sees the zeros reach the last wait, and overlaps nothing
    for step in range(start, end, T.depth):
        async_copy.wait_group(AHEAD - 1)
        for part in gl.static_range(PARTS):
            weights = _weights(rooms, read, part * PART, DTYPE, P, T)
            tokens = inputs.index(read).slice(part * PART, PART, 1).permute((1, 0))
            if T.hopper:
                running = hopper.warpgroup_mma(weights, tokens, sums, is_async=True)
                sums = hopper.warpgroup_mma_wait(
                    0 if T.drains and part == PARTS - 1 else 1, (running,)
                )
            else:
                sums = mma_v2(weights, tokens.load(gl.DotOperandLayout(1, SUMS, 2)), sums)
            if part == (PARTS - 1 if T.drains else 0):
                gl.thread_barrier()  # now no warp reads the stage `written`
                later = step + AHEAD * T.depth
                if later < end:
                    _copy_weights(rooms, written, matrix, first, later, P, T)
                    _copy_inputs(inputs.index(written), x, real, later, P, T)
                async_copy.commit_group()
        read = gl.where(read + 1 < T.stages, read + 1, 0)
        written = gl.where(written + 1 < T.stages, written + 1, 0)
    if not T.drains:
        sums = hopper.warpgroup_mma_wait(0, (sums,))
    inputs._keep_alive()  # or the epilogue might reuse it under the last product
    return true_size(sums, DTYPE)
