"""Where a rank keeps its part of an adapter's factors.

An update is cut as its weight is: B by the rank's outputs, and A by its inputs. So an update
joins the sum that its layer makes anyway, and ranks exchange nothing more.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.checkpoint.adapter_files import AdapterFiles
from moesaic.checkpoint.adapter_tensors import Update, read_updates
from moesaic.checkpoint.loader import left_out
from moesaic.checkpoint.names import parameter_forms, stored_tensors
from moesaic.checkpoint.other_formats import MERGE
from moesaic.checkpoint.stored import Form, Submatrix, spans
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.kernels.adapter_inputs import A_OFFSET, ALIGNMENT, B_OFFSET, SEGMENTS
from moesaic.layers.decoder import Decoder
from moesaic.layers.linear import Matrix
from moesaic.layers.mlp import Mlp
from moesaic.layers.moe import RoutedExperts
from moesaic.models.spec import ModelSpec, Part

_DEFAULT_BYTES, _DEFAULT_SLOTS = 2 * 2**30, 16  # at most, unless one slot is larger
_EXPERTS_TARGETS = {
    "experts",
    "gate_proj",
    "up_proj",
    "gate_up_proj",
    "down_proj",
    "w1",
    "w2",
    "w3",
}


class Site(NamedTuple):
    """A matrix that adapters may update."""

    name: str  # of its module in the `Decoder`
    shape: tuple[int, ...]
    edges: tuple[int, ...]  # of its projections' rows
    most_rows: int  # of A
    most_rank: int  # of B
    entry: slice  # in a slot's table

    @property
    def experts(self) -> int | None:
        return self.shape[0] if len(self.shape) == 3 else None

    def sizes(self, rows: int, rank: int) -> tuple[int, int]:
        """Return the values that one matrix's A and B take."""
        *_, outputs, inputs = self.shape
        return _aligned(rows * inputs), _aligned(rank * outputs)


class Packed(NamedTuple):
    """An adapter's factors for some sites, as a slot holds them. Offsets start at 0."""

    values: Tensor
    table: Tensor


class _Piece(NamedTuple):
    name: str  # of the checkpoint's weight
    source: tuple[range, ...]
    target: tuple[range, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class _WithAllExperts(Part):
    def experts(self, total: int) -> tuple[int, ...]:
        return tuple(range(total))


class Sites:
    """The sites that share slots: a rank's linear layers, or its experts."""

    def __init__(self) -> None:
        self.each: list[Site] = []
        self.entries = self.capacity = 0  # of a slot's table, and of its values
        self.offsets: list[int] = []  # the entries that count from the slot's start

    def add(
        self, name: str, shape: tuple[int, ...], edges: tuple[int, ...], rows: int, rank: int
    ) -> None:
        first, self.entries = self.entries, self.entries + SEGMENTS + 2 * (len(edges) - 1)
        self.each.append(site := Site(name, shape, edges, rows, rank, slice(first, self.entries)))
        self.capacity += (site.experts or 1) * sum(site.sizes(rows, rank))
        self.offsets += [first + A_OFFSET, first + B_OFFSET]


class AdapterLayout:
    def __init__(self, spec: ModelSpec, part: Part, settings: Settings) -> None:
        if part.layout.balances:  # any expert may move here
            part = _WithAllExperts(**{x.name: getattr(part, x.name) for x in fields(part)})
        self.part, self.max_rank, self._settings = part, settings.max_lora_rank, settings
        self._model = model = Decoder(spec, part)  # for its shapes and names
        self._names = {
            module: name
            for name, module in model.named_modules()
            if isinstance(module, Matrix) and name.startswith(("stack.", "layer_embedding."))
        }
        self.dense, self.experts = Sites(), Sites()
        self._find_sites()
        if not self.dense.each and not self.experts.each:
            raise StartupError("--lora-target-modules names none of the model's linear layers.")

    def slot_bytes(self, itemsize: int) -> int:
        """Every rank that runs experts needs their factors for the slots of all shards."""
        return itemsize * (self.dense.capacity + self.part.layout.dp * self.experts.capacity)

    def slots(self, itemsize: int) -> int:
        fitting = _DEFAULT_BYTES // self.slot_bytes(itemsize)
        return self._settings.max_loras or min(max(fitting, 1), _DEFAULT_SLOTS)

    def read(self, files: AdapterFiles, dtype: torch.dtype) -> tuple[Packed, Packed]:
        """Return its factors for the dense sites and for the experts', or raise StartupError."""
        unused = tuple(name for name in left_out(self._model) if name.startswith("model."))
        return self.pack(read_updates(files, self.weights, unused), dtype)

    def pack(self, updates: Mapping[str, Update], dtype: torch.dtype) -> tuple[Packed, Packed]:
        updates = {name: each for name, each in updates.items() if each.b.any()}
        pieces = self._pieces({name: self.weights[name] for name in updates})
        sites = {site.name for site in chain(self.dense.each, self.experts.each)}
        for name, update in updates.items():
            self._require_room(name, update, sites)
        dense, experts = (_pack(x, pieces, updates, dtype) for x in (self.dense, self.experts))
        return dense, experts

    def updatable(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the weights that have a site, under transformers' names."""
        pieces = self._pieces(weights := stored_tensors(self._model))
        sites = chain(self.dense.each, self.experts.each)
        return {x.name: weights[x.name].shape for site in sites for x in pieces[site.name]}

    @cached_property
    def weights(self) -> Form:
        """The model's weights, under all the names that they may have."""
        forms = chain.from_iterable(parameter_forms(self._model))
        return {name: stored for form in forms for name, stored in form.items()}

    def _find_sites(self) -> None:
        rank, wanted = self.max_rank, set(self._settings.lora_target_modules)
        pieces = self._pieces(stored_tensors(self._model))
        owners = (x for x in self._model.modules() if isinstance(x, Mlp | RoutedExperts))
        halved = {each.gate_up for each in owners if each.activation.gated}
        for matrix, name in self._names.items():
            height, is_stack = matrix.shape[-2], len(matrix.shape) == 3
            weights = {piece.name for piece in pieces[name]}
            leaves = {each.removesuffix(".weight").rpartition(".")[2] for each in weights}
            if wanted and wanted.isdisjoint(_EXPERTS_TARGETS if is_stack else leaves):
                continue
            if is_stack:  # PEFT gives gate and up together twice the rank
                count = 1 + (matrix in halved)
                edges = tuple(range(0, height + 1, height // count))
                self.experts.add(name, matrix.shape, edges, count * rank, count * rank)
                continue
            starts = sorted((piece.target[0].start, piece.name) for piece in pieces[name])
            inner = [row for (_, before), (row, own) in pairwise(starts) if own != before]
            self.dense.add(name, matrix.shape, (0, *inner, height), len(weights) * rank, rank)

    def _pieces(self, weights: Form) -> dict[str, list[_Piece]]:
        """Return the parts of these weights that the rank holds, by their matrix's name."""
        pieces = defaultdict(list)
        for name, stored in weights.items():
            for index, target in stored.pieces:
                if isinstance(target, Submatrix) and target.matrix in self._names:
                    piece = _Piece(name, spans(index, stored.shape), target.spans)
                    pieces[self._names[target.matrix]].append(piece)
        return pieces

    def _require_room(self, name: str, update: Update, sites: set[str]) -> None:
        module, most = name.removesuffix(".weight"), self.max_rank
        rank = -(-update.b.shape[-1] // (2 if name.endswith("experts.gate_up_proj") else 1))
        if rank > most:
            raise StartupError(f"its {module} has rank {rank}, and --max-lora-rank is {most}.")
        for _, target in self.weights[name].pieces:
            if not isinstance(target, Submatrix) or target.matrix not in self._names:
                raise StartupError(f"it changes {module}, which takes no adapter here. {MERGE}")
            if self._names[target.matrix] not in sites:
                raise StartupError(f"it changes {module}, which --lora-target-modules leaves out.")


def _pack(
    sites: Sites,
    pieces: Mapping[str, Sequence[_Piece]],
    updates: Mapping[str, Update],
    dtype: torch.dtype,
) -> Packed:
    blocks, table, size = [torch.empty(0, dtype=dtype)], [], 0
    for site in sites.each:
        block, b_at, rows, segments = _pack_site(site, pieces.get(site.name, ()), updates, dtype)
        table += [size, size + b_at, block.shape[1], rows, *segments]
        blocks.append(block.flatten())
        size += block.numel()
    if not (values := torch.cat(blocks)).isfinite().all():
        raise StartupError(f"it has values that are not finite in {dtype}.")
    return Packed(values, torch.tensor(table, dtype=torch.int64))


def _pack_site(
    site: Site, pieces: Sequence[_Piece], updates: Mapping[str, Update], dtype: torch.dtype
) -> tuple[Tensor, int, int, list[int]]:
    """Return a row of A and B for each expert, where B starts, A's rows, and the segments."""
    # Segments of one weight read the same rows of A. Experts may differ in rank.
    ranks: dict[int, int] = defaultdict(int)  # by the first segment that reads those rows
    leaders: dict[str, int] = {}
    leader_of: dict[int, int] = {}
    for piece in pieces:
        for segment in _segments(site, piece.target[-2]):
            leader = leaders.setdefault(piece.name, segment)
            if leader_of.setdefault(segment, leader) != leader:
                raise StartupError(f"it changes {piece.name} twice, under different names.")
            ranks[leader] = max(ranks[leader], updates[piece.name].b.shape[-1])
    firsts = {own: sum(ranks[other] for other in ranks if other < own) for own in ranks}
    rows, rank = sum(ranks.values()), max(ranks.values(), default=0)
    *_, outputs, inputs = site.shape
    b_at, b_size = site.sizes(rows, rank)
    block = torch.zeros((site.experts or 1, b_at + b_size), dtype=dtype)
    all_a = block[:, : rows * inputs].unflatten(1, (rows, inputs))
    all_b = block[:, b_at : b_at + rank * outputs].unflatten(1, (rank, outputs))
    for name, source, target in pieces:
        (a, b, scale), first = updates[name], firsts[leaders[name]]
        *stack, height, width = map(_slice, source)
        *into, own_height, own_width = map(_slice, target)
        experts, count = into[0] if into else 0, b.shape[-1]
        all_a[experts, first : first + count, own_width] = a[*stack, :, width]
        all_b[experts, :count, own_height] = b[*stack, height, :].mT.float() * scale
    segments = [
        (firsts[leader_of[n]], ranks[leader_of[n]]) if n in leader_of else (0, 0)
        for n in range(len(site.edges) - 1)
    ]
    return block, b_at, rows, [*chain.from_iterable(segments)]


def _segments(site: Site, rows: range) -> Iterator[int]:
    for n, (start, end) in enumerate(pairwise(site.edges)):
        if start < rows.stop and rows.start < end:
            yield n


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
