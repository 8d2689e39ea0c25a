"""What drafters need around their own work."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import SlotState, StepInputs
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier

_PAGE = tl.constexpr(PAGE_SIZE)


@overlapping
@triton.jit
def _pair(out, hidden, carried, gains, inputs, eps, BACK: tl.constexpr, N: tl.constexpr):
    wait_for_earlier()
    token, part, streams = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1) - 1
    columns = tl.arange(0, triton.next_power_of_2(N))
    inside = columns < N
    x = tl.zeros(columns.shape, tl.float32)
    if part == 0:
        x = tl.load(inputs.embeddings + token * N + columns, inside, 0.0).to(tl.float32)
    elif tl.load(inputs.key_counts + token) > 1:
        own, at = tl.load(inputs.carried_at + token), (part - 1) * N + columns
        if own >= 0:
            x = tl.load(carried + own * streams * N + at, inside, 0.0).to(tl.float32)
        else:
            x = tl.load(hidden + (token - BACK) * streams * N + at, inside, 0.0).to(tl.float32)
    gain = tl.load(gains + tl.minimum(part, 1) * N + columns, inside).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / N + eps) * gain
    tl.store(out + ((1 + streams) * token + part) * N + columns, normed, inside)


def pair_with_previous(
    out: Tensor,
    hidden: Tensor,
    carried: Tensor,
    gains: Tensor,
    inputs: StepInputs,
    back: int,
    eps: float,
) -> None:
    width = gains.shape[1]
    _pair[(len(out), out.shape[1] // width)](out, hidden, carried, gains, inputs, eps, back, width)


@triton.jit
def _copy_row(target, target_row, source, source_row, N: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(N))
    row = tl.load(source + source_row * N + columns, columns < N)
    tl.store(target + target_row * N + columns, row, columns < N)


@overlapping
@triton.jit
def _carry(by_slot, hidden, inputs, N: tl.constexpr):
    wait_for_earlier()
    row = tl.program_id(0)
    if tl.load(inputs.drafts + row) >= 0:
        last = tl.load(inputs.query_ends + row) - 1 + tl.load(inputs.accepted + row)
        _copy_row(by_slot, tl.load(inputs.slots + row), hidden, last, N)


def carry_hidden(by_slot: Tensor, hidden: Tensor, inputs: StepInputs) -> None:
    _carry[(len(inputs.slots),)](by_slot, hidden, inputs, hidden.shape[1])


@overlapping
@triton.jit
def _carry_page_ends(by_page, hidden, inputs, N: tl.constexpr):
    wait_for_earlier()
    token = tl.program_id(0).to(tl.int64)
    at = tl.load(inputs.cache_indices + token)
    if (at >= 0) & (at % _PAGE == _PAGE - 1):
        _copy_row(by_page, at // _PAGE, hidden, token, N)


def carry_page_ends(by_page: Tensor, hidden: Tensor, inputs: StepInputs) -> None:
    _carry_page_ends[(len(hidden),)](by_page, hidden, inputs, hidden.shape[1])


@triton.jit
def _note_draft(state, sampled, inputs, SPAN: tl.constexpr):
    row = tl.program_id(0)
    slot, index = tl.load(inputs.slots + row), tl.load(inputs.draft_index + row) + 1
    tl.store(state.next_tokens + slot * SPAN + index, tl.load(sampled + row), slot >= 0)
    tl.store(inputs.draft_index + row, index, slot >= 0)


def note_draft(state: SlotState, sampled: Tensor, inputs: StepInputs) -> None:
    _note_draft[(len(sampled),)](state, sampled, inputs, state.next_tokens.shape[1], num_warps=1)
