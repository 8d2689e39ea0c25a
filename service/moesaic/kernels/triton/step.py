"""The start and the end of a step."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.step import NO_DRAFT, PAGE_SIZE, REJECTED
from moesaic.kernels.inputs import SlotState, StepInputs
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier

_NO_DRAFT = tl.constexpr(NO_DRAFT)


@triton.jit(do_not_specialize=["size", "cells", "rows", "width"])
def _unpack(
    fields, page_table, sent, size, cells, rows, width, PAGES: tl.constexpr, BLOCK: tl.constexpr
):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, column = at // PAGES, at % PAGES
    words = tl.load(sent + at, at < size)
    pages = tl.load(sent + size + row * width + column, (row < rows) & (column < width), 0)
    tl.store(fields + at, words, at < size)
    tl.store(page_table + at, pages, at < cells)


def unpack_inputs(fields: Tensor, page_table: Tensor, sent: Tensor, rows: int, width: int) -> None:
    sizes, block = (len(fields), page_table.numel()), 2048
    _unpack[(triton.cdiv(max(sizes), block),)](
        fields, page_table, sent, *sizes, rows, width, page_table.shape[1], block
    )


@triton.jit(do_not_specialize=["num_rows"])
def _locate(
    inputs,
    state,
    num_rows,
    table_stride,
    axis_stride,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    SPAN: tl.constexpr,
):
    token = tl.program_id(0)
    rows = tl.arange(0, ROWS)
    if SPAN > 1:  # drafts may make many rows. A decode's row is its token, and prefills come last.
        is_decode = tl.load(inputs.decodes + token, token < num_rows, 0) == 1
        rows += tl.where(is_decode, token, tl.maximum(num_rows - ROWS, 0))
    ends = tl.load(inputs.query_ends + rows, rows < num_rows, 0)
    lens = tl.load(inputs.query_lens + rows, rows < num_rows, 0)
    row = tl.max(tl.where((ends - lens <= token) & (token < ends), rows, -1)).to(tl.int64)
    position = tl.zeros((), tl.int64)
    cache_index, carried_at = position - 1, position - 1
    if row >= 0:
        length, room = tl.load(inputs.seq_lens + row), tl.load(inputs.room + row)
        if tl.load(inputs.decodes + row) == 1:
            slot, index = tl.load(inputs.slots + row), tl.load(inputs.draft_index + row)
            length = tl.load(state.lengths + slot) + index + 1
            tl.store(inputs.seq_lens + row, length)
            token_id = tl.load(state.next_tokens + slot * SPAN + index)
            tl.store(inputs.token_ids + token, token_id)
            room = tl.where(token_id == _NO_DRAFT, 0, room)
        position = length - (tl.load(inputs.query_ends + row) - token)
        real = position < room
        page = tl.load(inputs.page_table + row * table_stride + position // PAGE, real, 0)
        cache_index = tl.where(real, page.to(tl.int64) * PAGE + position % PAGE, -1)
        first = tl.load(inputs.query_ends + row) - tl.load(inputs.query_lens + row)
        opens = real & (token == first) & (tl.load(inputs.draft_index + row) == 0)
        opens &= position > 0
        carried_at = tl.load(inputs.slots + row, opens, -1)
        if opens & (position % PAGE == 0):
            page_before = tl.load(inputs.page_table + row * table_stride + position // PAGE - 1)
            carried_at = SLOTS + page_before.to(tl.int64)
        row, position = tl.where(real, row, -1), tl.where(real, position, 0)
    tl.store(inputs.token_rows + token, row)
    tl.store(inputs.key_counts + token, tl.where(row >= 0, position + 1, 0))
    tl.store(inputs.cache_indices + token, cache_index)
    tl.store(inputs.carried_at + token, carried_at)
    tl.store(inputs.image_ends + token, 0)
    shifted = tl.maximum(position + tl.load(inputs.position_shift + row, row >= 0, 0), 0)
    for axis in tl.static_range(3):
        tl.store(inputs.positions + axis * axis_stride + token, shifted)


def locate_tokens(inputs: StepInputs, state: SlotState) -> None:
    slots, span = state.next_tokens.shape
    _locate[(len(inputs.token_ids),)](
        inputs,
        state,
        len(inputs.slots),
        inputs.page_table.stride(0),
        inputs.positions.stride(0),
        PAGE_SIZE,
        triton.next_power_of_2(slots),
        slots,
        span,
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


@overlapping
@triton.jit
def _advance(state, sampled, inputs, VOCAB: tl.constexpr, SPAN: tl.constexpr, NONE: tl.constexpr):
    wait_for_earlier()
    row = tl.program_id(0)
    drafts, accepted = tl.load(inputs.drafts + row), tl.zeros((), tl.int64)
    if drafts >= 0:
        slot, samples = tl.load(inputs.slots + row), tl.load(inputs.samples + row) == 1
        counted = samples & (tl.load(inputs.penalized + row) == 1)
        token, kept = tl.load(sampled + row), drafts >= 0
        for index in tl.static_range(SPAN):
            if index > 0:
                drafted = index <= drafts
                kept &= token == tl.load(inputs.token_ids + row + index, drafted, -1)
                token = tl.where(kept, tl.load(sampled + row + index, kept, 0), token)
                tl.store(sampled + row + index, NONE, drafted & (kept == 0))
                accepted += kept.to(tl.int64)
            tl.atomic_add(state.occurrences + slot * VOCAB + token, 2, counted & kept, "relaxed")
        tl.store(state.lengths + slot, tl.load(inputs.seq_lens + row) + accepted)
        tl.store(state.next_tokens + slot * SPAN, token, samples)
    tl.store(inputs.accepted + row, accepted)


def advance(state: SlotState, sampled: Tensor, inputs: StepInputs) -> None:
    sizes = (state.occurrences.shape[1], state.next_tokens.shape[1])
    _advance[(len(sampled),)](state, sampled, inputs, *sizes, REJECTED, num_warps=1)
