"""Reads a plan of tiles, for the kernels that follow one."""

from collections.abc import Iterator

import triton
import triton.language as tl

from moesaic.kernels import tile_plan
from moesaic.kernels.tile_plan import Tiles, Width, Widths
from moesaic.kernels.triton.tiles import PieceTiles, PieceTilings

COLUMNS = tl.constexpr(tile_plan.COLUMNS)
_ENDLESS = tl.constexpr(tile_plan.ENDLESS)


@triton.jit
def open_piece(
    plan,
    number,
    last,
    members,
    KEYS: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    WINDOW: tl.constexpr,
    among=None,
    RATIO: tl.constexpr = 1,
):
    """Read a `Piece`, or from `last` on an empty one. `members` says which token each lane has.

    Return each lane's token, whether it has one, and its count of keys. Then a row of the page
    table; the keys' beginning, the end of those that all tokens see, and their end; and the part.
    With `among`, only the tokens within those bounds count, from the first. A key may stand
    for RATIO tokens.
    """
    table, token_rows, key_counts = plan
    piece = table + tl.where(number < last, number, 0) * COLUMNS
    real = (number < last) & (members < tl.load(piece + 1))
    tokens = tl.load(table + (1 + tl.load(piece) + members) * COLUMNS, real, 0).to(tl.int64)
    if among is not None:
        real &= (tokens >= among[0]) & (tokens < among[1])
        tokens -= among[0]
    counts = tl.load(key_counts + tokens, real, 0).to(tl.int32) // RATIO
    row = tl.max(tl.load(token_rows + tokens, real, -1))
    fewest = tl.min(tl.where(counts > 0, counts, _ENDLESS))
    begin = tl.maximum(tl.load(piece + 2) // RATIO, FIRST_KEY)
    if WINDOW is not None:
        begin = tl.maximum(begin, fewest - WINDOW)
    end = tl.minimum(tl.load(piece + 3) // RATIO, tl.max(counts))
    splits = tl.maximum(tl.load(piece + 5), 1)
    share = tl.cdiv(tl.cdiv(tl.maximum(end - begin, 0), splits), KEYS) * KEYS
    begin += tl.load(piece + 4) * share
    end = tl.minimum(end, begin + share)
    return tokens, real, counts, row, (begin, tl.minimum(fewest, end), end), tl.load(piece + 6)


def widths_of(tilings: PieceTilings, lanes: int, kv_heads: int = 1) -> Widths | None:
    """Return what the planner must know, or None if one token's `lanes` fill a tile anyway."""
    if tilings.wide.queries < 2 * lanes:
        return None
    return Widths._make(
        # A piece writes a part for each query, which should be small beside its keys.
        Width(each.queries // lanes, max(each.programs // kv_heads, 1), 2 * each.queries)
        for each in tilings
    )


def launches(
    tiles: Tiles, tilings: PieceTilings, tokens: int
) -> Iterator[tuple[PieceTiles, dict[str, int]]]:
    """Yield the tiling and the options of each launch that so many tokens may have work for."""
    for narrow, tiling in enumerate(tilings):
        if narrow or tokens > tiles.widths.narrow.tokens:
            sizes = {"NARROW": narrow, "QUERIES": tiling.queries, "KEYS": tiling.keys}
            yield tiling, sizes | {"num_warps": tiling.warps, "num_stages": tiling.stages}
