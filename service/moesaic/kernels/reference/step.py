"""The start and the end of a step: the device's own record of lengths and last tokens."""

import torch
from torch import Tensor

from moesaic.core.step import NO_DRAFT, PAGE_SIZE, REJECTED
from moesaic.kernels.inputs import SlotState, StepInputs


def unpack_inputs(fields: Tensor, page_table: Tensor, sent: Tensor, rows: int, width: int) -> None:
    """Unpack `sent`: the fields, then a corner of the page table, whose other cells become 0."""
    fields.copy_(sent[: len(fields)])
    page_table.zero_()
    page_table[:rows, :width] = sent[len(fields) :].view(rows, width)


def locate_tokens(inputs: StepInputs, state: SlotState) -> None:
    """Complete the decode rows from `state`, and place every token in its sequence and page."""
    decoding = inputs.decodes == 1
    slots, index = inputs.slots[decoding], inputs.draft_index[decoding]
    inputs.seq_lens[decoding] = state.lengths[slots] + index + 1
    inputs.token_ids[inputs.query_ends[decoding] - 1] = state.next_tokens[slots, index]

    rows = torch.repeat_interleave(inputs.query_lens)
    tokens = torch.arange(len(rows), device=rows.device)
    positions = inputs.seq_lens[rows] - (inputs.query_ends[rows] - tokens)
    real = (positions < inputs.room[rows]) & (inputs.token_ids[: len(rows)] != NO_DRAFT)
    pages = inputs.page_table[rows, positions * real // PAGE_SIZE].long()
    opens = tokens == (inputs.query_ends - inputs.query_lens)[rows]
    opens &= (inputs.draft_index[rows] == 0) & (positions > 0)
    pages_before = inputs.page_table[rows, (positions - 1) * real // PAGE_SIZE].long()
    after_a_page = positions % PAGE_SIZE == 0
    carried_at = torch.where(after_a_page, len(state.lengths) + pages_before, inputs.slots[rows])
    for buffer, values, padding in (
        (inputs.token_rows, rows, -1),
        (inputs.key_counts, positions + 1, 0),
        (inputs.cache_indices, pages * PAGE_SIZE + positions % PAGE_SIZE, -1),
        (inputs.carried_at, torch.where(opens, carried_at, -1), -1),
        (inputs.positions, (positions + inputs.position_shift[rows]).clamp(min=0), 0),
    ):
        buffer[..., : len(rows)] = torch.where(real, values, padding)
        buffer[..., len(rows) :] = padding
    inputs.image_ends.zero_()


def embed(out: Tensor, token_ids: Tensor, table: Tensor, scale: float) -> None:
    """Look up each token's embedding, and scale it. Any negative id gets zeros."""
    rows = table[token_ids.clamp(min=0)].float() * scale
    out.copy_(torch.where(token_ids[:, None] >= 0, rows, 0))


def advance(state: SlotState, sampled: Tensor, inputs: StepInputs) -> None:
    """Accept drafts for as long as they equal the samples, and record where each sequence stands.

    The samples that followed a wrong draft become REJECTED.
    """
    inputs.accepted.zero_()
    samples, slots = sampled.tolist(), inputs.slots.tolist()
    for row, drafts in enumerate(inputs.drafts.tolist()):
        if drafts < 0:
            continue
        slot, accepted = slots[row], 0
        while accepted < drafts and samples[row + accepted] == inputs.token_ids[row + accepted + 1]:
            accepted += 1
        if drafts:
            inputs.accepted[row] = accepted
            sampled[row + accepted + 1 : row + drafts + 1] = REJECTED
        state.lengths[slot] = inputs.seq_lens[row] + accepted
        if inputs.samples[row]:
            state.next_tokens[slot, 0] = samples[row + accepted]
            for token in samples[row : row + accepted + 1] if inputs.penalized[row] else ():
                state.occurrences[slot, token] += 2
