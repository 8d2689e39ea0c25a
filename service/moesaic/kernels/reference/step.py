"""The start and the end of a step: the device's own record of lengths and last tokens."""

import torch
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import SlotState, StepInputs


def locate_tokens(inputs: StepInputs, state: SlotState) -> None:
    """Complete the decode rows from `state`, and place every token in its sequence and page."""
    decoding = inputs.decodes == 1
    slots = inputs.slots[decoding]
    inputs.seq_lens[decoding] = state.lengths[slots] + inputs.query_lens[decoding]
    inputs.token_ids[inputs.query_ends[decoding] - 1] = state.last_tokens[slots]

    rows = torch.repeat_interleave(inputs.query_lens)
    tokens = torch.arange(len(rows), device=rows.device)
    positions = inputs.seq_lens[rows] - (inputs.query_ends[rows] - tokens)
    pages = inputs.page_table[rows, positions // PAGE_SIZE].long()
    for buffer, values, padding in (
        (inputs.token_rows, rows, -1),
        (inputs.key_counts, positions + 1, 0),
        (inputs.cache_slots, pages * PAGE_SIZE + positions % PAGE_SIZE, -1),
        (inputs.positions, positions, 0),
    ):
        buffer[..., : len(rows)] = values
        buffer[..., len(rows) :] = padding


def embed(out: Tensor, token_ids: Tensor, table: Tensor, scale: float) -> None:
    """Any negative id gets zeros."""
    rows = table[token_ids.clamp(min=0)].float() * scale
    out.copy_(torch.where(token_ids[:, None] >= 0, rows, 0))


def advance(state: SlotState, sampled: Tensor, inputs: StepInputs) -> None:
    """Record each row's new length and, if it samples, its new token."""
    real = inputs.slots >= 0
    state.lengths[inputs.slots[real]] = inputs.seq_lens[real]
    samples = inputs.samples == 1
    state.last_tokens[inputs.slots[samples]] = sampled[samples]
    counted = samples & (inputs.penalized == 1)
    state.occurrences[inputs.slots[counted], sampled[counted]] += 2
