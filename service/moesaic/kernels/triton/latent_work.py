"""Writes the table of work for FlashInfer's latent attention, from lengths on the device."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.reference.latent import MOST_TOKENS
from moesaic.kernels.reference.latent_work import BLOCK_KEYS, LEAST_BLOCKS, WIDTH

_MOST_TOKENS, _WIDTH = tl.constexpr(MOST_TOKENS), tl.constexpr(WIDTH)
_BLOCK_KEYS, _LEAST_BLOCKS = tl.constexpr(BLOCK_KEYS), tl.constexpr(LEAST_BLOCKS)


@triton.jit
def _of(token, values):
    return tl.sum(tl.where(tl.arange(0, _MOST_TOKENS) == token, values, 0))


@triton.jit(
    do_not_specialize=["tokens", "table_stride"],
    do_not_specialize_on_alignment=["token_rows", "key_counts"],
)
def _share_out_latents(
    table,
    token_rows,
    key_counts,
    tokens,
    table_stride,
    HEADS: tl.constexpr,
    CLUSTERS: tl.constexpr,
    SIZE: tl.constexpr,
):
    """Write one column: that of a piece, of a processor and of a cluster."""
    column, every = tl.program_id(0), tl.arange(0, _MOST_TOKENS)
    real = every < tokens
    counts = tl.load(key_counts + every, real, 0).to(tl.int32)
    blocks = tl.where(real, tl.maximum(tl.cdiv(counts, _BLOCK_KEYS), 1), 0)
    ends = tl.cumsum(blocks, 0)
    starts, share = ends - blocks, tl.maximum(tl.cdiv(tl.sum(blocks), CLUSTERS), _LEAST_BLOCKS)
    firsts, lasts = starts // share, (ends - 1) // share
    pieces = tl.where(real, lasts - firsts + 1, 0)
    piece_ends = tl.cumsum(pieces, 0)

    token = tl.sum((piece_ends <= column).to(tl.int32))
    first, last = _of(token, firsts), _of(token, lasts)
    start, count = _of(token, starts), _of(token, counts)
    cluster, used = first + column - _of(token, piece_ends - pieces), token < tokens
    first_page = tl.maximum(tl.load(token_rows + token, used, 0), 0).to(tl.int32) * table_stride
    partial = tl.where(last > first, (first + cluster) * HEADS, -1)
    key_start = tl.maximum(cluster * share - start, 0) * _BLOCK_KEYS
    key_end = tl.minimum(((cluster + 1) * share - start) * _BLOCK_KEYS, count)

    crosses = real & (firsts <= column // SIZE) & (column // SIZE < lasts)  # one token at most
    merged, merges = tl.sum(tl.where(crosses, every, 0)), tl.max(crosses.to(tl.int32)) > 0
    first, last = _of(merged, firsts), _of(merged, lasts)
    mergers, turn = tl.maximum((last - first) * SIZE, 1), column - first * SIZE
    low, high = HEADS * turn // mergers, HEADS * (turn + 1) // mergers
    earlier = tl.sum(tl.minimum(tl.maximum(column - firsts, 0), pieces))

    at = table + column  # in the order of `Row`
    tl.store(at, tl.where(used, token, 0))
    tl.store(at + _WIDTH, first_page)
    tl.store(at + 2 * _WIDTH, tl.where(used, partial, 0))
    tl.store(at + 3 * _WIDTH, tl.where(merges, merged * HEADS + low, 0))
    tl.store(at + 4 * _WIDTH, tl.where(merges, merged * HEADS + high, 0))
    tl.store(at + 5 * _WIDTH, tl.where(merges, 2 * first * HEADS + low, 0))
    tl.store(at + 6 * _WIDTH, tl.where(merges, (first + last + 1) * HEADS, 0))
    tl.store(at + 7 * _WIDTH, tl.where(merges, HEADS, 0))
    tl.store(at + 8 * _WIDTH, used.to(tl.int32))
    tl.store(at + 9 * _WIDTH, count)
    tl.store(at + 10 * _WIDTH, 0)
    tl.store(at + 11 * _WIDTH, tl.where(used, key_start, 0))
    tl.store(at + 12 * _WIDTH, tl.where(used, key_end, 0))
    tl.store(at + 13 * _WIDTH, tl.where(column <= CLUSTERS, earlier, 0))


def share_out_latents(
    table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    table_stride: int,
    heads: int,
    clusters: int,
    cluster_size: int,
) -> None:
    tokens = len(key_counts)
    columns = max(tokens + clusters, clusters * cluster_size)  # the kernel reads no others
    assert tokens <= MOST_TOKENS
    assert columns <= WIDTH
    _share_out_latents[(columns,)](
        table, token_rows, key_counts, tokens, table_stride, heads, clusters, cluster_size
    )
