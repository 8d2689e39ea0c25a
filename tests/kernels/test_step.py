import pytest
import torch

from moesaic.core.step import (
    NO_DRAFT,
    REJECTED,
    Capacity,
    DecodeRow,
    GraphMode,
    PageGrant,
    PageGroup,
    PrefillRow,
    StepPlan,
    StepShape,
)
from moesaic.kernels.reference import step as reference
from moesaic.kernels.triton import step
from tests.support.steps import filled_step


@pytest.mark.parametrize("kernels", [step, reference], ids=["triton", "torch"])
@pytest.mark.parametrize(
    ("size", "table", "used"),
    [(5000, (3, 7), (2, 5)), (6, (9, 700), (9, 700)), (6, (9, 700), (4, 1)), (8, (1, 3), (0, 0))],
)
def test_unpacking_rewrites_the_fields_and_the_whole_table_and_no_more(
    device, kernels, size, table, used
):
    sent = torch.randint(1, 999, (size + used[0] * used[1],), dtype=torch.int32)
    fields, pages = sent.new_full((size + 4,), -1), sent.new_full((table[0] + 1, table[1]), -1)
    kernels.unpack_inputs(fields[:size], pages[:-1], sent, *used)
    assert fields.tolist() == [*sent[:size].tolist(), -1, -1, -1, -1]
    assert torch.equal(pages[: used[0], : used[1]].flatten(), sent[size:])
    assert pages[:-1].count_nonzero() == used[0] * used[1]
    assert (pages[-1] == -1).all()


@pytest.mark.parametrize("kernels", [step, reference], ids=["triton", "torch"])
def test_each_sequence_verifies_its_own_number_of_drafts(device, kernels):
    """There are more rows than slots, and the last decode's drafter has only one guess."""
    plan = StepPlan(
        decodes=tuple(map(DecodeRow, (2, 0, 1))),
        drafts=15,
        draft_counts=(15, 0, 3),
        prefills=(PrefillRow(3, 0, [5, 6, 7], True),),
        grants=tuple(PageGrant(slot, 0, [2 * slot, 2 * slot + 1]) for slot in range(4)),
    )
    capacity = Capacity(4, 64, 32, (PageGroup(8),), max_drafts=15)
    shape = StepShape(GraphMode.PIECEWISE, 26, 15)
    inputs, _, state = filled_step(plan, shape, device, capacity, lengths={2: 9, 0: 4, 1: 20})
    state.next_tokens[2] = torch.arange(16)
    state.next_tokens[1, 2:] = NO_DRAFT
    for buffer in (inputs.token_rows, inputs.key_counts, inputs.cache_indices):
        buffer.fill_(99)
    kernels.locate_tokens(inputs, state)
    assert inputs.token_rows.tolist() == [*range(19), -1, -1, 21, 21, 21, -1, -1]
    assert inputs.key_counts.tolist() == [*range(10, 26), 5, 21, 22, 0, 0, 1, 2, 3, 0, 0]
    assert inputs.cache_indices[16:22].tolist() == [4, 52, 53, -1, -1, 96]

    sampled = torch.tensor([*range(1, 17), 3, 8, 0, 0, 0, 4])
    kernels.advance(state, sampled, inputs)
    assert sampled.tolist() == [*range(1, 17), 3, 8, 0, REJECTED, REJECTED, 4]
    assert state.lengths.tolist() == [5, 22, 25, 3]
    assert state.next_tokens[:, 0].tolist() == [3, 0, 16, 4]
