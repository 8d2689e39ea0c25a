"""Shares out a step's latent attention, in the table that FlashInfer's Hopper kernel works from.

The tokens' keys are laid end to end in blocks, and each cluster of processors takes an equal run.
A piece is the part of one token within one run. A token with several pieces is merged at the end,
by the processors of each of its clusters but the last.
"""

from enum import IntEnum

from torch import Tensor

BLOCK_KEYS = 64  # the kernel's round. A piece must start at a multiple.
LEAST_BLOCKS = 2  # that are worth a cluster
WIDTH = 512  # of the table: room for a piece for each token, and one more for each cluster


class Row(IntEnum):
    """The table's rows, in the order of FlashInfer's `MLAPlanInfo`."""

    # By piece.
    TOKEN = 0
    FIRST_PAGE = 1  # in the flattened page table
    PARTIAL = 2  # where its heads' results go in the scratch, or -1 if they are final
    # By processor: the heads of all tokens that it merges, and their places in the scratch.
    MERGE_START = 3
    MERGE_END = 4
    PARTIALS_START = 5
    PARTIALS_END = 6
    PARTIALS_STRIDE = 7
    # By piece.
    QUERIES = 8
    KEYS = 9  # of its token
    FIRST_HEAD = 10
    KEY_START = 11
    KEY_END = 12
    # By cluster, and one more.
    FIRST_PIECE = 13


def share_out_latents(
    table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    table_stride: int,
    heads: int,
    clusters: int,
    cluster_size: int,
) -> None:
    """Write the int32 table. Padding has a piece without keys, whose result is zero."""
    counts = key_counts.tolist()
    blocks = [max(-(-count // BLOCK_KEYS), 1) for count in counts]
    share = max(-(-sum(blocks) // clusters), LEAST_BLOCKS)
    rows = [[0] * WIDTH for _ in Row]
    start = piece = 0
    for token, (row, count) in enumerate(zip(token_rows.tolist(), counts, strict=True)):
        end = start + blocks[token]
        first, last = start // share, (end - 1) // share
        for cluster in range(first, last + 1):
            rows[Row.TOKEN][piece], rows[Row.FIRST_PAGE][piece] = token, max(row, 0) * table_stride
            # The next token's first cluster is at least `last`, so no two pieces share a place.
            rows[Row.PARTIAL][piece] = (first + cluster) * heads if last > first else -1
            rows[Row.QUERIES][piece], rows[Row.KEYS][piece] = 1, count
            rows[Row.KEY_START][piece] = max(cluster * share - start, 0) * BLOCK_KEYS
            rows[Row.KEY_END][piece] = min(((cluster + 1) * share - start) * BLOCK_KEYS, count)
            piece += 1
            rows[Row.FIRST_PIECE][cluster + 1 : clusters + 1] = [piece] * (clusters - cluster)
        mergers = range(first * cluster_size, last * cluster_size)
        for turn, processor in enumerate(mergers):
            low, high = (heads * n // len(mergers) for n in (turn, turn + 1))
            rows[Row.MERGE_START][processor] = token * heads + low
            rows[Row.MERGE_END][processor] = token * heads + high
            rows[Row.PARTIALS_START][processor] = 2 * first * heads + low
            rows[Row.PARTIALS_END][processor] = (first + last + 1) * heads
            rows[Row.PARTIALS_STRIDE][processor] = heads
        start = end
    table.copy_(table.new_tensor(rows))
