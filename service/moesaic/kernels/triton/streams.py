"""The residual streams, in two launches: one by columns, and one by tokens.

The first rewrites the streams and multiplies them by the mixer as they pass, so that even one
token's product is spread over the card. The second adds those sums up.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.stream_inputs import Mixer
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.models.spec import STREAMS, StreamsSpec

_STREAMS = tl.constexpr(STREAMS)
_SUMS = tl.constexpr(32)  # for a token's run of columns: each share's, and last its squares'


class _Tile(NamedTuple):
    tokens: int
    columns: int
    warps: int


_FEW_TOKENS = 256
_FEW, _MANY = _Tile(16, 64, 4), _Tile(32, 64, 8)


@triton.jit
def _projection_of(projection, stream, columns, SHARES: tl.constexpr, N: tl.constexpr):
    weights = 0.0
    if projection is not None:
        shares = tl.arange(0, _SUMS)[None, :]
        at = (shares * _STREAMS + stream) * N + columns[:, None]
        weights = tl.load(projection + at, (shares < SHARES) & (columns < N)[:, None], 0.0)
    return weights


@triton.jit
def _column(x, index):
    return tl.sum(tl.where(tl.arange(0, x.shape[1])[None, :] == index, x, 0.0), 1)[:, None]


@overlapping
@triton.jit(do_not_specialize=["tokens"])
def _rewrite_streams(
    streams,
    sums,
    before,
    update,
    shares,
    projection,
    tokens,
    TOKEN_STRIDE: tl.constexpr,
    STREAM_STRIDE: tl.constexpr,
    SHARES: tl.constexpr,
    N: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    run, runs = tl.program_id(0), tl.num_programs(0)
    columns = run * COLUMNS + tl.arange(0, COLUMNS)
    weights = [_projection_of(projection, n, columns, SHARES, N) for n in (0, 1, 2, 3)]
    wait_for_earlier()
    rows = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    real, columns = rows < tokens, columns[None, :]
    inside = real & (columns < N)
    before += rows * TOKEN_STRIDE + columns
    old = [tl.load(before + n * STREAM_STRIDE, inside, 0.0) for n in (0, 1, 2, 3)]
    if update is not None:
        result = tl.load(update + rows * N + columns, inside, 0.0).to(tl.float32)
        places = tl.arange(0, _SUMS)[None, :]
        COUNT: tl.constexpr = (1 + _STREAMS) * _STREAMS
        # As one tile. Loaded a column at a time, they would spread their layout, and spill.
        given = tl.load(shares + rows * COUNT + places, real & (places < COUNT), 0.0)
    # In 16 bits, TF32 holds the streams exactly, and the weights more finely than they.
    PRECISION: tl.constexpr = "ieee" if streams.dtype.element_ty == tl.float32 else "tf32"
    products, squares = tl.zeros((TOKENS, _SUMS), tl.float32), tl.zeros((TOKENS,), tl.float32)
    for target in tl.static_range(_STREAMS):
        new = old[target]
        if update is not None:
            mixed = result * _column(given, target)
            for source in tl.static_range(_STREAMS):
                share = _column(given, (1 + source) * _STREAMS + target)
                mixed += share * old[source].to(tl.float32)
            new = mixed.to(new.dtype)
        tl.store(streams + (rows * _STREAMS + target) * N + columns, new, inside)
        if projection is not None:
            x = new.to(tl.float32)
            products = tl.dot(x, weights[target], products, input_precision=PRECISION)
            squares += tl.sum(x * x, 1)
    if projection is not None:
        places = tl.arange(0, _SUMS)[None, :]
        products = tl.where(places == _SUMS - 1, squares[:, None], products)
        tl.store(sums + (rows * runs + run) * _SUMS + places, products, real)


@triton.jit
def _logits(sums, mixer, places, kind, eps, RUNS: tl.constexpr, N: tl.constexpr):
    """Return the logits of some of a token's shares, which are all of one kind."""
    runs = tl.arange(0, triton.next_power_of_2(RUNS))
    squares = tl.sum(tl.load(sums + runs * _SUMS + _SUMS - 1, runs < RUNS, 0.0))
    products = tl.load(sums + runs[:, None] * _SUMS + places[None, :], runs[:, None] < RUNS, 0.0)
    scale = tl.rsqrt(squares / (_STREAMS * N) + eps) * tl.load(mixer.scales + kind)
    return tl.sum(products, 0) * scale + tl.load(mixer.bias + places)


@triton.jit
def _sinkhorn(logits, floor, ITERATIONS: tl.constexpr):
    x = tl.exp(logits - tl.max(logits, 1)[:, None])
    x = x / tl.sum(x, 1)[:, None] + floor
    x /= tl.sum(x, 0)[None, :] + floor
    for _ in range(ITERATIONS - 1):
        x /= tl.sum(x, 1)[:, None] + floor
        x /= tl.sum(x, 0)[None, :] + floor
    return x


@overlapping
@triton.jit
def _read_streams(
    out,
    shares,
    streams,
    sums,
    mixer,
    gain,
    floor,
    eps,
    ITERATIONS: tl.constexpr,
    RUNS: tl.constexpr,
    N: tl.constexpr,
):
    """Write a token's input in one program and its shares in another, since both are slow."""
    token, each = tl.program_id(0).to(tl.int64), tl.arange(0, _STREAMS)
    columns = tl.arange(0, triton.next_power_of_2(N))
    gains = tl.load(gain + columns, columns < N).to(tl.float32)
    wait_for_earlier()
    sums += token * RUNS * _SUMS
    if tl.program_id(1) == 0:
        first = streams + token * _STREAMS * N + columns
        own = [tl.load(first + n * N, columns < N, 0.0) for n in (0, 1, 2, 3)]
        if mixer is None:
            read = tl.full((_STREAMS,), 1 / _STREAMS, tl.float32)
        else:
            read = tl.sigmoid(_logits(sums, mixer, each, 0, eps, RUNS, N)) + floor
        x = tl.zeros(columns.shape, tl.float32)
        for n in tl.static_range(_STREAMS):
            x += tl.sum(tl.where(each == n, read, 0.0)) * own[n].to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x) / N + eps)
        tl.store(out + token * N + columns, x * gains, columns < N)
    elif mixer is not None:
        shares += token * (1 + _STREAMS) * _STREAMS
        of_result = _logits(sums, mixer, each + _STREAMS, 1, eps, RUNS, N)
        tl.store(shares + each, 2 * tl.sigmoid(of_result))
        pairs = tl.arange(0, _STREAMS * _STREAMS)
        logits = _logits(sums, mixer, pairs + 2 * _STREAMS, 2, eps, RUNS, N)
        between = _sinkhorn(logits.reshape(_STREAMS, _STREAMS), floor, ITERATIONS)
        tl.store(shares + _STREAMS + pairs, between.reshape(_STREAMS * _STREAMS))


def mix_streams(
    out: Tensor,
    streams: Tensor,
    shares: Tensor,
    before: Tensor,
    update: Tensor | None,
    mixer: Mixer | None,
    gain: Tensor,
    spec: StreamsSpec,
    eps: float,
) -> None:
    tokens, width = out.shape
    tile = _FEW if tokens <= _FEW_TOKENS else _MANY
    runs = triton.cdiv(width, tile.columns)
    sums = out.new_empty((tokens, runs, _SUMS.value), dtype=torch.float32)
    projection, count = (None, 0) if mixer is None else (mixer.projection, len(mixer.bias))
    _rewrite_streams[(runs, triton.cdiv(tokens, tile.tokens))](
        *(streams, sums, before, update, shares, projection, tokens, *before.stride()[:2]),
        *(count, width, tile.tokens, tile.columns),
        num_warps=tile.warps,
    )
    _read_streams[(tokens, 2 if count > STREAMS else 1)](
        *(out, shares, streams, sums, mixer, gain, spec.eps, eps),
        *(spec.sinkhorn_iterations, runs, width),
        num_warps=min(max(triton.next_power_of_2(width) // 512, 1), 16),
    )
