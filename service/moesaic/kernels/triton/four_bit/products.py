"""The kernels: which tile a program runs, and what becomes of its sums.

`tensors` are words, scales, zero points, row scales and a bias. The last three may be None.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moesaic.kernels.triton.experts import find_tile
from moesaic.kernels.triton.four_bit.tile import across, down, lines, matrix_rows, multiply
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.transposed import activated_rows, joined

_BAND = gl.constexpr(8)  # tiles of tokens that run together, and share weights in the L2 cache


@gluon.jit
def _tokens(T: gl.constexpr):
    """Number a tile's tokens, in the layout that reads and writes them."""
    return down(T.tokens, lines(T.depth, 8, T.warps))


@gluon.jit
def _depth_of(split, splits, P: gl.constexpr, T: gl.constexpr):
    STEPS: gl.constexpr = (P.depth + T.depth - 1) // T.depth
    return split * STEPS // splits * T.depth, (split + 1) * STEPS // splits * T.depth


@gluon.jit
def _sums(
    x,
    real,
    tensors,
    expert,
    first,
    start,
    end,
    WAITS: gl.constexpr,
    P: gl.constexpr,
    T: gl.constexpr,
):
    """Return a tile of the product, with the bias if it starts the depth."""
    words, scales, zeros, row_scales, bias = tensors
    top = gl.to_tensor(expert).to(gl.int64) * P.height
    matrix = (words + top * P.words, scales + top * (P.depth // P.group))
    if zeros is not None:
        matrix += (zeros + top * (P.depth // P.group),)  # type: ignore[assignment]
    sums = multiply(x, real, matrix, first, start, end, WAITS, P, T)
    LAYOUT: gl.constexpr = sums.type.layout
    rows = top + matrix_rows(first, down(T.rows, LAYOUT), P)
    if row_scales is not None:
        sums *= gl.load(row_scales + rows)
    if bias is not None:
        sums += gl.where(start == 0, gl.load(bias + rows).to(gl.float32), 0.0)
    return sums


@gluon.jit
def _share(sums, shared, tile, own, count):
    """Add up the sums of a tile's `count` programs. Only the last to finish gets them, and True."""
    room, arrivals = shared
    AT_ONCE: gl.constexpr = max(min(8192 // sums.numel, 8), 1)
    return joined(
        sums, room + tile * count * sums.numel, own, 0, 1, arrivals + tile, count, AT_ONCE
    )


@gluon.jit
def _store(out, real, sums, first, ACTIVATION: gl.constexpr, P: gl.constexpr):
    """Write a tile. `out` points to each token's row."""
    results = activated_rows(sums, ACTIVATION).to(out.dtype.element_ty).permute(1, 0)
    WIDTH: gl.constexpr = results.shape[1]
    LAYOUT: gl.constexpr = out.type.layout
    STAGED: gl.constexpr = gl.NVMMASharedLayout(min(2 * WIDTH, 128), 16)
    results = gl.allocate_shared_memory(results.dtype, results.shape, STAGED, results).load(LAYOUT)
    columns = first + across(WIDTH, LAYOUT)
    gl.store(out + columns, results, real & (columns // 8 * 8 < P.columns))


@overlapping
@gluon.jit(do_not_specialize=["tokens", "splits"])
def linear(
    out,
    x,
    tensors,
    shared,
    tokens,
    splits,
    OUT_STRIDE: gl.constexpr,
    X_STRIDE: gl.constexpr,
    ACTIVATION: gl.constexpr,
    P: gl.constexpr,
    T: gl.constexpr,
):
    """Run a tile of a linear layer, or one of `splits` parts of its depth."""
    COLUMN_TILES: gl.constexpr = (P.height + T.rows - 1) // T.rows
    tile, split = gl.program_id(0) // splits, gl.program_id(0) % splits
    band, within = tile // (_BAND * COLUMN_TILES) * _BAND, tile % (_BAND * COLUMN_TILES)
    height = gl.minimum(gl.cdiv(tokens, T.tokens) - band, _BAND)
    first = within // height * (T.rows // (1 + P.gated))
    rows = ((band + within % height) * T.tokens + _tokens(T)).to(gl.int64)
    start, end = _depth_of(split, splits, P, T)
    sums = _sums(x + rows * X_STRIDE, rows < tokens, tensors, 0, first, start, end, True, P, T)
    last = splits == 1
    if splits > 1:
        sums, last = _share(sums, shared, tile, split, splits)
    if last:
        _store(out + rows * OUT_STRIDE, rows < tokens, sums, first, ACTIVATION, P)


@gluon.jit
def _project_pairs(
    out,
    x,
    tensors,
    pair_weights,
    found,
    first,
    TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    P: gl.constexpr,
    T: gl.constexpr,
):
    expert, members, count = found
    real = _tokens(T) < count
    pairs = gl.load(members + _tokens(T), real, 0)
    x += (pairs // TOP_K if pair_weights is None else pairs).to(gl.int64) * P.depth
    if pair_weights is not None:
        shares = gl.load(pair_weights + pairs, real)
    start = gl.minimum(expert, 0)  # Triton 3.6 fails on a loop that it knows to run once
    sums = _sums(x, real, tensors, expert, first, start, P.depth, False, P, T)
    if pair_weights is not None:
        sums *= gl.convert_layout(shares.permute(1, 0), sums.type.layout)
    _store(out + pairs.to(gl.int64) * P.columns, real, sums, first, ACTIVATION, P)


@gluon.jit
def _project_tile(
    out,
    x,
    tensors,
    pair_weights,
    found,
    column,
    NARROW: gl.constexpr,
    TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    P: gl.constexpr,
    T: gl.constexpr,
):
    first = column * (T.rows // (1 + P.gated))
    if NARROW is not None and found[2] <= NARROW.tokens:
        _project_pairs(out, x, tensors, pair_weights, found, first, TOP_K, ACTIVATION, P, NARROW)
    else:
        _project_pairs(out, x, tensors, pair_weights, found, first, TOP_K, ACTIVATION, P, T)


@overlapping
@gluon.jit(do_not_specialize=["capacity"])
def grouped(
    out,
    x,
    tensors,
    pair_weights,
    members,
    counts,
    capacity,
    EXPERTS: gl.constexpr,
    NARROW: gl.constexpr,
    TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    P: gl.constexpr,
    T: gl.constexpr,
    LOOPS: gl.constexpr,
):
    """Run a tile of the experts' first product, or with `pair_weights`, of their second.

    An expert's last pairs take the tiles NARROW, if there are such and they fit.
    """
    wait_for_earlier()
    COLUMN_TILES: gl.constexpr = (P.height + T.rows - 1) // T.rows
    PADDED: gl.constexpr = max(triton.next_power_of_2(EXPERTS), 32)
    IN_EACH_WARP: gl.constexpr = gl.BlockedLayout([PADDED // 32], [32], [T.warps], [0])
    experts = gl.arange(0, PADDED, IN_EACH_WARP)
    if LOOPS:
        tiles = gl.sum((gl.load(counts + experts, experts < EXPERTS, 0) + T.tokens - 1) // T.tokens)
        for program in range(gl.program_id(0), tiles * COLUMN_TILES, gl.num_programs(0)):
            expert, place, count = find_tile(
                program // COLUMN_TILES, counts, experts, EXPERTS, T.tokens
            )
            found = (expert, members + expert * capacity + place, count)
            _project_tile(
                out,
                x,
                tensors,
                pair_weights,
                found,
                program % COLUMN_TILES,
                NARROW,
                TOP_K,
                ACTIVATION,
                P,
                T,
            )
            gl.thread_barrier()  # the next tile takes over this one's shared memory
    else:
        tile, column = gl.program_id(0) // COLUMN_TILES, gl.program_id(0) % COLUMN_TILES
        expert, place, count = find_tile(tile, counts, experts, EXPERTS, T.tokens)
        if expert < 0:
            return
        found = (expert, members + expert * capacity + place, count)
        _project_tile(out, x, tensors, pair_weights, found, column, NARROW, TOP_K, ACTIVATION, P, T)


@overlapping
@gluon.jit(do_not_specialize=["splits"])
def paired(
    out,
    x,
    tensors,
    shared,
    pair_weights,
    expert_ids,
    splits,
    SHARES_READS: gl.constexpr,
    TOP_K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    P: gl.constexpr,
    T: gl.constexpr,
):
    """As `grouped`, for one pair. In the second product, a token's pairs are added up too."""
    FIRST: gl.constexpr = pair_weights is None
    if FIRST:
        wait_for_earlier(HOLD_NEXT=True)
    COLUMN_TILES: gl.constexpr = (P.height + T.rows - 1) // T.rows
    sharers = splits if FIRST else splits * TOP_K
    tile, own = gl.program_id(0) // sharers, gl.program_id(0) % sharers
    row, column = tile // COLUMN_TILES, tile % COLUMN_TILES
    if SHARES_READS:
        rows = gl.num_programs(0) // (sharers * COLUMN_TILES)
        row, column = tile % rows, tile // rows
    first = column * (T.rows // (1 + P.gated))
    pair = row if FIRST else row * TOP_K + own // splits
    # The first product held the second back until this was written. L1 may not know that yet.
    expert = gl.load(expert_ids + pair, cache_modifier=".cg")
    start, end = _depth_of(own % splits, splits, P, T)
    end, token = gl.where(expert < 0, start, end), _tokens(T)
    x += ((pair // TOP_K if FIRST else pair) + token) * P.depth
    sums = _sums(x, token == 0, tensors, gl.maximum(expert, 0), first, start, end, not FIRST, P, T)
    if not FIRST:
        sums *= gl.load(pair_weights + pair, expert >= 0, 0.0)
    last = sharers == 1
    if sharers > 1:
        sums, last = _share(sums, shared, tile, own, sharers)
    if last:
        _store(out + (row + token) * P.columns, token == 0, sums, first, ACTIVATION, P)
