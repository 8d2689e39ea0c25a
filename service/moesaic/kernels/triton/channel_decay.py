"""Solves a chunk of Kimi delta attention (KDA), in which each key channel has its own decay.

The decay between two tokens then lies inside their product, so it must be split between them:
exp(a - b) = exp(a - c) * exp(c - b). A whole chunk fades by up to exp(-320), which no float holds.
So each run of 16 keys takes its c from its own middle, and no factor passes the decay of 8 tokens.
"""

import triton
import triton.language as tl

from moesaic.kernels.delta_inputs import CHUNK
from moesaic.kernels.triton.delta_math import channel_log_decays, invert

_CHUNK = tl.constexpr(CHUNK)
_RUN = tl.constexpr(16)
_SLICE = tl.constexpr(32)  # channels at a time. With more, the registers spill.


@triton.jit
def sum_decays(
    fades,
    projected,
    weights,
    chunks,
    HV: tl.constexpr,
    DK: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
):
    """Write the log of each channel's decay since its chunk began, as [tokens, heads, key_dim]."""
    head, chunk = tl.program_id(0), tl.program_id(1).to(tl.int64)
    tokens, keys = tl.arange(0, _CHUNK)[:, None], tl.arange(0, DK)[None, :]
    real, at = tokens < tl.load(chunks.lens + chunk), tl.load(chunks.starts + chunk) + tokens
    paces = tl.load(projected + at * N + C + (HV + head) * DK + keys, real, 0.0)
    logs = channel_log_decays(paces, weights, head, keys, DK)
    tl.store(fades + (at * HV + head) * DK + keys, tl.cumsum(logs, 0), real)


@triton.jit
def solve_by_channel(
    solved,
    mixed,
    projected,
    fades,
    chunks,
    HV: tl.constexpr,
    DK: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
):
    """Also fade each query from the chunk's start, and each key to its end, in `mixed`."""
    head, chunk = tl.program_id(0), tl.program_id(1).to(tl.int64)
    start, last = tl.load(chunks.starts + chunk), tl.load(chunks.lens + chunk).to(tl.int32) - 1
    tokens = tl.arange(0, _CHUNK)
    rows, inside = tokens[:, None], tokens[:, None] <= last
    queries = mixed + start * C + head * DK + rows * C
    fades += (start * HV + head) * DK
    own_fades = fades + tl.minimum(rows, last) * HV * DK
    # The factors need the range of bfloat16 or float32.
    TYPE: tl.constexpr = mixed.dtype.element_ty
    WIDE: tl.constexpr = tl.bfloat16 if TYPE.is_bf16() else tl.float32
    PRECISION: tl.constexpr = "ieee" if TYPE.is_fp32() else "tf32"
    SLICE: tl.constexpr = min(DK, _SLICE)

    scores = tl.zeros((_CHUNK, _CHUNK), tl.float32)
    overlap = tl.zeros((_CHUNK, _CHUNK), tl.float32)
    for first in tl.range(0, DK, SLICE, num_stages=1):
        keys = first + tl.arange(0, SLICE)[None, :]
        query = tl.load(queries + keys, inside, 0.0).to(tl.float32)
        key = tl.load(queries + HV * DK + keys, inside, 0.0).to(tl.float32)
        fade = tl.load(own_fades + keys)
        middles = tl.minimum(rows // _RUN * _RUN + _RUN // 2 - 1, last)
        earlier = (key * tl.exp(tl.load(fades + middles * HV * DK + keys) - fade)).to(WIDE)
        for run in tl.static_range(_CHUNK // _RUN):
            middle = tl.load(fades + tl.minimum(run * _RUN + _RUN // 2 - 1, last) * HV * DK + keys)
            since = tl.exp(tl.where(rows >= run * _RUN, fade - middle, -float("inf")))
            own = tl.trans(tl.where(rows // _RUN == run, earlier, 0.0).to(WIDE))
            scores = tl.dot((query * since).to(WIDE), own, scores, input_precision=PRECISION)
            overlap = tl.dot((key * since).to(WIDE), own, overlap, input_precision=PRECISION)

    later, results = rows - tokens[None, :], start * HV + head + rows * HV
    scores = tl.where(later >= 0, scores, 0.0)
    tl.store(solved.scores + results * _CHUNK + tokens[None, :], scores, inside)
    rate = tl.load(projected + (start + tokens) * N + (N - HV) + head, tokens <= last, 0.0)
    rate = tl.where(tokens <= last, tl.sigmoid(rate.to(tl.float32)), 0.0)
    lower = tl.where(later > 0, overlap, 0.0) * rate[:, None]
    mix = (invert(lower, TYPE.is_fp32()) * rate[None, :]).to(TYPE)

    tl.debug_barrier()  # other threads have read the queries and keys
    # With fewer than 64 columns, ptxas builds a product wrongly: see kernels/disassembly.py.
    for first in tl.range(0, DK, 64, num_stages=1):
        columns = first + tl.arange(0, 64)[None, :]
        real = inside & (columns < DK)
        fade = tl.load(own_fades + columns, columns < DK, 0.0)
        at_end = tl.load(fades + last * HV * DK + columns, columns < DK, 0.0)
        tl.store(solved.fades + (chunk * HV + head) * DK + columns, at_end, columns < DK)
        left = tl.exp(fade)
        key = tl.load(queries + HV * DK + columns, real, 0.0).to(tl.float32)
        tl.store(queries + HV * DK + columns, key * tl.exp(at_end - fade), real)
        tl.store(queries + columns, tl.load(queries + columns, real, 0.0) * left, real)
        recall = tl.dot(mix, (key * left).to(TYPE), input_precision="ieee")
        tl.store(solved.recall + results * DK + columns, recall, real)
        value = tl.load(queries + 2 * HV * DK + columns, real, 0.0)
        fresh = tl.dot(mix, value, input_precision="ieee")
        tl.store(solved.fresh + results * DK + columns, fresh, real)
