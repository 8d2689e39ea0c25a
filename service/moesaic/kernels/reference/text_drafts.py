"""Suffix decoding: drafts are what followed the earlier matches of a sequence's last tokens."""

from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.step import NO_DRAFT, PAGE_SIZE, pages_for
from moesaic.kernels.inputs import SlotState, StepInputs
from moesaic.kernels.text_inputs import (
    CERTAIN,
    END_OF_REPLY,
    LEAST_CHANCE,
    LONGEST_MATCH,
    VOTERS,
    Texts,
)


def note_tokens(pages: Tensor, inputs: StepInputs) -> None:
    """Write token ids to `pages`, where their keys go in the KV cache."""
    real = inputs.cache_indices >= 0
    pages.view(-1)[inputs.cache_indices[real]] = inputs.token_ids[real].to(pages.dtype)


def draft_from_text(strengths: Tensor, state: SlotState, texts: Texts, inputs: StepInputs) -> None:
    """Write the next drafts of each sequence that has just sampled, and NO_DRAFT after them.

    Its first row's strength is their number. Other rows get 0.
    """
    strengths.zero_()
    most = state.next_tokens.shape[1] - 1
    for row in ((inputs.drafts >= 0) & (inputs.samples == 1)).nonzero()[:, 0].tolist():
        slot = int(inputs.slots[row])
        length = min(int(state.lengths[slot]), int(inputs.room[row]))
        first = max(length + 1 - texts.window, 0) if texts.window else 0
        table = inputs.page_table[row, first // PAGE_SIZE : pages_for(length)]
        own = texts.pages[table].view(-1)[first % PAGE_SIZE :][: length - first]
        start, size = texts.spans[slot].tolist()
        text = torch.cat([texts.replies[start : start + size], own, state.next_tokens[slot, :1]])
        drafts = continuation(text.cpu().numpy(), most)
        state.next_tokens[slot, 1:] = strengths.new_tensor(
            drafts + [NO_DRAFT] * (most - len(drafts))
        )
        strengths[row] = len(drafts)


def continuation(text: NDArray[np.int64], most: int) -> list[int]:
    """Return the tokens that are likely enough to come next.

    Matches vote for each in turn, with their squared lengths, and the losers drop out.
    A tie goes to the longest match, and then to the latest.
    """
    voters, chance, drafts = _matches(text), CERTAIN, list[int]()
    for index in range(most):
        # A match that runs into the text's end goes on with the drafts, which are its own tokens.
        ballots = [
            (min(size + index, LONGEST_MATCH), int(text[end + 1 + index % (len(text) - 1 - end)]))
            for size, end in voters
        ]
        votes = Counter[int]()
        for size, token in ballots:
            votes[token] += size * size * (token != END_OF_REPLY)
        if not votes.total():
            break
        size, token = max(ballots, key=lambda ballot: votes[ballot[1]])
        # A match of n tokens goes on about n times in n + 1.5.
        chance = chance * votes[token] * 2 * size // (votes.total() * (2 * size + 3))
        if chance < LEAST_CHANCE:
            break
        drafts.append(token)
        voters = [each for each, (_, own) in zip(voters, ballots, strict=True) if own == token]
    return drafts


def _matches(text: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Return the length and last position of each voter, the best first."""
    ends, last = np.flatnonzero(text[:-1] == text[-1]), len(text) - 1
    sizes, going = np.zeros(VOTERS, np.int64), ends
    latest = np.zeros_like(sizes)
    for age in range(min(LONGEST_MATCH, last)):
        token = text[last - age]
        going = going[(going >= age) & (text[going - age] == token)]
        if token == END_OF_REPLY or not len(going):
            break
        sizes[going % VOTERS], latest[going % VOTERS] = age + 1, 0
        np.maximum.at(latest, going % VOTERS, going)
    found = zip(sizes[sizes > 0].tolist(), latest[sizes > 0].tolist(), strict=True)
    return sorted(found, reverse=True)
