"""The one registry of a step's input tensors, for every device and every way of running."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.step import PAGE_SIZE, Capacity, GraphMode, StepPlan, StepShape, pages_for
from moesaic.kernels import ops
from moesaic.kernels.inputs import Dim, HostRows, StepInputs, TokenRuns, registry_of
from moesaic.runner.host_copies import send_ahead, upload
from moesaic.runner.patches import image_ends, positions
from moesaic.runner.slots import Slots

REGISTRY = registry_of(StepInputs)
# These share one allocation, so that one copy uploads them. Token ids come last, so that the copy
# can end with the step's last token.
_PACKED = [name for name, buffer in REGISTRY.items() if buffer.shape == (Dim.ROWS,)] + ["token_ids"]
_ALIGNMENT = 16


class StepBuffers:
    """The static input tensors, which are refilled from each step's plan."""

    def __init__(
        self, capacity: Capacity, hidden_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        sizes = {
            Dim.ROWS: capacity.max_rows,
            Dim.TOKENS: capacity.max_step_tokens,
            Dim.PAGES: pages_for(capacity.max_model_len),
            Dim.HIDDEN: hidden_size,
        }
        blanks = {
            name: torch.full(
                buffer.sizes(sizes),
                buffer.padding,
                dtype=buffer.dtype or dtype,
                device="cpu" if name in _PACKED else device,
            )
            for name, buffer in REGISTRY.items()
        }
        self._spans: dict[str, tuple[slice, np.dtype[Any]]] = {}
        end = 0
        for name in _PACKED:
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
            end = start + blanks[name].nbytes
            self._spans[name] = (slice(start, end), blanks[name].numpy().dtype)
        self._padded = np.zeros(end, np.uint8)
        for name, field in self._fields(self._padded).items():
            field[:] = blanks[name].numpy()
        self._packed = torch.tensor(self._padded, device=device)
        for name, (span, _) in self._spans.items():
            blanks[name] = self._packed[span].view(blanks[name].dtype)
        self.whole = StepInputs(**blanks)  # of the first page group
        by_group = [name for name, buffer in REGISTRY.items() if buffer.by_group]
        self.groups = [self.whole] + [
            self.whole._replace(**{name: blanks[name].clone() for name in by_group})
            for _ in capacity.page_groups[1:]
        ]
        self._has_drafts = capacity.max_drafts > 0
        self._views = lru_cache(512)(self._cut)

    def fill(
        self, plan: StepPlan, shape: StepShape, slots: Slots
    ) -> list[tuple[StepInputs, HostRows]]:
        """Rewrite all that a step of this shape reads, bar the embeddings. It never waits.

        Return the step as each page group sees it.
        """
        decodes, rows, tokens = plan.num_decode_rows, plan.num_rows, shape.tokens_run(plan)
        views = self._views(tokens if shape.mode is GraphMode.DECODE else max(rows, 1), tokens)
        inputs, row_slots = views[0], np.array(plan.slots, np.int64)
        known, page_counts = slots.rows[row_slots], slots.page_counts[0][row_slots]
        # A table is as wide as the longest context, so only the part in use is uploaded. The first
        # group has the most of it, and every group has pages for the tokens that this step runs.
        tables = slots.page_tables[:, :, : page_counts.max(initial=0)]
        pages = tables[0][row_slots]

        size = self._spans["token_ids"][0].start + inputs.token_ids.nbytes
        staged = self._staging(size + pages.nbytes)
        packed = staged.numpy()
        packed[:size], packed[size:] = self._padded[:size], pages.ravel().view(np.uint8)
        fields = self._fields(packed[:size])
        fields["slots"][:rows] = row_slots
        for name in known.dtype.names or ():
            fields[name][:rows] = known[name]
        if guided := list(plan.guided):
            fields["mask_rows"][guided] = len(slots.rows) + np.arange(len(guided))
            fields["masked_below"][guided] = np.iinfo(np.int64).max
        fields["room"][:rows] = page_counts * PAGE_SIZE
        for name in ("decodes", "query_lens", "samples"):
            fields[name][:decodes] = 1
        fields["drafts"][:rows] = 0
        if plan.drafts:
            _place_drafts(np.array(plan.spans), fields)
        first = decodes
        for index, (_, start, token_ids, samples) in enumerate(plan.prefills, decodes):
            fields["query_lens"][index] = length = len(token_ids)
            fields["seq_lens"][index] = start + length
            fields["samples"][index] = samples
            fields["token_ids"][first : first + length] = token_ids
            first += length
        fields["query_ends"][:rows] = fields["query_lens"][:rows].cumsum()
        snapshots = _place_snapshots(plan, row_slots, fields)

        prefill, tiled = slice(decodes, rows), shape.tiled or plan.drafts > 0
        host = HostRows(
            num_decodes=decodes,
            query_lens=fields["query_lens"][prefill],
            seq_lens=fields["seq_lens"][prefill],
            page_table=pages[prefill],
            states=fields["states"][prefill],
            snapshots=snapshots,
            verifies=tiled and self._has_drafts,
            decode_runs=_decode_runs(plan, fields["room"]) if tiled else None,
        )
        self._send(staged, size, inputs, pages.shape, slots)
        groups = [(inputs, host)]
        for number in range(1, len(views)):  # these send only their table
            pages = tables[number][row_slots]
            staged = self._staging(pages.nbytes)
            staged.numpy()[:] = pages.ravel().view(np.uint8)
            self._send(staged, 0, views[number], pages.shape, slots)
            groups.append((views[number], host._replace(page_table=pages[prefill])))
        self._place_images(plan, slots, inputs)
        return groups

    def _send(
        self, staged: Tensor, size: int, inputs: StepInputs, corner: tuple[int, ...], slots: Slots
    ) -> None:
        """Upload `size` bytes of packed fields and a corner of a page table, and locate tokens."""
        arrived = send_ahead(staged, self._packed.device).view(torch.int32)
        fields = self._packed[:size].view(torch.int32)
        ops.unpack_inputs(fields, inputs.page_table, arrived, *corner)
        ops.locate_tokens(inputs, slots.state)

    def _place_images(self, plan: StepPlan, slots: Slots, inputs: StepInputs) -> None:
        first = plan.num_decode_rows
        for slot, start, token_ids, _ in plan.prefills:
            count = len(token_ids)
            own, end = slice(first, first + count), start + count
            if (images := slots.mrope_images[slot]) and start < images[-1].end:
                upload(inputs.positions[:, own], positions(images, start, end))
            if (images := slots.whole_images[slot]) and start < images[-1].end:
                upload(inputs.image_ends[own], image_ends(images, start, end))
            first += count

    def _cut(self, rows: int, tokens: int) -> list[StepInputs]:
        cuts: dict[Dim | int, slice] = {Dim.ROWS: slice(rows), Dim.TOKENS: slice(tokens)}
        return [
            StepInputs._make(
                tensor[tuple(cuts.get(dim, slice(None)) for dim in buffer.shape)]
                for tensor, buffer in zip(group, REGISTRY.values(), strict=True)
            )
            for group in self.groups
        ]

    def _fields(self, packed: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        return {name: packed[span].view(dtype) for name, (span, dtype) in self._spans.items()}

    def _staging(self, size: int) -> Tensor:
        # New for each step: torch reuses pinned memory only once its upload has happened.
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._packed.is_cuda)


def rows_of(inputs: StepInputs, rows: slice) -> StepInputs:
    """Return the inputs of some rows. What is by token stays whole."""
    by_row = (name for name, buffer in REGISTRY.items() if buffer.shape[0] is Dim.ROWS)
    return inputs._replace(**{name: getattr(inputs, name)[rows] for name in by_row})


def _place_drafts(spans: NDArray[np.int64], fields: dict[str, NDArray[Any]]) -> None:
    firsts, rows = spans.cumsum() - spans, spans.sum()
    fields["drafts"][:rows] = -1
    fields["drafts"][firsts] = spans - 1
    fields["draft_index"][:rows] = np.arange(rows) - firsts.repeat(spans)


def _decode_runs(plan: StepPlan, room: NDArray[np.int64]) -> TokenRuns:
    """A prefix may name slots that have no row, as in a drafter's passes."""
    counts = np.array(plan.spans, np.int64)
    firsts = counts.cumsum() - counts
    numbers = {row.slot: n for n, row in enumerate(plan.decodes)} if plan.prefixes else {}
    prefixes = [
        ([numbers[slot] for slot in slots if slot in numbers], length)
        for slots, length in plan.prefixes
    ]
    return TokenRuns(firsts, counts, room[firsts], prefixes)


def _place_snapshots(
    plan: StepPlan, row_slots: NDArray[np.int64], fields: dict[str, NDArray[Any]]
) -> dict[int, int]:
    """Return the prefills' snapshots by token. Only the device can place those of other rows."""
    by_token = {}
    for slot, length, state in plan.snapshots:
        rows = np.flatnonzero(row_slots == slot)
        if fields["decodes"][rows[0]]:
            fields["snapshot_lens"][rows], fields["snapshot_states"][rows] = length, state
        else:
            still_to_come = fields["seq_lens"][rows[0]] - length
            by_token[int(fields["query_ends"][rows[0]] - 1 - still_to_come)] = state
    return by_token
