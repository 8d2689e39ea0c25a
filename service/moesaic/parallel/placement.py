"""Which slots of which ranks hold each expert, and how much each is asked for.

Slot `s` of rank `r` is the group's slot `r * slots_per_rank + s`.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.layout import Layout
from moesaic.core.model_config import ExpertsConfig
from moesaic.kernels import ops


class Placement:
    """Its tables are on the device and change in place, so graphs follow a move."""

    def __init__(
        self, config: ExpertsConfig, layout: Layout, rank: int, device: torch.device
    ) -> None:
        self.layers, self.num_experts = sorted(config.layers), config.count
        self.slots_per_rank = layout.slots_per_rank(config.count)
        self.experts: dict[int, NDArray[np.int64]] = {}  # by layer: [ranks, slots_per_rank]
        # For each layer: tokens that this rank has sent to each expert, then to each rank.
        shape = (len(self.layers), config.count + layout.size)
        self.sent = torch.zeros(shape, dtype=torch.int64, device=device)
        self._sent_in = dict(zip(self.layers, self.sent, strict=True))
        self._tables = {
            layer: torch.empty((config.count, 1 + layout.size), dtype=torch.int32, device=device)
            for layer in self.layers
        }
        self._first_slot, self._turn = rank * self.slots_per_rank, rank // layout.tp
        first = np.array([layout.first_experts(config.count, n) for n in range(layout.size)])
        for layer in self.layers:
            self.assign(layer, first)

    def assign(self, layer: int, experts: NDArray[np.int64]) -> None:
        """Route the steps launched from now on by this placement. No rank holds an expert twice."""
        self.experts[layer] = experts
        target = self._tables[layer]
        staged = torch.zeros(target.shape, dtype=target.dtype, pin_memory=target.is_cuda)
        table = staged.numpy()
        for slot, expert in enumerate(experts.flat):
            table[expert, 0] += 1
            table[expert, table[expert, 0]] = slot
        target.copy_(staged, non_blocking=True)

    def address(self, layer: int, expert_ids: Tensor, rows: slice) -> Tensor:
        """Return the group's slots for some rows of ids, and count them as sent."""
        slots = expert_ids.new_empty((rows.stop - rows.start, expert_ids.shape[1]))
        if len(slots):
            sent, table = self._sent_in[layer], self._tables[layer]
            ops.address_experts(
                slots, sent, expert_ids, table, rows.start, self._turn, self.slots_per_rank
            )
        return slots

    def claim(self, slots: Tensor) -> Tensor:
        """Turn the group's slots into this rank's own, and those of other ranks into -1."""
        own = torch.empty_like(slots)
        ops.claim_slots(own, slots, self._first_slot, self.slots_per_rank)
        return own
