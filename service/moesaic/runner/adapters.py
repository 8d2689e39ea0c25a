"""A rank's adapters: all of them in host memory, and some in the device's slots."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.checkpoint.adapter_files import AdapterFiles
from moesaic.checkpoint.adapter_layout import AdapterLayout, Packed, Site, Sites
from moesaic.core.adapters import NO_ADAPTER, AdapterLoad
from moesaic.core.errors import StartupError
from moesaic.core.step import Capacity, StepPlan
from moesaic.graphs.buckets import MAX_PIECEWISE_BUCKET
from moesaic.host.memory import has_room_for
from moesaic.kernels.adapter_inputs import Factors, count_tiles, fill_tiles, tile_size
from moesaic.layers.decoder import Decoder
from moesaic.layers.linear import Linear
from moesaic.layers.updates import AdaptedStep, ExpertUpdates, LinearUpdates
from moesaic.parallel.placement import Placement
from moesaic.runner.host_copies import send_ahead


class _Bank:
    """Slots for some sites' factors. They are at fixed addresses, so graphs follow a load."""

    def __init__(self, sites: Sites, slots: range, like: Tensor) -> None:
        self._sites, self._slots = sites, slots
        self._values = like.new_empty((len(slots), sites.capacity))
        self._table = like.new_zeros((len(slots), sites.entries), dtype=torch.int64)
        self._is_offset = torch.zeros(sites.entries, dtype=torch.int64)
        self._is_offset[sites.offsets] = 1

    def factors(self, site: Site) -> Factors:
        table = self._table[:, site.entry]
        return Factors(self._values.view(-1), table, site.edges, site.most_rows, site.experts)

    def load(self, slot: int, packed: Packed) -> None:
        if slot in self._slots and self._sites.each:
            slot -= self._slots.start
            self._values[slot, : len(packed.values)].copy_(packed.values, non_blocking=True)
            _send(self._table[slot], packed.table + slot * self._sites.capacity * self._is_offset)


class Adapters:
    def __init__(
        self, layout: AdapterLayout, model: Decoder, capacity: Capacity, placement: Placement | None
    ) -> None:
        like, count, ranks = model.embedding, capacity.adapter_slots, model.part.layout
        self.layout, self._like = layout, like
        self.on_host: dict[str, tuple[Packed, Packed]] = {}  # by digest
        first = model.part.rank // ranks.tp * count
        self.own_slots = range(first, first + count)
        self._banks = (
            _Bank(layout.dense, self.own_slots, like),
            _Bank(layout.experts, range(ranks.dp * count), like),
        )
        self._by_sequence = np.full(capacity.max_sequences, NO_ADAPTER, np.int32)
        # For a step's tokens, and for its rows' last ones.
        self._buffers = [
            like.new_empty(max(map(self._words, range(1, most + 1))), dtype=torch.int32)
            for most in (capacity.max_step_tokens, capacity.max_rows)
        ]
        self._step, self._filled = AdaptedStep(), AdaptedStep()  # what layers see, and what is due
        self._attach(model, placement if ranks.balances else None)

    def read(self, files: AdapterFiles) -> tuple[Packed, Packed]:
        packed = self.layout.read(files, self._like.dtype)
        if not has_room_for(size := sum(each.values.nbytes for each in packed), spare=0.07):
            raise StartupError(
                f"the host has no room for its {size / 2**20:.0f} MiB a rank. Unload another."
            )
        return self.staged(packed)

    def staged(self, packed: tuple[Packed, Packed]) -> tuple[Packed, Packed]:
        """Return the factors in memory from which the device copies by itself."""
        if not self._like.is_cuda:
            return packed
        dense, experts = (each._replace(values=each.values.pin_memory()) for each in packed)
        return dense, experts

    def follow(self, plan: StepPlan, loads: Sequence[AdapterLoad]) -> None:
        """Loads wait their turn in the stream, so an earlier step may still read the slot."""
        for setup in plan.setups:
            self._by_sequence[setup.slot] = setup.adapter
        for slot, digest in loads:
            for bank, packed in zip(self._banks, self.on_host[digest], strict=True):
                bank.load(slot, packed)

    def fill(self, plan: StepPlan, tokens: int) -> None:
        """Rewrite what a step of this many tokens reads, padding included."""
        by_row, self._filled = self._by_sequence[plan.slots], AdaptedStep()
        lengths = [1] * plan.num_decode_rows + [len(row.token_ids) for row in plan.prefills]
        by_token = np.full(tokens, NO_ADAPTER, np.int32)
        by_token[: plan.num_tokens] = by_row.repeat(lengths)
        self._place(self._buffers[0], by_token)
        if plan.num_tokens > MAX_PIECEWISE_BUCKET:  # the last layer may run only each row's last
            self._place(self._buffers[1], by_row)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make the model's layers add the updates. A replay needs only `fill`."""
        self._step.tiles, self._step.slots = self._filled.tiles, self._filled.slots
        try:
            yield
        finally:
            self._step.tiles, self._step.slots = {}, {}

    def _place(self, buffer: Tensor, slots: NDArray[np.int32]) -> None:
        """Upload the rows' slots, and then their tiles, in one copy."""
        rows, width = len(slots), 1 + tile_size(len(slots))
        words, start = torch.empty(self._words(rows), dtype=torch.int32), _aligned(rows)
        words[:rows] = torch.from_numpy(slots)
        own = np.maximum(slots - self.own_slots.start, NO_ADAPTER)
        fill_tiles(words[start:].view(-1, width), torch.from_numpy(own))
        _send(buffer := buffer[: len(words)], words)
        self._filled.slots[rows] = buffer[:rows]
        self._filled.tiles[rows] = buffer[start:].view(-1, width)

    def _words(self, rows: int) -> int:
        size = tile_size(rows)
        return _aligned(rows) + (1 + size) * count_tiles(rows, 1 + len(self.own_slots), size)

    def _attach(self, model: Decoder, moving: Placement | None) -> None:
        (dense, experts), layout = self._banks, self.layout
        for site in layout.dense.each:
            linear = cast(Linear, model.get_submodule(site.name))
            linear.updates = LinearUpdates(self._step, dense.factors(site))
        sites = {model.get_submodule(site.name): site for site in layout.experts.each}
        for moe in model.each_moe():
            if (own := moe.experts).down in sites:
                factors = (experts.factors(sites[each]) for each in (own.gate_up, own.down))
                held = None if moving is None else moving.held[moe.layer]
                own.updates = ExpertUpdates(self._step, next(factors), next(factors), held)


def _send(target: Tensor, values: Tensor) -> None:
    target.copy_(send_ahead(values.pin_memory() if target.is_cuda else values, target.device))


def _aligned(words: int) -> int:
    """Triton builds another variant of a kernel for an address that is off 16 bytes."""
    return -(-words // 4) * 4
