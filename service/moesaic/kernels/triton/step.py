"""The start and the end of a step."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import SlotState, StepInputs


@triton.jit(do_not_specialize=["num_rows"])
def _locate(
    inputs, state, num_rows, table_stride, axis_stride, PAGE: tl.constexpr, ROWS: tl.constexpr
):
    token = tl.program_id(0)
    rows = tl.arange(0, ROWS)
    ends = tl.load(inputs.query_ends + rows, rows < num_rows, 0)
    lens = tl.load(inputs.query_lens + rows, rows < num_rows, 0)
    row = tl.max(tl.where((ends - lens <= token) & (token < ends), rows, -1)).to(tl.int64)
    position = tl.zeros((), tl.int64)
    cache_slot = position - 1
    if row >= 0:
        length = tl.load(inputs.seq_lens + row)
        if tl.load(inputs.decodes + row) == 1:
            slot = tl.load(inputs.slots + row)
            length = tl.load(state.lengths + slot) + tl.load(inputs.query_lens + row)
            tl.store(inputs.seq_lens + row, length)
            tl.store(inputs.token_ids + token, tl.load(state.last_tokens + slot))
        position = length - (tl.load(inputs.query_ends + row) - token)
        page = tl.load(inputs.page_table + row * table_stride + position // PAGE)
        cache_slot = page.to(tl.int64) * PAGE + position % PAGE
    tl.store(inputs.token_rows + token, row)
    tl.store(inputs.key_counts + token, tl.where(row >= 0, position + 1, 0))
    tl.store(inputs.cache_slots + token, cache_slot)
    for axis in tl.static_range(3):
        tl.store(inputs.positions + axis * axis_stride + token, position)


def locate_tokens(inputs: StepInputs, state: SlotState) -> None:
    _locate[(len(inputs.token_ids),)](
        inputs,
        state,
        len(inputs.slots),
        inputs.page_table.stride(0),
        inputs.positions.stride(0),
        PAGE_SIZE,
        triton.next_power_of_2(len(state.lengths)),
        num_warps=1,
    )


@triton.jit
def _embed(out, token_ids, table, scale, N: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    token_id = tl.load(token_ids + token)
    x = tl.load(table + token_id * N + columns, columns < tl.where(token_id >= 0, N, 0), 0.0)
    tl.store(out + token * N + columns, x.to(tl.float32) * scale, columns < N)


def embed(out: Tensor, token_ids: Tensor, table: Tensor, scale: float) -> None:
    tokens, width = out.shape
    _embed[(tokens,)](out, token_ids, table, scale, width, triton.next_power_of_2(width))


@triton.jit
def _advance(state, sampled, inputs, VOCAB: tl.constexpr):
    row = tl.program_id(0)
    slot = tl.load(inputs.slots + row)
    token = tl.load(sampled + row)
    samples = tl.load(inputs.samples + row) == 1
    counted = samples & (tl.load(inputs.penalized + row) == 1)
    tl.store(state.lengths + slot, tl.load(inputs.seq_lens + row), slot >= 0)
    tl.store(state.last_tokens + slot, token, samples)
    occurrences = state.occurrences + slot * VOCAB + token
    tl.store(occurrences, tl.load(occurrences, counted, 0) + 2, counted)


def advance(state: SlotState, sampled: Tensor, inputs: StepInputs) -> None:
    _advance[(len(sampled),)](state, sampled, inputs, state.occurrences.shape[1], num_warps=1)
