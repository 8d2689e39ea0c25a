"""Gated DeltaNet, KDA and Mamba-2 over prompts, a chunk at a time.

Within a chunk each token's change depends linearly on those before it. Solving that triangular
system for all chunks at once leaves four matrix products a chunk for the walk along a sequence.
Mamba-2's changes depend on no other token, so it has no system, and its walk has three products.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.delta_inputs import CHUNK, Chunks, DeltaState, DeltaWeights
from moesaic.kernels.triton.channel_decay import solve_by_channel, sum_decays
from moesaic.kernels.triton.delta_math import (
    gated_norm,
    invert,
    log_decay,
    sizes_of,
    time_step,
    unit,
    within,
)
from moesaic.kernels.triton.tiles import choose_walk_tiling

_CHUNK = tl.constexpr(CHUNK)
_TILE = tl.constexpr(16)


class _Solved(NamedTuple):
    """The chunks' solved systems, by token and head. Changes are `fresh - recall @ matrix`.

    Mamba-2's are its values times `steps`. Its scores apply to the values, and hold the skip too.
    KDA's queries and keys are already faded, so its `fades` has only each whole chunk's, by key.
    """

    fresh: Tensor
    recall: Tensor | None
    scores: Tensor  # how much of each change each of the chunk's queries sees
    fades: Tensor  # [chunks, value_heads, CHUNK]: the log of the decay since the chunk began
    steps: Tensor | None  # [chunks, value_heads, CHUNK]


@triton.jit
def _convolve_head(
    mixed,
    projected,
    recent,
    conv,
    bias,
    chunks,
    first_channel,
    D: tl.constexpr,
    UNIT: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    RING: tl.constexpr,
):
    chunk = tl.program_id(1).to(tl.int64)
    start, length = tl.load(chunks.starts + chunk), tl.load(chunks.lens + chunk).to(tl.int32)
    in_step = (start - tl.load(chunks.row_starts + chunk)).to(tl.int32)
    position = tl.load(chunks.positions + chunk).to(tl.int32)
    own_ring = recent + tl.load(chunks.states + chunk) * RING * C + first_channel
    snapshot = tl.load(chunks.snapshots + chunk)
    source, target = projected + start * N + first_channel, mixed + start * C + first_channel
    channels = tl.arange(0, D)[None, :]
    weights = ()  # type: tuple[tl.tensor, ...]
    for age in tl.static_range(W):
        tap = conv + (first_channel + channels) * W + W - 1 - age
        weights += (tl.load(tap).to(tl.float32),)
    if bias is not None:
        offsets = tl.load(bias + first_channel + channels).to(tl.float32)
    # In small tiles and with no branch between a tile's loads, so that many are in flight.
    for first in range(0, length, _TILE):
        tokens = first + tl.arange(0, _TILE)[:, None]
        total = tl.zeros((_TILE, D), tl.float32)
        for age in tl.static_range(W):
            new = (tokens < length) & (tokens - age >= -in_step)
            x = tl.load(source + ((tokens - age) * N + channels), new, 0.0)
            total += x.to(tl.float32) * weights[age]
        if in_step + first < W - 1:
            for age in tl.static_range(1, W):
                old = (tokens - age < -in_step) & (tokens - age >= -position)
                in_ring = (position + RING * W + tokens - age) % RING * C + channels
                total += tl.load(own_ring + in_ring, old, 0.0).to(tl.float32) * weights[age]
        if bias is not None:
            total += offsets
        total *= tl.sigmoid(total)
        if UNIT:
            total = unit(total)
        tl.store(target + (tokens * C + channels), total, tokens < length)
    if snapshot >= 0:
        ages = tl.arange(0, triton.next_power_of_2(W))[:, None]
        back = length - 1 - ages
        at = (position + RING * W + back) % RING * C + channels
        last = tl.where(back >= -in_step, source + (back * N + channels), own_ring + at)
        inputs = tl.load(last, (ages < W) & (back >= -position), 0.0)
        tl.store(recent + snapshot * RING * C + first_channel + at, inputs, ages < W)


@triton.jit
def _convolve(
    mixed,
    projected,
    recent,
    conv,
    bias,
    chunks,
    UNIT: tl.constexpr,
    RUN: tl.constexpr,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    RING: tl.constexpr,
):
    """Write one head of a chunk's queries or keys, or RUN channels of its values."""
    head = tl.program_id(0)
    if head < 2 * HK:
        _convolve_head(
            mixed, projected, recent, conv, bias, chunks, head * DK, DK, UNIT, C, N, W, RING
        )
    else:
        first = 2 * HK * DK + (head - 2 * HK) * RUN
        _convolve_head(
            mixed, projected, recent, conv, bias, chunks, first, RUN, False, C, N, W, RING
        )


@triton.jit
def _solve(
    solved,
    mixed,
    projected,
    weights,
    chunks,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    RING: tl.constexpr,
):
    head, chunk = tl.program_id(0), tl.program_id(1).to(tl.int64)
    DELTA_RULE: tl.constexpr = weights.skip is None
    tokens, keys = tl.arange(0, _CHUNK), tl.arange(0, DK)
    real, at = tokens < tl.load(chunks.lens + chunk), tl.load(chunks.starts + chunk) + tokens
    paces = projected + at * N + (N - HV) + head
    if DELTA_RULE:
        rate = tl.where(real, tl.sigmoid(tl.load(paces - HV, real, 0.0).to(tl.float32)), 0.0)
    step = time_step(tl.load(paces, real, 0.0), weights, head)
    fade = tl.cumsum(tl.where(real, log_decay(step, weights, head), 0.0))
    source, key_head, inside = mixed + at[:, None] * C, head // (HV // HK), real[:, None]
    query = tl.load(source + key_head * DK + keys[None, :], inside, 0.0)
    key = tl.load(source + (HK + key_head) * DK + keys[None, :], inside, 0.0)
    rows = at * HV + head

    later = tokens[:, None] - tokens[None, :]
    decay = tl.where(later >= 0, tl.exp(tl.minimum(fade[:, None] - fade[None, :], 0.0)), 0.0)
    scores = tl.dot(query, tl.trans(key), input_precision="ieee") * decay
    if not DELTA_RULE:
        scores = scores * step[None, :] + tl.where(later == 0, tl.load(weights.skip + head), 0.0)
        tl.store(solved.steps + (chunk * HV + head) * _CHUNK + tokens, step)
    tl.store(solved.scores + rows[:, None] * _CHUNK + tokens[None, :], scores, inside)
    tl.store(solved.fades + (chunk * HV + head) * _CHUNK + tokens, fade)

    if DELTA_RULE:
        overlap = tl.dot(key, tl.trans(key), input_precision="ieee") * decay * rate[:, None]
        mix = invert(tl.where(later > 0, overlap, 0.0), key.dtype == tl.float32) * rate[None, :]
        recall = tl.dot((mix * tl.exp(fade)[None, :]).to(key.dtype), key, input_precision="ieee")
        tl.store(solved.recall + rows[:, None] * DK + keys[None, :], recall, inside)
        # With fewer than 64 columns, ptxas builds it wrongly: see kernels/disassembly.py.
        values = tl.arange(0, max(DV, 64))[None, :]
        value = tl.load(source + 2 * HK * DK + head * DV + values, inside & (values < DV), 0.0)
        fresh = tl.dot(mix.to(value.dtype), value, input_precision="ieee")
        tl.store(solved.fresh + rows[:, None] * DV + values, fresh, inside & (values < DV))


@triton.jit
def _walk(
    matrices,
    solved,
    mixed,
    chunks,
    BLOCK: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    RING: tl.constexpr,
):
    """Carry some columns of a head's matrix through a row's chunks. Answers replace `fresh`."""
    head, row = tl.program_id(1), tl.program_id(2)
    tokens, keys = tl.arange(0, _CHUNK), tl.arange(0, DK)
    values, key_head = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), head // (HV // HK)
    first, end = tl.load(chunks.row_chunks + row), tl.load(chunks.row_chunks + row + 1)
    cells = matrices + (head * DK + keys[:, None]) * DV + values[None, :]
    real = within(values, DV, BLOCK)[None, :]
    own = cells + tl.load(chunks.states + first) * HV * DK * DV
    matrix = tl.where(tl.load(chunks.positions + first) > 0, tl.load(own, real, 0.0), 0.0)
    rows = tokens[:, None] * HV + head
    in_mixed = tokens[:, None] * C + key_head * DK + keys[None, :]
    # Run by run. Within one no address comes from memory, so loads can go two chunks ahead.
    while first < end:
        stop, begin = tl.load(chunks.run_ends + first), tl.load(chunks.starts + first)
        length = tl.load(chunks.starts + stop - 1) + tl.load(chunks.lens + stop - 1) - begin
        for index in range((stop - first).to(tl.int32)):
            start = begin + index * _CHUNK
            inside = tokens[:, None] < length.to(tl.int32) - index * _CHUNK
            source = mixed + start * C + in_mixed
            query, key = tl.load(source, inside, 0.0), tl.load(source + HK * DK, inside, 0.0)
            if solved.recall is not None:
                recall = tl.load(solved.recall + start * HV * DK + (rows * DK + keys), inside, 0.0)
            at = solved.scores + start * HV * _CHUNK + (rows * _CHUNK + tokens)
            scores = tl.load(at, inside, 0.0)
            fresh = solved.fresh + start * HV * DV + (rows * DV + values)
            if BY_CHANNEL:
                last = tl.load(solved.fades + ((first + index) * HV + head) * DK + keys)[:, None]
            else:
                in_chunks = ((first + index) * HV + head) * _CHUNK
                fades = solved.fades + in_chunks
                fade, last = tl.load(fades + tokens), tl.load(fades + _CHUNK - 1)

            before = matrix.to(key.dtype)
            if solved.recall is not None:
                change = tl.load(fresh, inside & real, 0.0)
                change -= tl.dot(recall, before, input_precision="ieee")
            else:
                in_values = tokens[:, None] * C + 2 * HK * DK + head * DV + values
                change = tl.load(mixed + start * C + in_values, inside & real, 0.0)
            answer = tl.dot(query, before, input_precision="ieee")
            if not BY_CHANNEL:
                answer *= tl.exp(fade)[:, None]
            answer = tl.dot(scores, change.to(key.dtype), answer, input_precision="ieee")
            tl.store(fresh, answer, inside & real)
            if BY_CHANNEL:
                faded = change.to(key.dtype)
            else:
                left = tl.exp(last - fade)
                if solved.steps is not None:
                    left *= tl.load(solved.steps + in_chunks + tokens)
                faded = (change * left[:, None]).to(key.dtype)
            matrix = tl.dot(tl.trans(key), faded, matrix * tl.exp(last), input_precision="ieee")
        snapshot = tl.load(chunks.snapshots + stop - 1)
        if snapshot >= 0:
            tl.store(cells + snapshot * HV * DK * DV, matrix, real)
        first = stop
    tl.store(own, matrix, real)


@triton.jit
def _finish(
    out,
    projected,
    gain,
    chunks,
    eps,
    SILU: tl.constexpr,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    RING: tl.constexpr,
):
    head, chunk = tl.program_id(0), tl.program_id(1).to(tl.int64)
    tokens, values = tl.arange(0, _CHUNK)[:, None], tl.arange(0, DV)[None, :]
    real, at = tokens < tl.load(chunks.lens + chunk), tl.load(chunks.starts + chunk) + tokens
    answer = tl.load(out + (at * HV + head) * DV + values, real, 0.0)
    gate = tl.load(projected + at * N + C + head * DV + values, real, 0.0)
    answer = answer.to(tl.float32) * DK**-0.5
    normed = gated_norm(answer, gate, tl.load(gain + values), eps, DV, SILU)
    tl.store(out + (at * HV + head) * DV + values, normed, real)


@triton.jit
def _remember(
    recent,
    applied,
    projected,
    chunks,
    HV: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    RING: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Put a row's last inputs in its ring, now that its first tokens have read the old ones."""
    chunk = tl.load(chunks.row_chunks + tl.program_id(1) + 1) - 1
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    start, last = tl.load(chunks.starts + chunk), tl.load(chunks.lens + chunk) - 1
    own, position = tl.load(chunks.states + chunk), tl.load(chunks.positions + chunk) + last
    tl.store(applied + own * HV + channels, position + 1, channels < HV)
    for age in tl.static_range(W - 1):
        if start + last - age >= tl.load(chunks.row_starts + chunk):
            x = tl.load(projected + (start + last - age) * N + channels, channels < C)
            tl.store(
                recent + (own * RING + (position - age) % RING) * C + channels, x, channels < C
            )


def delta_prefill(
    out: Tensor,
    state: DeltaState,
    projected: Tensor,
    weights: DeltaWeights,
    chunks: Chunks,
    eps: float,
) -> None:
    # A small model's prefill waits for this function, and `len` and `triton.cdiv` are slow.
    tokens, count, rows = out.shape[0], chunks.starts.shape[0], chunks.row_chunks.shape[0] - 1
    sizes = sizes_of(state, weights)
    _, heads, key_dim, value_dim = state.matrices.shape
    mixed = out.new_empty((tokens, sizes["C"]))
    delta_rule, by_channel = weights.skip is None, weights.floor is not None
    fades = out.new_empty((count, heads, key_dim if by_channel else CHUNK), dtype=torch.float32)
    solved = _Solved(
        out,
        out.new_empty((tokens, heads, key_dim)) if delta_rule else None,
        out.new_empty((tokens, heads, CHUNK)),
        fades,
        None if delta_rule else torch.empty_like(fades),
    )
    block, warps, stages = choose_walk_tiling(rows * heads, key_dim, out)
    run = math.gcd(heads * value_dim, 128)
    _convolve[(2 * sizes["HK"] + heads * value_dim // run, count)](
        mixed,
        projected,
        state.recent,
        weights.conv,
        weights.conv_bias,
        chunks,
        delta_rule,
        run,
        **sizes,
    )
    if by_channel:
        each = fades.new_empty((tokens, heads, key_dim))
        own = heads, key_dim, sizes["C"], sizes["N"]
        sum_decays[(heads, count)](each, projected, weights, chunks, *own, num_warps=8)
        solve_by_channel[(heads, count)](solved, mixed, projected, each, chunks, *own)
    else:
        _solve[(heads, count)](solved, mixed, projected, weights, chunks, **sizes)
    _walk[(-(-value_dim // block), heads, rows)](
        *(state.matrices, solved, mixed, chunks, block, by_channel),
        **sizes,
        num_warps=warps,
        num_stages=stages,
    )
    if delta_rule:
        _finish[(heads, count)](
            out, projected, weights.norm, chunks, eps, not by_channel, **sizes, num_warps=8
        )
    ring_sizes = (sizes[name] for name in ("HV", "C", "N", "W", "RING"))
    _remember[(-(-sizes["C"] // 1024), rows)](
        state.recent, state.applied, projected, chunks, *ring_sizes, 1024
    )
