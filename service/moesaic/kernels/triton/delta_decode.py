"""Gated DeltaNet for decode and verify rows: convolution, recurrence and norm in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.delta_inputs import DeltaState, DeltaUpdates, DeltaWeights
from moesaic.kernels.inputs import StepInputs
from moesaic.kernels.triton.delta_math import gated_norm, log_decay, sizes_of, unit
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier

_WARPS = 4  # so that two programs share an SM, and one's matrix loads while the other computes


@triton.jit
def _taps(conv, ages, first_channel, D: tl.constexpr, W: tl.constexpr):
    """Return one head's channels, and its convolution's weights from the newest token back."""
    # As one tile. Tap by tap, the compiler repeats the loads in every thread that needs a result.
    channels = first_channel + tl.arange(0, D)[None, :]
    return channels, tl.load(conv + channels * W + W - 1 - ages, ages < W, 0.0)


@triton.jit
def _convolve(window, weights):
    mixed = tl.sum(window.to(tl.float32) * weights.to(tl.float32), 0)
    return mixed * tl.sigmoid(mixed)


@triton.jit
def _keep(ring, windows, wanted):
    """Programs that share a key head write the same values, and none writes what another reads."""
    for index in tl.static_range(3):
        tl.store(ring + windows[index][0], windows[index][1], wanted)


@overlapping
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
    WARPS: tl.constexpr,
):
    """One value head of one sequence. Its matrix stays in registers through all the drafts."""
    head, first = tl.program_id(0), tl.program_id(1).to(tl.int64)
    drafts = tl.load(inputs.drafts + first).to(tl.int32)
    own, start = tl.load(inputs.states + first), tl.load(inputs.seq_lens + first) - 1
    key_head, keys, values = head // (HV // HK), tl.arange(0, DK), tl.arange(0, DV)
    cells = keys[:, None] * DV + values[None, :]
    has_past = keys[:, None] < tl.where(tl.minimum(drafts + 1, start) > 0, DK, 0)
    matrix = tl.load(state.matrices + (own * HV + head) * DK * DV + cells, has_past, 0.0)
    # A row for each warp, as the matrix has, or that would move to the window's layout and spill.
    ages = tl.arange(0, max(triton.next_power_of_2(W), WARPS))[:, None]
    query_at, query_taps = _taps(weights.conv, ages, key_head * DK, DK, W)
    key_at, key_taps = _taps(weights.conv, ages, (HK + key_head) * DK, DK, W)
    value_at, value_taps = _taps(weights.conv, ages, 2 * HK * DK + head * DV, DV, W)
    gain = tl.load(weights.norm + values)
    wait_for_earlier()
    for back in range(drafts + 1):
        row, at = first + back, start + back
        source = projected + row * N
        due = tl.load(inputs.snapshot_lens + row) == at + 1
        saved = tl.load(inputs.snapshot_states + row)
        # The convolution's window: this step's tokens, and before them the ring's.
        in_ring = state.recent + ((at + RING * W).to(tl.int32) - ages) % RING * C
        window = tl.where(ages <= back, source - ages * N, in_ring + own * RING * C)
        seen = (ages < W) & (ages <= at)
        queries = tl.load(window + query_at, seen, 0.0)
        keys_seen = tl.load(window + key_at, seen, 0.0)
        values_seen = tl.load(window + value_at, seen, 0.0)
        gate = tl.load(source + C + head * DV + values)
        rate = tl.sigmoid(tl.load(source + C + HV * DV + head).to(tl.float32))
        decay = tl.exp(log_decay(tl.load(source + C + HV * DV + HV + head), weights, head))
        query = unit(_convolve(queries, query_taps)) * DK**-0.5
        key, value = unit(_convolve(keys_seen, key_taps)), _convolve(values_seen, value_taps)

        matrix *= decay
        change = rate * (value - tl.sum(matrix * key[:, None], 0))
        matrix += key[:, None] * change[None, :]
        answer = tl.sum(matrix * query[:, None], 0)
        tl.store(out + (row * HV + head) * DV + values, gated_norm(answer, gate, gain, eps, DV))
        windows = ((query_at, queries), (key_at, keys_seen), (value_at, values_seen))
        _keep(in_ring + own * RING * C, windows, ages == 0)
        if drafts > 0:
            tl.store(updates.decays + row * HV + head, decay)
            tl.store(updates.keys + (row * HK + key_head) * DK + keys, key)
            tl.store(updates.changes + (row * HV + head) * DV + values, change)
        if due:
            _keep(in_ring + saved * RING * C, windows, ages < W)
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
        out,
        state,
        updates,
        projected,
        weights,
        inputs,
        eps,
        **sizes,
        WARPS=_WARPS,
        num_warps=_WARPS,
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
