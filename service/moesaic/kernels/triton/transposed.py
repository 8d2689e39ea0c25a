"""What the Gluon kernels share. Their weights come first, so their sums are [rows, tokens]."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moesaic.kernels.triton.activation import activated
from moesaic.kernels.triton.splits import added_up, arrives_last


@gluon.jit
def gate_or_up(rows):
    """Return the result's column for each row of a gated tile, and 1 for the up projection's.

    Gate and up alternate by eights, so that a thread has the same rows of both.
    """
    return rows // 16 * 8 + rows % 8, rows // 8 % 2


@gluon.jit
def activated_rows(sums, ACTIVATION: gl.constexpr):
    """Return [columns, tokens] results."""
    if ACTIVATION is not None:
        up = sums
        if ACTIVATION.gated:
            ROWS: gl.constexpr = sums.shape[0]
            TOKENS: gl.constexpr = sums.shape[1]
            halves = sums.reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1)
            sums, up = gl.split(halves.reshape(ROWS // 2, TOKENS, 2))
        sums = activated(sums, up, ACTIVATION)
    return sums


@gluon.jit
def joined(sums, room, own, first, SPACING: gl.constexpr, counter, count, AT_ONCE: gl.constexpr):
    """Add the sums of the `count` programs that share a tile. Return them, and if it fell to us.

    `room` has places of a tile's size. Ours is `own`, the first program's is `first`, and the
    n-th's after that is n * SPACING.
    """
    ROWS: gl.constexpr = sums.shape[0]
    TOKENS: gl.constexpr = sums.shape[1]
    SIZE: gl.constexpr = ROWS * TOKENS
    # In the order of the threads that hold them, so that a warp moves whole lines.
    flat = sums.reshape(ROWS // 16, 2, 8, TOKENS // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(SIZE)
    LINES: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    flat = gl.convert_layout(flat, LINES, assert_trivial=True)
    room += gl.arange(0, SIZE, LINES)
    last = arrives_last(flat, room + own * SIZE, counter, count)
    if last:
        flat = added_up(room + first * SIZE, room, SPACING * SIZE, count, AT_ONCE)
    total = flat.reshape(TOKENS // 8, ROWS // 16, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5)
    total = gl.convert_layout(total.reshape(ROWS, TOKENS), sums.type.layout, assert_trivial=True)
    return total, last
