"""The experts as two grouped matrix products.

A pair is one token with one of its chosen experts, numbered `token * top_k + choice`.
"""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.expert_inputs import SWIGLU_ONLY, ExpertExtras
from moesaic.kernels.triton import vectors
from moesaic.kernels.triton.activation import activated
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.tiles import choose_tilings, multiplies_pairs_alone
from moesaic.kernels.tuned_tiles import ExpertTiles, TileSizes
from moesaic.models.spec import Activation

_HEADROOM = 2  # times an even share of the pairs, before a program takes a second tile


@overlapping
@triton.jit(do_not_specialize=["num_tokens"])
def _group(members, counts, expert_ids, num_tokens, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """List one expert's pairs. No token has two of them."""
    wait_for_earlier()
    expert, choices = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    count = 0
    for start in range(0, num_tokens, BLOCK):
        tokens = start + tl.arange(0, BLOCK)[:, None]
        pairs = tokens * TOP_K + choices
        ids = tl.load(expert_ids + pairs, (tokens < num_tokens) & (choices < TOP_K), -1)
        mine = tl.max(tl.where(ids == expert, pairs, -1), 1)
        ones = (mine >= 0).to(tl.int32)
        tl.store(members + expert * num_tokens + count + tl.cumsum(ones, 0) - 1, mine, mine >= 0)
        count += tl.sum(ones)
    tl.store(counts + expert, count)


def group_pairs(expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return each expert's pairs, in a row as long as there are tokens, and how many it has."""
    tokens, top_k = expert_ids.shape
    members, counts = expert_ids.new_empty((experts, tokens)), expert_ids.new_empty(experts)
    block = 128 if tokens <= 256 else 2048
    _group[(experts,)](members, counts, expert_ids, tokens, top_k, block, num_warps=8)
    return members, counts


def most_row_tiles(pairs: int, experts: int, rows: int) -> int:
    """Return a bound on the tiles of rows, since each expert's last may be part empty."""
    return min(pairs, pairs // rows + experts)


def row_tiles_to_launch(pairs: int, experts: int, rows: int, spread: int) -> int:
    """Return how many tiles of rows get programs. With a spread they loop, so any number will do.

    A rank of a large group has room for far more pairs than it receives. Even programs that find
    no tile must take turns for a processor's shared memory.
    """
    return most_row_tiles(min(pairs, -(-pairs * _HEADROOM // spread)), experts, rows)


@triton.jit
def count_tiles(counts, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    return tl.sum(tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), BLOCK_M))


@triton.jit
def grouped_tile(tile, members, counts, capacity, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """Return the expert of a tile of rows (-1 past the last), its pairs, and which are real."""
    experts, rows = tl.arange(0, triton.next_power_of_2(EXPERTS)), tl.arange(0, BLOCK_M)
    expert, place, count = find_tile(tile, counts, experts, EXPERTS, BLOCK_M)
    pairs = tl.load(members + expert * capacity + place + rows, rows < count, 0)
    return expert, pairs, rows < count


@triton.jit
def find_tile(tile, counts, experts, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """Return a tile's expert, the place of its first pair, and the expert's pairs from there on."""
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(sizes, BLOCK_M)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    place = (tile - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_M
    count = tl.sum(tl.where(experts == expert, sizes, 0)) - place
    return tl.where(expert < EXPERTS, expert, -1), place, count


@triton.jit
def _project_tile(
    program,
    out,
    x,
    matrices,
    bias,
    pair_weights,
    members,
    counts,
    capacity,
    ACTIVATION: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LOOPS: tl.constexpr,
):
    """Run a tile of the gate and up product, or with `pair_weights`, of the down product."""
    FIRST: tl.constexpr = pair_weights is None
    ACTIVATES: tl.constexpr = FIRST and ACTIVATION is not None
    GATED: tl.constexpr = ACTIVATES and ACTIVATION.gated
    HEIGHT: tl.constexpr = 2 * N if GATED else N
    COLUMN_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile = program // COLUMN_TILES
    expert, pairs, real = grouped_tile(tile, members, counts, capacity, EXPERTS, BLOCK_M)
    if not LOOPS:  # noqa: SIM102
        if expert < 0:
            return

    columns = program % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    left = x + (pairs // TOP_K if FIRST else pairs).to(tl.int64)[:, None] * K + depth[None, :]
    right = matrices + expert.to(tl.int64) * (HEIGHT * K)
    right += (columns % N)[None, :] * K + depth[:, None]
    first = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    second = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        inside = depth < (BLOCK_K if K % BLOCK_K == 0 else K - start)
        a = tl.load(left + start, real[:, None] & inside[None, :], 0.0)
        b = tl.load(right + start, inside[:, None], 0.0)
        first = tl.dot(a, b, first, input_precision="ieee")
        if GATED:
            b = tl.load(right + N * K + start, inside[:, None], 0.0)
            second = tl.dot(a, b, second, input_precision="ieee")
    if bias is not None:
        bias += expert * HEIGHT + (columns % N)[None, :]
        first += tl.load(bias)
        if GATED:
            second += tl.load(bias + N)
    result = first
    if ACTIVATES:
        result = activated(first, second, ACTIVATION)
    if not FIRST:
        result *= tl.load(pair_weights + pairs, real, 0.0)[:, None]
    at = pairs.to(tl.int64)[:, None] * N + columns[None, :]
    tl.store(out + at, result, real[:, None] & (columns < N)[None, :])


@overlapping
@triton.jit(do_not_specialize=["capacity"])
def _project(
    out,
    x,
    matrices,
    bias,
    pair_weights,
    members,
    counts,
    capacity,
    ACTIVATION: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LOOPS: tl.constexpr,
):
    wait_for_earlier()
    if LOOPS:
        programs = count_tiles(counts, EXPERTS, BLOCK_M) * ((N + BLOCK_N - 1) // BLOCK_N)
        for program in range(tl.program_id(0), programs, tl.num_programs(0)):
            _project_tile(
                program, out, x, matrices, bias, pair_weights, members, counts, capacity,
                ACTIVATION, EXPERTS, TOP_K, N, K, BLOCK_M, BLOCK_N, BLOCK_K, LOOPS,
            )  # fmt: skip
    else:
        _project_tile(
            tl.program_id(0), out, x, matrices, bias, pair_weights, members, counts, capacity,
            ACTIVATION, EXPERTS, TOP_K, N, K, BLOCK_M, BLOCK_N, BLOCK_K, LOOPS,
        )  # fmt: skip


@overlapping
@triton.jit
def _sum_pairs(
    out,
    results,
    expert_ids,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    SKIPS: tl.constexpr,
):
    wait_for_earlier()
    token = tl.program_id(0).to(tl.int64)
    if SKIPS:
        choices = tl.arange(0, triton.next_power_of_2(TOP_K))
        if tl.max(tl.load(expert_ids + token * TOP_K + choices, choices < TOP_K, -1)) < 0:
            return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        computed = columns < tl.where(tl.load(expert_ids + pair) >= 0, N, 0)
        total += tl.load(results + pair * N + columns, computed, 0.0).to(tl.float32)
    tl.store(out + token * N + columns, total, columns < N)


def sum_pairs(out: Tensor, results: Tensor, expert_ids: Tensor, spread: int) -> None:
    """With a spread, most rows have no pair. They get few programs, and are not written."""
    (tokens, hidden), top_k = out.shape, expert_ids.shape[1]
    block = 1024 if spread == 1 else min(triton.next_power_of_2(hidden), 4096)
    _sum_pairs[(tokens, triton.cdiv(hidden, block))](
        out, results, expert_ids, top_k, hidden, block, spread > 1
    )


def run_experts(
    out: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    spread: int = 1,
    extras: ExpertExtras = SWIGLU_ONLY,
    tilings: ExpertTiles | None = None,
) -> None:
    (tokens, top_k), (experts, hidden, inner) = expert_ids.shape, down.shape
    pairs = tokens * top_k
    if multiplies_pairs_alone(pairs_per_expert := pairs / spread / experts):
        vectors.run_experts(out, x, expert_ids, weights, gate_up, down, extras)
        return
    gate_up_tiling, down_tiling = tilings or choose_tilings(pairs_per_expert, down)
    groups, (activation, gate_up_bias, down_bias) = group_pairs(expert_ids, experts), extras
    between, results = x.new_empty((pairs, inner)), x.new_empty((pairs, hidden))
    _launch(between, x, gate_up, gate_up_bias, None, groups, activation, gate_up_tiling, spread)
    _launch(results, between, down, down_bias, weights, groups, activation, down_tiling, spread)
    sum_pairs(out, results, expert_ids, spread)


def project_pairs(
    out: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    shares: Tensor | None,
    stack: Tensor,
    bias: Tensor | None,
    spread: int,
) -> None:
    _, tiling = choose_tilings(len(out) / spread / len(stack), stack)
    _launch(out, x, stack, bias, shares, group_pairs(expert_ids, len(stack)), None, tiling, spread)


def _launch(
    out: Tensor,
    x: Tensor,
    stack: Tensor,
    bias: Tensor | None,
    shares: Tensor | None,
    groups: tuple[Tensor, Tensor],
    activation: Activation | None,
    tiling: TileSizes,
    spread: int,
) -> None:
    (pairs, width), (experts, tokens) = out.shape, groups[0].shape
    columns = min(tiling.columns, max(1 << (width - 1).bit_length(), 64))
    row_tiles = row_tiles_to_launch(pairs, experts, tiling.rows, spread)
    _project[(row_tiles * triton.cdiv(width, columns),)](
        *(out, x, stack, bias, shares, *groups, tokens, activation, experts, pairs // tokens),
        *(width, x.shape[1], tiling.rows, columns, tiling.depth, spread > 1),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
