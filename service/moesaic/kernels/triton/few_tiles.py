"""Which kernel multiplies a few tokens, and how it divides a matrix. The rules fit an H200."""

from functools import cache
from math import ceil, gcd
from typing import NamedTuple

import torch
from torch import Tensor
from triton import knobs, next_power_of_2

from moesaic.kernels.triton import tiles
from moesaic.kernels.triton.weights import Form


class VectorTiles(NamedTuple):
    rows: int  # of the matrix
    columns: int  # of a piece
    pieces: int  # that are read at once
    warps: int
    shared: bool = False  # the programs of other tokens may read the same weights


class StreamTiles(NamedTuple):
    tokens: int
    rows: int  # of the matrix
    blocks: int  # of 128 bytes of a row, in one step
    stages: int


# Each ring fills a processor's shared memory. If two fitted, the card would put two programs on
# some processors and none on others, and those two would take twice as long.
_STREAMS = (StreamTiles(16, 64, 2, 10), StreamTiles(32, 64, 2, 8), StreamTiles(64, 64, 2, 6))
_MOST_VECTOR_TERMS = 24 << 20  # for several tokens. Past that, tensor cores are quicker.
_MOST_PIECES = 8  # that a thread has registers for
_PROCESSOR_RATE, _CARD_RATE = 90e3, 4.5e6  # bytes that reach one, and all, in a microsecond
_JOIN_TIME = 0.6  # microseconds, to learn which program is a tile's last


def multiplies_as_vectors(tokens: int, weight: Tensor) -> bool:
    """Whether a product has so few tokens that the matrix-vector kernel should run it.

    Every program reads all the tokens, which soon costs more than its weights do.
    """
    if not 1 < tokens <= 4:
        return tokens == 1
    tokens = next_power_of_2(tokens)
    small = tokens * weight.numel() <= _MOST_VECTOR_TERMS or not tiles.is_hopper(weight.device)
    return small and tokens * weight.shape[1] * weight.itemsize <= 16 << 10


@cache
def choose_linear_vectors(form: Form, gated: bool) -> VectorTiles:
    """A tall matrix has programs enough to keep the memory busy, so each reads little at once."""
    height, fp8 = form.height, form.itemsize == 1
    rows = 1 if height < 512 else 4 if fp8 and height >= 2048 else 2
    if fp8 and height >= 2048:
        warps, pieces = max(next_power_of_2(ceil(16384 / height)), 2), 2
    elif height >= 4096 and form.depth > 4096:
        warps, pieces = 4, 2
    else:
        warps, pieces = next_power_of_2(form.depth) // (512 * form.itemsize), _MOST_PIECES
    if gated:  # as many of both halves, and the up projection's start on a multiple of them
        rows = gcd(max(rows // 2, 1), height // 2)
    return _vectors(form, rows, min(warps, 8), pieces)


@cache
def choose_gate_vectors(form: Form) -> VectorTiles:
    warps = next_power_of_2(form.depth) * form.itemsize // 1024
    return _vectors(form, 2 // form.itemsize, min(warps, 4), _MOST_PIECES)


@cache
def choose_down_vectors(form: Form, top_k: int) -> VectorTiles:
    rows = (8 if form.depth <= 1024 else 4) // form.itemsize
    return _vectors(form, rows, 4, _MOST_PIECES, top_k)


def _vectors(form: Form, rows: int, warps: int, most_pieces: int, matrices: int = 1) -> VectorTiles:
    """Fit a tiling to the matrix. Its rows share their scales, and its rounds are equally full."""
    columns = min(256 * max(warps, 1), max(next_power_of_2(form.depth), 8))
    pieces = matrices * ceil(form.depth / columns)
    rows = max(rows if form.by_row else min(rows, form.group), 1)
    rounds = ceil(pieces / most_pieces)
    return VectorTiles(rows, columns, ceil(pieces / rounds), ceil(columns / 256))


def choose_stream_tiling(out: Tensor, x: Tensor, weight: Tensor) -> StreamTiles | None:
    """Return None unless `streamed` can run the product, and is the quickest."""
    (tokens, width), (height, depth) = out.shape, weight.shape
    if tokens > _STREAMS[-1].tokens:
        if weight.itemsize > 1 or not _streams(out):
            return None
        # cuBLAS does not split an FP8 product's depth, so few tiles leave most of the card idle.
        if ceil(tokens / 128) * ceil(height / 128) > tiles.processors(out.device) / 3:
            return None
    if not tokens or x.itemsize != 2 or not _streams(out) or (height > width and width % 8):
        return None
    if depth * weight.itemsize % 16 or x.stride(0) % 8 or x.data_ptr() % 16:
        return None
    return next((each for each in _STREAMS if tokens <= each.tokens), _STREAMS[-1])


def _streams(out: Tensor) -> bool:
    """Triton's interpreter, which may stand for a Hopper, does not run Gluon."""
    return tiles.is_hopper(out.device) and not knobs.runtime.interpret


@cache
def choose_run(
    count: int, blocks: int, tiling: StreamTiles, device: torch.device
) -> tuple[int, int]:
    """Return the steps of each of `count` tiles, which may be padded, and those of a program.

    A program takes whole tiles, an equal part of one, or an equal share of all the steps.
    """
    steps, processors = ceil(blocks / tiling.blocks), tiles.processors(device)
    row_bytes = 128 * tiling.blocks

    def microseconds(choice: tuple[int, int]) -> float:
        padded, run = choice
        one = run * (tiling.rows + tiling.tokens) * row_bytes / _PROCESSOR_RATE
        card = count * steps * tiling.rows * row_bytes / _CARD_RATE
        time = max(one, card) + 0.2 * min(one, card)  # neither quite hides the other
        if run % padded:
            joins, sums = 2 if padded % run else 1, 4 * tiling.rows * tiling.tokens
            time += joins * _JOIN_TIME + ceil(padded / run) * sums / _PROCESSOR_RATE
        return time

    choices = [(steps, steps * ceil(count / processors)), (steps, ceil(count * steps / processors))]
    runs = (ceil(steps / splits) for splits in range(2, processors // count + 1))
    return min(choices + [(run * ceil(steps / run), run) for run in runs], key=microseconds)
