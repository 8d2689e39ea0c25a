"""What drafters need around their own work."""

import torch
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import SlotState, StepInputs
from moesaic.kernels.reference.dense import rms_norm


def pair_with_previous(
    out: Tensor,
    hidden: Tensor,
    carried: Tensor,
    gains: Tensor,
    inputs: StepInputs,
    back: int,
    eps: float,
) -> None:
    """Write each token's normed embedding, then the normed hidden state of the token before it.

    That one is `back` rows up in `hidden`, or in `carried` if an earlier step ran it.
    Padding, and a sequence's first token, get zeros for it. Several streams are normed apart.
    """
    opened = inputs.carried_at
    previous = torch.where(opened[:, None] >= 0, carried[opened], hidden.roll(back, 0))
    previous = torch.where(inputs.key_counts[:, None] > 1, previous, 0)
    parts = out.unflatten(1, (-1, gains.shape[1]))
    rms_norm(parts[:, 0], inputs.embeddings, gains[0], eps)
    rms_norm(parts[:, 1:], previous.view_as(parts[:, 1:]), gains[1], eps)


def carry_hidden(by_slot: Tensor, hidden: Tensor, inputs: StepInputs) -> None:
    """Keep the hidden state of each sequence's last accepted token."""
    leads = inputs.drafts >= 0
    by_slot[inputs.slots[leads]] = hidden[(inputs.query_ends - 1 + inputs.accepted)[leads]]


def carry_page_ends(by_page: Tensor, hidden: Tensor, inputs: StepInputs) -> None:
    """Keep the hidden state of each token that fills a page."""
    ends = (inputs.cache_indices >= 0) & (inputs.cache_indices % PAGE_SIZE == PAGE_SIZE - 1)
    by_page[inputs.cache_indices[ends] // PAGE_SIZE] = hidden[ends]


def note_draft(state: SlotState, sampled: Tensor, inputs: StepInputs) -> None:
    """Make each row's sample its next draft, and move the row on to that draft."""
    real = inputs.slots >= 0
    inputs.draft_index[real] += 1
    state.next_tokens[inputs.slots[real], inputs.draft_index[real]] = sampled[real]
