"""An indexer over pooled keys. Its launches do not depend on the lengths, so they fit a graph."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.inputs import StepInputs, require_type
from moesaic.kernels.pool_inputs import Pools, PoolWeights
from moesaic.kernels.triton.attention import cache_indices_of
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier

_LISTED_AT_ONCE = 512


@overlapping
@triton.jit(do_not_specialize=["tokens"])
def _keep_members(
    head_weights,
    members,
    projected,
    inputs,
    tokens,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    RING: tl.constexpr,
    SHIFTED: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    row, index = tl.load(inputs.token_rows + token), tl.load(inputs.cache_indices + token)
    kept = index >= 0
    if not SHIFTED:  # of a prompt's tokens, only the last that has this place in the ring
        kept &= tl.load(inputs.token_rows + token + RING, token + RING < tokens, -1) != row
        position = tl.load(inputs.key_counts + token) - 1
        index = tl.load(inputs.slots + row, kept, 0) * RING + position % RING
    wait_for_earlier()
    source = projected + token * (2 * D + HEADS)
    heads = tl.arange(0, triton.next_power_of_2(HEADS))
    weights = tl.load(source + 2 * D + heads, heads < HEADS)
    tl.store(head_weights + token * HEADS + heads, weights, heads < HEADS)
    columns = tl.arange(0, triton.next_power_of_2(2 * D))
    member = tl.load(source + columns, columns < 2 * D)
    tl.store(members + index * 2 * D + columns, member, kept & (columns < 2 * D))


@overlapping
@triton.jit
def _pool(
    keys,
    members,
    projected,
    weights,
    inputs,
    table_stride,
    eps,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    RING: tl.constexpr,
    SHIFTED: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    row, index = tl.load(inputs.token_rows + token), tl.load(inputs.cache_indices + token)
    count = tl.load(inputs.key_counts + token)
    wait_for_earlier()
    if (index >= 0) & (count > SHIFTED) & ((count - SHIFTED) % SIZE == 0):
        places = tl.arange(0, SIZE)[:, None]
        columns = tl.arange(0, triton.next_power_of_2(D))[None, :]
        positions, real = count - SIZE + places, columns < D
        if SHIFTED:
            pages = tl.load(inputs.page_table + row * table_stride + positions // RING)
            source = members + (pages.to(tl.int64) * RING + positions % RING) * 2 * D
        else:
            # A sequence's tokens are neighbours in a step, be they one row or a row each.
            slot, others = tl.load(inputs.slots + row), token - (SIZE - 1) + places
            rows = tl.load(inputs.token_rows + others, others >= 0, -1)
            in_step = tl.load(inputs.slots + rows, rows >= 0, -1) == slot
            in_ring = members + (slot * RING + positions % RING) * 2 * D
            source = tl.where(in_step, projected + others * (2 * D + HEADS), in_ring)
        x = tl.load(source + columns, real, 0.0).to(tl.float32)
        gates = tl.load(source + D + columns, real, 0.0).to(tl.float32)
        gates += tl.load(weights.gate_bias + places * D + columns, real, 0.0)
        x = tl.where(real, x - tl.sum(x, 1, keep_dims=True) / D, 0.0)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
        x = x * tl.load(weights.gain + columns, real) + tl.load(weights.bias + columns, real)
        shares = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
        key = tl.sum(x * shares, 0, keep_dims=True) / tl.sum(shares, 0, keep_dims=True)
        tl.store(keys + index // SIZE * D + columns, key, real)


def pool_keys(
    head_weights: Tensor,
    pools: Pools,
    projected: Tensor,
    weights: PoolWeights,
    inputs: StepInputs,
    eps: float,
) -> None:
    (tokens, heads), (size, width) = head_weights.shape, weights.gate_bias.shape
    sizes = heads, width, pools.members.shape[1], int(pools.shifted)
    keeping = head_weights, pools.members, projected, inputs, tokens, *sizes
    if pools.shifted:  # first, since a row may read a page that another is filling
        _keep_members[(tokens,)](*keeping, num_warps=1)
    rest = inputs, inputs.page_table.stride(0), eps, size, *sizes
    _pool[(tokens,)](pools.keys, pools.members, projected, weights, *rest, num_warps=1)
    if not pools.shifted:  # only now has a chunk's first pool read the ring
        _keep_members[(tokens,)](*keeping, num_warps=1)


@overlapping
@triton.jit(
    do_not_specialize_on_alignment=["chosen", "ends", "best_pools", "token_rows", "key_counts"]
)
def _list_members(
    chosen,
    ends,
    best_pools,
    page_table,
    table_stride,
    token_rows,
    key_counts,
    WIDTH: tl.constexpr,
    POOLS: tl.constexpr,
    SIZE: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    wait_for_earlier()
    token, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    count = tl.maximum(tl.load(key_counts + token) - FIRST_KEY, 0).to(tl.int32)
    pages = page_table + tl.load(token_rows + token) * table_stride
    in_pools = tl.minimum(count // SIZE, POOLS) * SIZE
    length = in_pools + count % SIZE
    pools = tl.load(best_pools + token * POOLS + places // SIZE, places < in_pools, 0) - FIRST_KEY
    positions = tl.where(places < in_pools, pools, count // SIZE) * SIZE + places % SIZE + FIRST_KEY
    indices = cache_indices_of(positions, pages, places < length)
    tl.store(
        chosen + token * WIDTH + places, tl.where(places < length, indices, -1), places < WIDTH
    )
    if tl.program_id(1) == 0:
        tl.store(ends + token, length + FIRST_KEY)


def list_members(
    chosen: Tensor,
    ends: Tensor,
    best_pools: Tensor,
    page_table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    size: int,
    first_key: int,
) -> None:
    require_type(torch.int64, token_rows=token_rows, key_counts=key_counts, ends=ends)
    require_type(torch.int32, page_table=page_table, chosen=chosen, best_pools=best_pools)
    tokens, width = chosen.shape
    _list_members[(tokens, triton.cdiv(width, _LISTED_AT_ONCE))](
        *(chosen, ends, best_pools, page_table, page_table.stride(0), token_rows, key_counts),
        *(width, best_pools.shape[1], size, first_key, _LISTED_AT_ONCE),
    )
