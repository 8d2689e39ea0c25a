"""Which ranks hold each expert, and how much each is asked for.

A physical expert is one copy of an expert. The nth of rank `r` has the physical id
`r * experts_per_rank + n`, and the local id n.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.layout import Layout
from moesaic.kernels import ops


class Placement:
    """The map from experts to physical experts. It changes in place, so graphs follow a move."""

    def __init__(
        self,
        num_experts: int,
        layers: Iterable[int],
        layout: Layout,
        rank: int,
        device: torch.device,
    ) -> None:
        self.layers, self.num_experts = sorted(layers), num_experts
        self.experts_per_rank = layout.experts_per_rank(num_experts)
        self.experts: dict[int, NDArray[np.int64]] = {}  # by layer: [ranks, experts_per_rank]
        # For each layer: tokens that this rank has sent to each expert, then to each rank.
        shape = (len(self.layers), num_experts + layout.size)
        self.sent = torch.zeros(shape, dtype=torch.int64, device=device)
        self._sent_in = dict(zip(self.layers, self.sent, strict=True))
        self._tables = {
            layer: torch.empty((num_experts, 1 + layout.size), dtype=torch.int32, device=device)
            for layer in self.layers
        }
        # The expert that each of this rank's local ids stands for.
        self.held = {
            layer: torch.empty(self.experts_per_rank, dtype=torch.int32, device=device)
            for layer in self.layers
        }
        self._rank = rank
        self._first_own, self._turn = rank * self.experts_per_rank, rank // layout.tp
        first = np.array([layout.first_experts(num_experts, n) for n in range(layout.size)])
        for layer in self.layers:
            self.assign(layer, first)

    def assign(self, layer: int, experts: NDArray[np.int64]) -> None:
        """Route the steps launched from now on by this placement. No rank holds an expert twice."""
        self.experts[layer] = experts
        target = self._tables[layer]
        staged = torch.zeros(target.shape, dtype=target.dtype, pin_memory=target.is_cuda)
        table = staged.numpy()
        for physical, expert in enumerate(experts.flat):
            table[expert, 0] += 1
            table[expert, table[expert, 0]] = physical
        target.copy_(staged, non_blocking=True)
        own = torch.tensor(experts[self._rank], dtype=torch.int32, device="cpu")
        self.held[layer].copy_(own.pin_memory() if target.is_cuda else own, non_blocking=True)

    def address(self, layer: int, expert_ids: Tensor, rows: slice) -> Tensor:
        """Return physical ids for some rows of ids, and count them as sent."""
        physical = expert_ids.new_empty((rows.stop - rows.start, expert_ids.shape[1]))
        if len(physical):
            sent, table = self._sent_in[layer], self._tables[layer]
            ops.address_experts(
                physical, sent, expert_ids, table, rows.start, self._turn, self.experts_per_rank
            )
        return physical

    def claim(self, physical: Tensor) -> Tensor:
        """Turn physical ids into this rank's local ids, and those of other ranks into -1."""
        own = torch.empty_like(physical)
        ops.claim_experts(own, physical, self._first_own, self.experts_per_rank)
        return own
