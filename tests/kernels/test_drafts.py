import pytest
import torch

from moesaic.core.sequence import SamplingParams
from moesaic.core.step import (
    NO_DRAFT,
    REJECTED,
    Capacity,
    DecodeRow,
    GraphMode,
    PageGrant,
    PageGroup,
    PrefillRow,
    SlotSetup,
    StepPlan,
    StepShape,
)
from moesaic.kernels.reference import drafts as reference
from moesaic.kernels.reference import logits as reference_logits
from moesaic.kernels.reference import sampling as reference_sampling
from moesaic.kernels.reference import step as reference_step
from moesaic.kernels.triton import drafts, sampling, step
from moesaic.kernels.triton import logits as triton_logits
from tests.support.steps import assert_near, filled_step

PAGES = 160
CAPACITY = Capacity(6, 32, PAGES * 16, (PageGroup(6 * PAGES),), 8, 3)
PENALIZED = SamplingParams(temperature=0, frequency_penalty=1)


def both(triton_kernels, references):
    return pytest.mark.parametrize("kernels", [triton_kernels, references], ids=["triton", "torch"])


def make_step(device, lengths, drafts=0, prefills=(), pages=PAGES):
    slots = [*lengths, *(row.slot for row in prefills)]
    plan = StepPlan(
        decodes=tuple(map(DecodeRow, lengths)),
        prefills=prefills,
        setups=tuple(SlotSetup(slot, PENALIZED, 0, [], [], 7 - slot) for slot in slots),
        grants=tuple(PageGrant(slot, 0, range(slot, 6 * pages, 6)) for slot in slots),
        drafts=drafts,
    )
    shape = StepShape(GraphMode.PIECEWISE if prefills else GraphMode.DECODE, plan.num_tokens + 2)
    inputs, _, state = filled_step(plan, shape, device, CAPACITY, lengths=lengths)
    return inputs, state


@both(step, reference_step)
def test_drafts_are_accepted_up_to_the_first_wrong_one(device, kernels):
    inputs, state = make_step(device, {0: 3, 1: 14, 2: 5, 3: 30}, drafts=3, pages=2)
    state.next_tokens[:4] = torch.tensor([1, 2, 2, 4])
    inputs.carried_at.fill_(12345)
    kernels.locate_tokens(inputs, state)
    assert inputs.carried_at.tolist() == [-1 if n % 4 else n // 4 for n in range(16)] + [-1] * 2
    assert inputs.token_ids.tolist() == [1, 2, 2, 4] * 4 + [-1] * 2
    assert inputs.key_counts[4:].tolist() == [15, 16, 17, 18, 6, 7, 8, 9, 31, 32] + [0] * 4
    assert inputs.cache_indices[12:].tolist() == [9 * 16 + 14, 9 * 16 + 15] + [-1] * 4  # no page
    assert inputs.token_rows[12:].tolist() == [12, 13] + [-1] * 4

    sampled = torch.tensor([9, 2, 4, 9, 2, 9, 4, 9, 2, 2, 9, 9, 2, 2, 4, 8, 0, 0])
    kernels.advance(state, sampled, inputs)
    kept = [[9], [2, 9], [2, 2, 9], [2, 2, 4, 8]]
    assert sampled[:16].view(4, 4).tolist() == [[*ids, *[REJECTED] * 3][:4] for ids in kept]
    assert inputs.accepted[:16:4].tolist() == [0, 1, 2, 3]
    assert state.lengths[:4].tolist() == [4, 16, 8, 34]
    assert state.next_tokens[:4, 0].tolist() == [9, 9, 9, 8]
    assert state.occurrences[:4].tolist() == [[2 * ids.count(n) for n in range(32)] for ids in kept]


@both(sampling, reference_sampling)
def test_penalties_count_the_drafts_up_to_each_row(device, kernels):
    inputs, state = make_step(device, {2: 3}, drafts=3)
    state.next_tokens[2] = torch.tensor([0, 0, 1, 0])
    logits, sampled = torch.full((6, 32), -9.0), torch.zeros(6, dtype=torch.int64)
    logits[:, :3] = torch.tensor([1.6, 1.2, 0.3])
    kernels.sample(sampled, logits, 1.0, inputs, state)
    assert sampled[:4].tolist() == [0, 1, 0, 2]
    state.next_tokens[2, 2:] = NO_DRAFT
    kernels.sample(sampled, logits, 1.0, inputs, state)
    assert sampled[:4].tolist() == [0, 1, 1, 1]


@both(step, reference_step)
def test_a_row_that_starts_a_page_finds_the_hidden_state_by_the_page_before(device, kernels):
    prefills = (PrefillRow(1, 0, [5], True), PrefillRow(2, 32, [5, 6], False))
    inputs, state = make_step(device, {0: 16, 3: 15}, 1, prefills)
    inputs.carried_at.fill_(12345)
    kernels.locate_tokens(inputs, state)
    slots = CAPACITY.max_sequences
    assert inputs.carried_at.tolist() == [slots + 0, -1, 3, -1, -1, slots + 8, -1, -1, -1]


@both(drafts, reference)
def test_each_token_is_paired_with_the_hidden_state_before_it(device, dtype, kernels):
    prefills = (PrefillRow(1, 0, [5, 6], True), PrefillRow(2, 40, [5, 6], False))
    inputs, _ = make_step(device, {0: 46}, 2, prefills)
    inputs.embeddings.normal_()
    hidden, carried, gains = (torch.randn(n, 8, dtype=dtype) for n in (9, 20, 2))
    out, blank = torch.full((9, 16), torch.nan, dtype=dtype), torch.zeros(8, dtype=dtype)
    kernels.pair_with_previous(out, hidden, carried, gains, inputs, 1, 1e-6)
    previous = [carried[0], *hidden[:2], blank, hidden[3], carried[2], hidden[5], blank, blank]
    for half, x in enumerate((inputs.embeddings, torch.stack(previous).float())):
        assert_near(out.chunk(2, 1)[half], torch.rms_norm(x, (8,), gains[half].float(), 1e-6))

    expected, inputs.accepted[0] = carried.clone(), 2
    expected[[0, 1, 2, 12]] = hidden[[2, 4, 6, 1]]  # position 47 ends the first row's third page
    kernels.carry_hidden(carried, hidden, inputs)
    kernels.carry_page_ends(carried, hidden, inputs)
    assert torch.equal(carried, expected)


@both(drafts, reference)
def test_a_draft_moves_its_row_on(device, kernels):
    inputs, state = make_step(device, {4: 9, 1: 2})
    for sampled in ([20, 21, 0, 0], [22, 23, 0, 0]):
        kernels.note_draft(state, torch.tensor(sampled), inputs)
    assert state.next_tokens[[4, 1, 5]].tolist() == [[11, 20, 22, 11], [8, 21, 23, 8], [0] * 4]
    assert inputs.draft_index.tolist() == [2, 2, 0, 0]


@pytest.mark.parametrize("kernels", [triton_logits, reference_logits], ids=["triton", "torch"])
@pytest.mark.parametrize(("vocab", "width"), [(40, 1056), (140_000, 16)])
def test_only_each_groups_best_logit_is_made_exact(device, dtype, kernels, vocab, width):
    weight, hidden = torch.randn(vocab, width, dtype=dtype), torch.randn(2, width, dtype=dtype)
    rough = torch.randn(2, vocab + 8, dtype=dtype)
    rough[1, vocab - 1] = rough[0, 3] = rough[0, 3:vocab:128][-1] = 9  # of equals, the first
    expected, exact = rough.clone(), (hidden.double() @ weight.double().T).to(dtype)
    for row in range(2):
        for group in range(min(vocab, 128)):
            token = group + 128 * int(rough[row, group:vocab:128].argmax())
            expected[row, token] = exact[row, token]
    kernels.rescore_best(rough[:, :vocab], hidden, weight)
    torch.testing.assert_close(
        rough, expected, atol=1e-4, rtol=1e-5 if dtype.itemsize == 4 else 1e-2
    )
