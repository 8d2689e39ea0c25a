"""Sparse attention's indexer: its cache write, and its choice of keys."""

import torch
from torch import Tensor

from moesaic.core.step import PAGE_SIZE, pages_for
from moesaic.kernels.inputs import StepInputs, require_type
from moesaic.kernels.reference.attention import rotate_pairs, write_to_pages
from moesaic.kernels.tile_plan import Tiles


def cache_index_keys(
    queries: Tensor,
    keys: Tensor,
    raw_query: Tensor,
    raw_key: Tensor,
    inputs: StepInputs,
    rotary: Tensor,
    interleaved: bool,
) -> None:
    """Rotate the first columns of each head. `queries` is [tokens, heads, head_dim]."""
    angles = rotary[inputs.positions[0]]

    def rotate(x: Tensor) -> Tensor:
        turning, plain = x.tensor_split([rotary.shape[1]], dim=2)
        return torch.cat([rotate_pairs(turning, angles, interleaved=interleaved), plain], dim=2)

    queries.copy_(rotate(raw_query.view_as(queries)))
    write_to_pages(keys, rotate(raw_key[:, None])[:, 0], inputs)


def choose_keys(
    chosen: Tensor,
    scores: Tensor,
    queries: Tensor,
    head_weights: Tensor,
    keys: Tensor,
    page_table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    first_key: int = 0,
    by_number: bool = False,
    tiles: Tiles | None = None,
    first_token: int = 0,
) -> None:
    """List the cache indices of each token's best keys, by position, and then -1.

    A key's score is the weighted sum of its heads' products, of those above 0. The earlier key wins
    a tie. `scores` is float32 scratch, with a column for each position. A token whose count is
    below 0 keeps the list that it has.

    If a page of `keys` has fewer entries than tokens, a token sees those that it or earlier ones
    have completed, and a cache index counts entries. `by_number` lists their numbers in the
    sequence instead.

    With `tiles`, a GPU reads a key once for a tile. These tokens are theirs from `first_token` on.
    """
    require_type(torch.int64, token_rows=token_rows, key_counts=key_counts)
    require_type(torch.int32, page_table=page_table, chosen=chosen)
    chosen[key_counts >= 0], each = -1, keys.shape[1]
    for token, (row, count) in enumerate(
        zip(token_rows.tolist(), key_counts.tolist(), strict=True)
    ):
        if count < 0:
            continue
        seen = keys[page_table[row, : pages_for(count)]].flatten(0, 1)
        seen = seen[first_key : count * each // PAGE_SIZE].float()
        scored = head_weights[token].float() @ (queries[token].float() @ seen.T).relu()
        ranked = scored.sort(descending=True, stable=True).indices
        best = first_key + ranked[: chosen.shape[1]].sort().values
        indices = page_table[row, best // each] * each + best % each
        chosen[token, : len(best)] = best if by_number else indices
