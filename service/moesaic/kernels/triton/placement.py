"""From experts to the slots that hold them, on a token's way to another rank."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 256


# A layer's counters are a row of one tensor, so their alignment varies.
@triton.jit(do_not_specialize=["sent", "num_pairs", "first_row", "turn"])
def _address(
    slots,
    sent,
    expert_ids,
    table,
    num_pairs,
    first_row,
    turn,
    SLOTS_PER_RANK: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(expert_ids + first_row * TOP_K + pairs, pairs < num_pairs, -1)
    real = expert >= 0
    entry = table + expert * TABLE_WIDTH
    copy = (first_row + pairs // TOP_K + turn) % tl.load(entry, real, 1)
    slot = tl.load(entry + 1 + copy, real, -1)
    tl.store(slots + pairs, slot, pairs < num_pairs)
    one = tl.full((BLOCK,), 1, tl.int64)
    tl.atomic_add(sent + expert, one, real, sem="relaxed")
    tl.atomic_add(sent + EXPERTS + slot // SLOTS_PER_RANK, one, real, sem="relaxed")


def address_experts(
    slots: Tensor,
    sent: Tensor,
    expert_ids: Tensor,
    table: Tensor,
    first_row: int,
    turn: int,
    slots_per_rank: int,
) -> None:
    _address[(triton.cdiv(slots.numel(), _BLOCK),)](
        *(slots, sent, expert_ids, table, slots.numel(), first_row, turn),
        *(slots_per_rank, slots.shape[1], *table.shape, _BLOCK),
    )


@triton.jit(do_not_specialize=["slots", "num_pairs"])
def _claim(own, slots, num_pairs, FIRST: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + pairs, pairs < num_pairs, -1) - FIRST
    tl.store(own + pairs, tl.where((slot >= 0) & (slot < COUNT), slot, -1), pairs < num_pairs)


def claim_slots(own: Tensor, slots: Tensor, first: int, count: int) -> None:
    _claim[(triton.cdiv(own.numel(), _BLOCK),)](own, slots, own.numel(), first, count, _BLOCK)
