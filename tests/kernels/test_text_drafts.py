import random

import numpy as np
import pytest
import torch

from moesaic.core.step import (
    NO_DRAFT,
    Capacity,
    DecodeRow,
    GraphMode,
    PageGrant,
    PageGroup,
    PrefillRow,
    StepPlan,
    StepShape,
    pages_for,
)
from moesaic.kernels.reference import text_drafts as reference
from moesaic.kernels.text_inputs import END_OF_REPLY, Texts
from moesaic.kernels.triton import text_drafts
from tests.support.steps import filled_step

BOTH = pytest.mark.parametrize("kernels", [text_drafts, reference], ids=["triton", "torch"])
STALE = 77


def drafted(kernels, device, cases, most=15, window=None):
    """Return the drafts of each (earlier replies, own text). Its pages lie among the others'."""
    count, width = len(cases), pages_for(max(len(text) for _, text in cases))
    capacity = Capacity(count, 64, 16 * width, (PageGroup(count * width),), max_drafts=most)
    grants = [PageGrant(slot, 0, range(slot, count * width, count)[::-1]) for slot in range(count)]
    plan = StepPlan(decodes=tuple(map(DecodeRow, range(count)))[::-1], grants=tuple(grants))
    inputs, _, state = filled_step(plan, StepShape(GraphMode.DECODE, count + 1), device, capacity)
    pages, replies, spans = torch.ones((count * width, 16), dtype=torch.int32), [1], []
    for slot, (earlier, text) in enumerate(cases):
        at = torch.arange(len(text) - 1)
        pages[inputs.page_table[count - 1 - slot, at // 16], at % 16] = torch.tensor(text)[at].int()
        state.lengths[slot], state.next_tokens[slot] = len(text) - 1, STALE
        state.next_tokens[slot, 0] = text[-1]
        ended = [token for reply in earlier for token in (*reply, END_OF_REPLY)]
        spans.append((len(replies), len(ended)))
        replies += ended
    texts = Texts(pages, torch.tensor([*replies, 1]).int(), torch.tensor(spans).int(), window)
    strengths = torch.full((count + 1,), STALE)
    kernels.draft_from_text(strengths, state, texts, inputs)
    rows, (padding, *strengths) = state.next_tokens.tolist(), strengths.tolist()[::-1]
    assert padding == 0
    for row, strength, (_, text) in zip(rows, strengths, cases, strict=True):
        assert [row[0], *row[1 + strength :]] == [text[-1]] + [NO_DRAFT] * (most - strength)
    return [row[1 : 1 + strength] for row, strength in zip(rows, strengths, strict=True)]


def ids(text):
    return list(text.encode())


@BOTH
def test_what_is_drafted_from_a_sequences_own_text(device, kernels):
    expected = {
        "nothing like it!": "",
        "a": "",
        "abcd1 cd2 d3 abcd": "1 cd2 d3",  # the longest match, though it is the oldest
        "(ab1(ab1(ab2 (ab": "1(ab",  # the most frequent, though another is later
        "(ab1.(ab2,(ab": "2,(ab2",  # of equals, the latest
        "-abcabcabcabcabcabcabc": "abcabcab",  # on past the text's end
        "abcdefghijklmnop a": "bcde",  # a weak match has a short draft
    }
    drafts = drafted(kernels, device, [([], ids(text)) for text in expected], most=8)
    assert [bytes(each).decode() for each in drafts] == list(expected.values())


@BOTH
def test_drafts_come_from_a_slots_own_replies_and_stop_at_their_ends(device, kernels):
    replies = [ids("hello there"), ids("good day")]
    cases = [
        (replies, ids("? hello")),
        ([], ids("? hello")),
        (replies, ids("? day")),
        (replies, ids("go")),
    ]
    drafts = drafted(kernels, device, cases)
    assert [bytes(each).decode() for each in drafts] == [" there", "", "", "od da"]


@BOTH
def test_a_window_hides_what_lies_behind_it(device, kernels):
    cases = [([], [*range(30), *range(100, 100 + gap), 27, 28]) for gap in (15, 16, 17)]
    drafts = drafted(kernels, device, cases, most=1, window=20)
    assert drafts == [[29], [29], []]


@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_drafts_what_the_reference_does(device, monkeypatch, seed):
    rng, longest = random.Random(seed), 200_000 if device.type == "cuda" else 3500
    if device.type == "cpu":  # so that a program takes several blocks
        monkeypatch.setattr(text_drafts, "_PROGRAMS", 1)

    def text(length):
        """Random tokens, and copies of earlier runs."""
        tokens, vocab = [1], rng.choice([2, 5, 40, 1000])
        while len(tokens) < length:
            start = rng.randrange(len(tokens))
            tokens += [rng.randrange(vocab), *tokens[start : start + rng.choice([0, 3, 30])]]
        return tokens[:length]

    lengths = (1, 2, 16, 17, 33, 200, 1025, longest)
    cases = [([text(n) for n in rng.sample([1, 9, 50, 1100], seed)], text(n)) for n in lengths]
    options = {"most": [15, 15, 2][seed], "window": [None, 40, None][seed]}
    drafts = drafted(text_drafts, device, cases, **options)
    assert drafts == drafted(reference, device, cases, **options)
    assert max(map(len, drafts)) > 1


def test_a_draft_and_the_last_token_stand_together_somewhere_in_the_text():
    rng = np.random.default_rng(0)
    for _ in range(300):
        text = rng.integers(0, rng.integers(2, 12), rng.integers(1, 200))
        if drafts := reference.continuation(text, 15):
            whole = bytes([*text.tolist(), *drafts])
            assert whole.find(whole[len(text) - 1 :]) < len(text) - 1
        if text[-1] not in text[:-1]:
            assert not drafts


@BOTH
def test_only_a_sequence_that_has_sampled_drafts(device, kernels):
    prefills = (PrefillRow(1, 0, [5, 6, 5], False), PrefillRow(2, 0, [5, 6, 7], True))
    grants = tuple(PageGrant(slot, 0, [2 - slot]) for slot in range(3))
    plan = StepPlan(decodes=(DecodeRow(0),), drafts=2, prefills=prefills, grants=grants)
    capacity = Capacity(3, 64, 16, (PageGroup(3),), max_drafts=2)
    shape = StepShape(GraphMode.PIECEWISE, 16)
    inputs, _, state = filled_step(plan, shape, device, capacity, lengths={0: 0})
    spans = torch.zeros((3, 2), dtype=torch.int32)
    texts = Texts(torch.zeros((3, 16), dtype=torch.int32), spans[0], spans)
    kernels.note_tokens(texts.pages, inputs)
    assert texts.pages[:, :4].tolist() == [[5, 6, 7, 0], [5, 6, 5, 0], [7, 7, 7, 0]]

    state.lengths[:], state.next_tokens[:], strengths = 3, STALE, torch.full((5,), STALE)
    state.next_tokens[:, 0] = torch.tensor([7, 5, 5])
    kernels.draft_from_text(strengths, state, texts, inputs)
    assert strengths.tolist() == [2, 0, 0, 0, 2]
    assert state.next_tokens[:, 1:].tolist() == [[7, 7], [STALE, STALE], [6, 7]]
