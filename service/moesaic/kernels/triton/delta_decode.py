"""Gated DeltaNet for decode and verify rows: convolution, recurrence and norm in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.delta_inputs import DeltaState, DeltaUpdates, DeltaWeights
from moesaic.kernels.inputs import StepInputs
from moesaic.kernels.triton.delta_math import gated_norm, log_decay, sizes_of, unit


@triton.jit
def _convolve(
    source,
    back,
    position,
    own,
    snapshot,
    recent,
    conv,
    first_channel,
    D: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    RING: tl.constexpr,
):
    """Return one head of the token at `source`. The `back` tokens before it are of this step too.

    Programs that share a key head write the same values, and none writes what another reads.
    """
    # As one tile. Tap by tap, the compiler repeats the loads in every thread that needs a result.
    ages = tl.arange(0, triton.next_power_of_2(W))[:, None]
    channels = first_channel + tl.arange(0, D)[None, :]
    in_ring = ((position + RING * W).to(tl.int32) - ages) % RING * C + channels
    own_ring, taps = recent + own * RING * C + in_ring, ages < W
    x = tl.load(
        tl.where(ages <= back, source - ages * N + channels, own_ring),
        taps & (ages <= position),
        0.0,
    )
    tl.store(own_ring, x, ages == 0)
    if snapshot >= 0:
        tl.store(recent + snapshot * RING * C + in_ring, x, taps)
    weights = tl.load(conv + channels * W + W - 1 - ages, taps, 0.0)
    mixed = tl.sum(x.to(tl.float32) * weights.to(tl.float32), 0)
    return mixed * tl.sigmoid(mixed)


@triton.jit
def _recur(
    out,
    state,
    updates,
    projected,
    weights,
    inputs,
    eps,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    RING: tl.constexpr,
):
    """One value head of one sequence. Its matrix stays in registers through all the drafts."""
    head, first = tl.program_id(0), tl.program_id(1).to(tl.int64)
    drafts = tl.load(inputs.drafts + first).to(tl.int32)
    if drafts < 0:
        return
    own, start = tl.load(inputs.states + first), tl.load(inputs.seq_lens + first) - 1
    key_head, keys, values = head // (HV // HK), tl.arange(0, DK), tl.arange(0, DV)
    cells = keys[:, None] * DV + values[None, :]
    matrix = tl.where(start > 0, tl.load(state.matrices + (own * HV + head) * DK * DV + cells), 0.0)
    for back in range(drafts + 1):
        row, at = first + back, start + back
        source = projected + row * N
        due = tl.load(inputs.snapshot_lens + row) == at + 1
        saved = tl.where(due, tl.load(inputs.snapshot_states + row), -1)
        ring, conv = state.recent, weights.conv
        query_at, key_at, value_at = key_head * DK, (HK + key_head) * DK, 2 * HK * DK + head * DV
        query = _convolve(source, back, at, own, saved, ring, conv, query_at, DK, C, N, W, RING)
        key = _convolve(source, back, at, own, saved, ring, conv, key_at, DK, C, N, W, RING)
        value = _convolve(source, back, at, own, saved, ring, conv, value_at, DV, C, N, W, RING)
        query, key = unit(query) * DK**-0.5, unit(key)
        rate = tl.sigmoid(tl.load(source + C + HV * DV + head).to(tl.float32))
        decay = tl.exp(log_decay(tl.load(source + C + HV * DV + HV + head), weights, head))

        matrix *= decay
        change = rate * (value - tl.sum(matrix * key[:, None], 0))
        matrix += key[:, None] * change[None, :]
        answer = tl.sum(matrix * query[:, None], 0)
        gate, gain = tl.load(source + C + head * DV + values), tl.load(weights.norm + values)
        tl.store(out + (row * HV + head) * DV + values, gated_norm(answer, gate, gain, eps, DV))
        if drafts > 0:
            tl.store(updates.decays + row * HV + head, decay)
            tl.store(updates.keys + (row * HK + key_head) * DK + keys, key)
            tl.store(updates.changes + (row * HV + head) * DV + values, change)
        if due:
            tl.store(state.matrices + (saved * HV + head) * DK * DV + cells, matrix)
    if drafts == 0:
        tl.store(state.matrices + (own * HV + head) * DK * DV + cells, matrix)


def delta_decode(
    out: Tensor,
    state: DeltaState,
    updates: DeltaUpdates,
    projected: Tensor,
    weights: DeltaWeights,
    inputs: StepInputs,
    eps: float,
) -> None:
    rows, heads, _ = out.shape
    sizes = sizes_of(state, weights)
    _recur[(heads, rows)](
        out, state, updates, projected, weights, inputs, eps, **sizes, num_warps=8
    )


@triton.jit(do_not_specialize=["num_rows"])
def _commit(
    matrices,
    updates,
    inputs,
    num_rows,
    num_states,
    noted_rows,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Walk the verify rows, which come first. So a step with none costs next to nothing."""
    head, layer = tl.program_id(1), tl.program_id(2).to(tl.int64)
    keys, values = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, DV)
    first, drafts = tl.zeros((), tl.int64), tl.load(inputs.drafts)
    while drafts > 0:
        own = layer * num_states + tl.load(inputs.states + first)
        cells = matrices + ((own * HV + head) * DK + keys[:, None]) * DV + values[None, :]
        matrix = tl.where(tl.load(inputs.seq_lens + first) > 1, tl.load(cells), 0.0)
        for back in range(tl.load(inputs.accepted + first).to(tl.int32) + 1):
            row = layer * noted_rows + first + back
            key = tl.load(updates.keys + (row * HK + head // (HV // HK)) * DK + keys)
            change = tl.load(updates.changes + (row * HV + head) * DV + values)
            matrix *= tl.load(updates.decays + row * HV + head)
            matrix += key[:, None] * change[None, :]
        tl.store(cells, matrix)
        first += drafts + 1
        drafts = tl.load(inputs.drafts + first, first < num_rows, 0)


def delta_commit(matrices: Tensor, updates: DeltaUpdates, inputs: StepInputs) -> None:
    layers, states, heads, key_dim, value_dim = matrices.shape
    _, noted_rows, key_heads, _ = updates.keys.shape
    block, counts = min(key_dim, 32), (len(inputs.drafts), states, noted_rows)
    _commit[(key_dim // block, heads, layers)](
        matrices, updates, inputs, *counts, key_heads, heads, key_dim, value_dim, block
    )
