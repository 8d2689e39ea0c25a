"""Decode and verify rows: convolution, recurrence and DeltaNet's norm, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.delta_inputs import DeltaState, DeltaWeights
from moesaic.kernels.inputs import StepInputs
from moesaic.kernels.triton.delta_backlog import LAG, ask, catch_up, write_and_ask
from moesaic.kernels.triton.delta_math import (
    channel_log_decays,
    gated_norm,
    head_columns,
    log_decay,
    sizes_of,
    time_step,
    unit,
)
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.tiles import streams_matrices

_WARPS = 4  # so that two programs share an SM, and one's matrix loads while the other computes


@triton.jit
def _taps(conv, ages, first_channel, D: tl.constexpr, W: tl.constexpr):
    """Return one head's channels, which are real, and their weights from the newest token back."""
    # As one tile. Tap by tap, the compiler repeats the loads in every thread that needs a result.
    columns, real = head_columns(D)
    channels, real = first_channel + columns[None, :], real[None, :]
    return channels, real, tl.load(conv + channels * W + W - 1 - ages, (ages < W) & real, 0.0)


@triton.jit
def _convolve(window, taps, bias, ages):
    channels, real, weights = taps
    products = window.to(tl.float32) * weights.to(tl.float32)
    if bias is not None:
        products += tl.load(bias + channels, (ages == 0) & real, 0.0).to(tl.float32)
    mixed = tl.sum(products, 0)
    return mixed * tl.sigmoid(mixed)


@triton.jit
def _keep(ring, taps, windows, wanted):
    """Store the convolution's inputs in a ring.

    Programs that share a key head write the same values, and none writes what another reads.
    """
    for index in tl.static_range(3):
        tl.store(ring + taps[index][0], windows[index], wanted & taps[index][1])


@overlapping
@triton.jit
def _recur(
    out,
    state,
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
    BACKLOG: tl.constexpr,
    STREAMS: tl.constexpr,
    WARPS: tl.constexpr,
):
    """Run the recurrence for one value head of one sequence.

    Its matrix is written only if the backlog would pass LAG. The matrix stays in registers through
    all the drafts, which is quickest for a few sequences. With STREAMS there are no drafts, and it
    only passes through, so more heads share an SM.
    """
    head, first = tl.program_id(0), tl.program_id(1).to(tl.int64)
    drafts = tl.load(inputs.drafts + first).to(tl.int32)
    own, start = tl.load(inputs.states + first), tl.load(inputs.seq_lens + first) - 1
    DELTA_RULE: tl.constexpr = weights.skip is None
    KDA: tl.constexpr = weights.floor is not None
    key_head, keys = head // (HV // HK), tl.arange(0, DK)
    values, real = head_columns(DV)
    cells = keys[:, None] * DV + values[None, :]
    # A padding row reads some of the first state, and writes nothing.
    owned, known = tl.maximum(own, 0) * HV + head, tl.where(drafts >= 0, start, 0).to(tl.int32)
    waiting = tl.minimum(tl.maximum(known - tl.load(state.applied + owned), 0), BACKLOG)
    full = (drafts >= 0) & ((start == 0) | (waiting + drafts >= LAG))
    own_cells = state.matrices + owned * DK * DV + cells
    if not STREAMS:
        matrix = tl.load(own_cells, (keys[:, None] < known * DK) & real, 0.0)
    # As many rows as the warps read of the matrix at once, or that would move to the window's
    # layout and spill.
    ages = tl.arange(0, max(triton.next_power_of_2(W), WARPS * (1 if DV > 64 else 2)))[:, None]
    query_taps = _taps(weights.conv, ages, key_head * DK, DK, W)
    key_taps = _taps(weights.conv, ages, (HK + key_head) * DK, DK, W)
    value_taps = _taps(weights.conv, ages, 2 * HK * DK + head * DV, DV, W)
    if DELTA_RULE:
        gain = tl.load(weights.norm + values, real, 0.0)
    else:
        skip = tl.load(weights.skip + head)
    if not STREAMS:
        matrix = catch_up(matrix, state, owned, waiting, keys, DK, DV, BACKLOG, KDA)
    wait_for_earlier()
    if not STREAMS and full:
        tl.store(own_cells, matrix, real[None, :])
    kept = tl.where(full, 0, waiting)
    # A loop that cannot repeat keeps no taps in registers while the matrix streams.
    for back in range(tl.minimum(drafts + 1, 1) if STREAMS else drafts + 1):
        row, at = first + back, start + back
        source = projected + row * N
        due = tl.load(inputs.snapshot_lens + row) == at + 1
        saved = tl.load(inputs.snapshot_states + row)
        # The convolution's window: this step's tokens, and before them the ring's.
        in_ring = state.recent + ((at + RING * W).to(tl.int32) - ages) % RING * C
        window = tl.where(ages <= back, source - ages * N, in_ring + own * RING * C)
        seen = (ages < W) & (ages <= at)
        queries = tl.load(window + query_taps[0], seen, 0.0)
        keys_seen = tl.load(window + key_taps[0], seen, 0.0)
        values_seen = tl.load(window + value_taps[0], seen & real, 0.0)
        if DELTA_RULE:
            gate = tl.load(source + C + head * DV + values, real, 0.0)
            rates = source + (N - HV) if KDA else source + C + HV * DV
            rate = tl.sigmoid(tl.load(rates + head).to(tl.float32))
        if KDA:
            paces = tl.load(source + C + (HV + head) * DK + keys)
            decay = tl.exp(channel_log_decays(paces, weights, head, keys, DK))
        else:
            step = time_step(tl.load(source + (N - HV) + head), weights, head)
            decay = tl.exp(log_decay(step, weights, head))
        query = _convolve(queries, query_taps, weights.conv_bias, ages)
        if DELTA_RULE:
            query = unit(query) * DK**-0.5
        key = _convolve(keys_seen, key_taps, weights.conv_bias, ages)
        if DELTA_RULE:
            key = unit(key)
        value = _convolve(values_seen, value_taps, weights.conv_bias, ages)
        taps, windows = (query_taps, key_taps, value_taps), (queries, keys_seen, values_seen)
        _keep(in_ring + own * RING * C, taps, windows, ages == 0)
        if due:
            _keep(in_ring + saved * RING * C, taps, windows, ages < W)

        if STREAMS:
            # A decay for each row must apply before the sum over rows.
            old_key, old_query = (key * decay, query * decay) if KDA else (key, query)
            if full:
                held, heard = write_and_ask(
                    owned, state, owned, waiting, known, old_key, old_query, DV, BACKLOG, KDA
                )
            else:
                held, heard = ask(state, owned, waiting, old_key, old_query, DV, BACKLOG, KDA)
            held = held if KDA else decay * held
            change = rate * (value - held) if DELTA_RULE else step * value
            answer = (heard if KDA else decay * heard) + tl.sum(query * key) * change
        else:
            matrix *= decay[:, None] if KDA else decay
            held = tl.sum(matrix * key[:, None], 0)
            change = rate * (value - held) if DELTA_RULE else step * value
            matrix += key[:, None] * change[None, :]
            answer = tl.sum(matrix * query[:, None], 0)
        if DELTA_RULE:
            answer = gated_norm(answer, gate, gain, eps, DV, not KDA)
        else:
            answer += skip * value
        tl.store(out + (row * HV + head) * DV + values, answer, real)
        entry = owned * BACKLOG + kept + back
        tl.store(state.decays + (entry * DK + keys if KDA else entry), decay)
        tl.store(state.keys + entry * DK + keys, key)
        tl.store(state.changes + entry * DV + values, change, real)
        if due:
            target = saved * HV + head
            if STREAMS:
                tl.debug_barrier()  # other threads wrote parts of the new entry
                write_and_ask(target, state, owned, kept + 1, 1, key, query, DV, BACKLOG, KDA)
            else:
                tl.store(state.matrices + target * DK * DV + cells, matrix, real[None, :])
    if full:  # only now have all the warps read it
        tl.store(state.applied + owned, start)


def delta_decode(
    out: Tensor,
    state: DeltaState,
    projected: Tensor,
    weights: DeltaWeights,
    inputs: StepInputs,
    eps: float,
    verifies: bool,
) -> None:
    rows, heads, _ = out.shape
    sizes = sizes_of(state, weights)
    streams = not verifies and streams_matrices(rows * heads, out.device)
    warps = 1 if streams else _WARPS * max(sizes["DK"] // 128, 1)
    _recur[(heads, rows)](
        out,
        state,
        projected,
        weights,
        inputs,
        eps,
        **sizes,
        BACKLOG=state.decays.shape[2],
        STREAMS=streams,
        WARPS=warps,
        num_warps=warps,
    )
