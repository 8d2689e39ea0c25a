"""Reads a recurrent head whose matrix lags behind its sequence.

`owned` counts heads through all the states, and `waiting` the tokens in that head's backlog.
With KDA, an entry has a decay for each of the matrix's rows.
"""

import triton
import triton.language as tl

from moesaic.kernels.triton.delta_math import head_columns
from moesaic.models.spec import RecurrentSpec

LAG = tl.constexpr(RecurrentSpec.LAG)
_ROWS = tl.constexpr(16)  # of a matrix at a time. With more, one warp's registers spill.


@triton.jit
def _entries(
    state,
    owned,
    waiting,
    rows,
    DK: tl.constexpr,
    DV: tl.constexpr,
    SIZE: tl.constexpr,
    KDA: tl.constexpr,
):
    """Load the first LAG entries before any is used, so that they wait for memory together."""
    values, real = head_columns(DV)
    entries = ()  # type: tuple[tuple[tl.tensor, ...], ...]
    for index in tl.static_range(LAG):
        entry = owned * SIZE + tl.where(index < waiting, index, 0)
        key = tl.load(state.keys + entry * DK + rows)
        change = tl.load(state.changes + entry * DV + values, real, 0.0)
        entries += ((tl.load(state.decays + (entry * DK + rows if KDA else entry)), key, change),)
    return entries


@triton.jit
def catch_up(
    tile,
    state,
    owned,
    waiting,
    rows,
    DK: tl.constexpr,
    DV: tl.constexpr,
    SIZE: tl.constexpr,
    KDA: tl.constexpr,
):
    """Apply the backlog to some rows of the matrix."""
    entries = _entries(state, owned, waiting, rows, DK, DV, SIZE, KDA)
    for index in tl.static_range(LAG):
        if index < waiting:
            decay, key, change = entries[index]
            tile = tile * (decay[:, None] if KDA else decay) + key[:, None] * change[None, :]
    if SIZE > LAG:  # only a long accepted draft leaves more, and registers hold no more
        values, real = head_columns(DV)
        for later in range(LAG, waiting):
            entry = owned * SIZE + later
            update = tl.load(state.keys + entry * DK + rows)[:, None]
            update *= tl.load(state.changes + entry * DV + values, real, 0.0)[None, :]
            tile = (
                tile * tl.load(state.decays + (entry * DK + rows[:, None] if KDA else entry))
                + update
            )
    return tile


@triton.jit
def _times(vector, tile, block):
    """Return one block of rows' share of `vector @ matrix`."""
    blocks = tl.reshape(vector, (vector.shape[0] // tile.shape[0], tile.shape[0]))
    own = tl.sum(tl.where(tl.arange(0, blocks.shape[0])[:, None] == block, blocks, 0.0), 0)
    return tl.sum(own[:, None] * tile, 0)


@triton.jit
def ask(state, owned, waiting, key, query, DV: tl.constexpr, SIZE: tl.constexpr, KDA: tl.constexpr):
    """Return `key @ matrix` and `query @ matrix` after up to LAG entries, and write nothing."""
    DK: tl.constexpr = key.shape[0]
    ROWS: tl.constexpr = min(DK, _ROWS)
    entries = _entries(state, owned, waiting, tl.arange(0, DK), DK, DV, SIZE, KDA)
    values, real = head_columns(DV)
    cells = state.matrices + (owned * DK + tl.arange(0, ROWS)[:, None]) * DV + values
    held, heard = tl.zeros(values.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    if KDA:  # the decays move into the key and the query, from the last entry back
        for index in tl.static_range(LAG - 1, -1, -1):
            if index < waiting:
                decay, earlier, change = entries[index]
                held += tl.sum(key * earlier) * change
                heard += tl.sum(query * earlier) * change
                key, query = key * decay, query * decay
    for block in range(DK // ROWS):
        tile = tl.load(cells + block * ROWS * DV, real[None, :], 0.0)
        held, heard = held + _times(key, tile, block), heard + _times(query, tile, block)
    for index in tl.static_range(0 if KDA else LAG):
        if index < waiting:
            decay, earlier, change = entries[index]
            held = held * decay + tl.sum(key * earlier) * change
            heard = heard * decay + tl.sum(query * earlier) * change
    return held, heard


@triton.jit
def write_and_ask(
    target,
    state,
    owned,
    waiting,
    past,
    key,
    query,
    DV: tl.constexpr,
    SIZE: tl.constexpr,
    KDA: tl.constexpr,
):
    """As `ask`, and write the caught-up matrix to head `target`. With no `past` it starts at 0."""
    DK: tl.constexpr = key.shape[0]
    ROWS: tl.constexpr = min(DK, _ROWS)
    values, real = head_columns(DV)
    held, heard = tl.zeros(values.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    for block in range(DK // ROWS):
        rows = block * ROWS + tl.arange(0, ROWS)
        cells = state.matrices + rows[:, None] * DV + values
        tile = tl.load(cells + owned * DK * DV, (rows[:, None] < past * DK) & real, 0.0)
        tile = catch_up(tile, state, owned, waiting, rows, DK, DV, SIZE, KDA)
        tl.store(cells + target * DK * DV, tile, real[None, :])
        held, heard = held + _times(key, tile, block), heard + _times(query, tile, block)
    return held, heard
