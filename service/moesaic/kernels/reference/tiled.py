"""Attention by a plan of tiles, piece by piece as a GPU does it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import KvCache
from moesaic.kernels.reference.attention import read_pages, window_starts
from moesaic.kernels.tile_plan import WHOLE, Piece, Tiles

_NOTHING = -1e30  # the log of an empty softmax's sum
# From a tile's tokens, its row of the page table and its keys' bounds, to its scores,
# [tokens, kv_heads, group, keys], and its values, [keys, kv_heads, width].
_Score = Callable[[Tensor, int, int, int], tuple[Tensor, Tensor]]


def tiled_attention(
    out: Tensor,
    query: Tensor,
    cache: KvCache,
    page_table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    tiles: Tiles,
    scale: float,
    first_key: int = 0,
    window: int | None = None,
) -> None:
    """As `paged_attention`, for the tokens of `tiles` and for padding."""
    key_scale, value_scale = cache.scales or (1.0, 1.0)
    grouped = query.float().unflatten(1, (cache.keys.shape[2], -1)) * (scale * key_scale)

    def score(tokens: Tensor, row: int, begin: int, end: int) -> tuple[Tensor, Tensor]:
        keys, values = (_read(part, page_table[row], begin, end) for part in cache[:2])
        return torch.einsum("thgd,khd->thgk", grouped[tokens], keys), values * value_scale

    starts = window_starts(key_counts, window, first_key)
    _attend(out, tiles, token_rows, starts, key_counts, score, cache.sinks)


def tiled_latent_attention(
    out: Tensor,
    absorbed: Tensor,
    rotated: Tensor,
    cache: Tensor,
    page_table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    tiles: Tiles,
    scale: float,
    first_key: int = 0,
) -> None:
    """As `latent_attention` over all keys, for the tokens of `tiles` and for padding."""
    queries = torch.cat([absorbed, rotated], dim=2).float() * scale

    def score(tokens: Tensor, row: int, begin: int, end: int) -> tuple[Tensor, Tensor]:
        latents = _read(cache, page_table[row], begin, end)
        return (queries[tokens] @ latents.T)[:, None], latents[:, None, : out.shape[2]]

    _attend(out, tiles, token_rows, window_starts(key_counts, None, first_key), key_counts, score)


def _read(pages: Tensor, row_of_table: Tensor, begin: int, end: int) -> Tensor:
    skipped, offset = divmod(begin, PAGE_SIZE)
    return read_pages(pages, row_of_table[skipped:], offset + end - begin)[offset:].float()


def _pieces(tiles: Tiles) -> Iterator[tuple[Piece, Tensor]]:
    """Yield each with its tokens."""
    first, _, end = tiles.table[0, :3].tolist()
    for piece in map(Piece._make, tiles.table[first:end, : len(Piece._fields)].tolist()):
        yield piece, tiles.table[1 + piece.first :, 0][: piece.tokens].long()


def _attend(
    out: Tensor,
    tiles: Tiles,
    token_rows: Tensor,
    starts: Tensor,
    ends: Tensor,
    score: _Score,
    sinks: Tensor | None = None,
) -> None:
    first_parts, part_counts = tiles.table[1 : 1 + len(out), 1:3].long().T
    parts = out.new_zeros((int(part_counts.sum()), *out.shape[1:]), dtype=torch.float32)
    log_sums = parts.new_full(parts.shape[:2], _NOTHING)
    for piece, tokens in _pieces(tiles):
        if not len(tokens := tokens[ends[tokens] > 0]):
            continue
        begin = max(piece.begin, int(starts[tokens].min()))
        end = min(piece.end, int(ends[tokens].max()))
        share = -(-max(end - begin, 0) // piece.splits)
        begin, end = begin + piece.split * share, min(begin + (piece.split + 1) * share, end)
        end = max(begin, end)
        scores, values = score(tokens, int(token_rows[tokens].max()), begin, end)
        positions = torch.arange(begin, end, device=out.device)
        seen = (positions >= starts[tokens, None]) & (positions < ends[tokens, None])
        scores = scores.masked_fill(~seen[:, None, None], -torch.inf)
        sums = scores.logsumexp(3).clamp(min=_NOTHING)
        if sinks is not None and piece.part <= 0:
            sums = sums.logaddexp(sinks.view(sums.shape[1:]))
        mixed = torch.einsum("thgk,khd->thgd", (scores - sums[..., None]).exp(), values)
        if piece.part == WHOLE:
            out[tokens] = mixed.flatten(1, 2).to(out.dtype)
        else:
            places = first_parts[tokens] + piece.part
            parts[places], log_sums[places] = mixed.flatten(1, 2), sums.flatten(1)
    for token, own in enumerate(map(slice, first_parts, first_parts + part_counts)):
        if own.start < own.stop:
            out[token] = (parts[own] * log_sums[own].softmax(0)[..., None]).sum(0).to(out.dtype)
    out[ends == 0] = 0
