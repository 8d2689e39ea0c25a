"""From experts to the slots that hold them, on a token's way to another rank."""

import torch
from torch import Tensor


def address_experts(
    slots: Tensor,
    sent: Tensor,
    expert_ids: Tensor,
    table: Tensor,
    first_row: int,
    turn: int,
    slots_per_rank: int,
) -> None:
    """Find slots for the rows of ids from `first_row` on. Rows take an expert's copies in turn.

    A row of `table` is an expert's number of copies, then their slots. `sent` counts the ids by
    expert, then by rank. An id of -1 stays -1, and is not counted.
    """
    rows = torch.arange(first_row, first_row + len(slots), device=slots.device)
    ids = expert_ids[rows].long()
    real = ids >= 0
    chosen = table[ids, 1 + (rows[:, None] + turn) % table[ids, 0]]
    slots.copy_(torch.where(real, chosen, -1))
    counters = torch.cat([ids[real], len(table) + chosen[real] // slots_per_rank])
    sent += torch.bincount(counters, minlength=len(sent))


def claim_slots(own: Tensor, slots: Tensor, first: int, count: int) -> None:
    own.copy_(torch.where((first <= slots) & (slots < first + count), slots - first, -1))
