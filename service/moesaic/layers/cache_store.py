"""What a rank's layers keep of earlier tokens, on the device."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from moesaic.core.step import PAGE_SIZE, Capacity, pages_for
from moesaic.kernels.inputs import HostRows, StepInputs
from moesaic.layers.compressed_pages import CompressedPages
from moesaic.layers.pages import KvPages, LatentPages
from moesaic.layers.rotary import rotary_table
from moesaic.layers.routed_pages import RoutedPages
from moesaic.layers.states import RecurrentStates
from moesaic.models.spec import (
    STREAMS,
    AttentionSpec,
    CompressedSpec,
    LatentSpec,
    ModelSpec,
    Op,
    RecurrentSpec,
)


class CacheStore:
    """A rank's KV cache and recurrent states.

    Layers of one kind share an object, which plans a step once for them all.
    """

    def __init__(self, spec: ModelSpec, capacity: Capacity, like: Tensor) -> None:
        """`spec` has this rank's sizes."""
        positions = pages_for(capacity.max_model_len) * PAGE_SIZE
        angles = {rope: rotary_table(rope, positions, like.device) for rope in spec.ropes}
        # These four are by layer.
        self.keys_and_values: dict[int, KvPages] = {}
        self.latents: dict[int, LatentPages] = {}
        self.compressed: dict[int, CompressedPages] = {}
        self.recurrent: dict[int, RecurrentStates] = {}
        self.paged: list[KvPages | LatentPages] = []
        self._compressed: list[CompressedPages] = []  # each has pages in several groups
        self._recurrent: list[RecurrentStates] = []
        self._added_pages: dict[int, list[Tensor]] = defaultdict(list)  # by group
        self._page_counts = [group.num_pages for group in capacity.page_groups]
        # The last pass's residual streams, if the MTP head goes on from them.
        shape = (capacity.max_step_tokens, STREAMS, spec.hidden_size)
        self.streams = like.new_zeros(shape) if spec.drafts_from_streams else None
        self.routed: RoutedPages | None = None
        if capacity.routed:
            self.routed = RoutedPages(capacity.routed, spec, capacity, like)
            self.add_pages(self.routed.pages)

        kinds: dict[Op, dict[int, Op]] = defaultdict(dict)
        for each in spec.running_sublayers:
            kinds[each.op.kind][each.layer] = each.op
        for kind, layers in kinds.items():
            if isinstance(kind, AttentionSpec):
                specs = {n: op for n, op in layers.items() if isinstance(op, AttentionSpec)}
                self.paged.append(kv := KvPages(kind, specs, angles, spec, capacity, like))
                self.keys_and_values |= dict.fromkeys(layers, kv)
            elif isinstance(kind, LatentSpec):
                own = {n: op for n, op in layers.items() if isinstance(op, LatentSpec)}
                latents = LatentPages(kind, own, angles[kind.rope], spec, capacity, like)
                self.paged.append(latents)
                self.latents |= dict.fromkeys(layers, latents)
            elif isinstance(kind, CompressedSpec):
                alike = {n: op for n, op in layers.items() if isinstance(op, CompressedSpec)}
                compressed = CompressedPages(kind, alike, angles[kind.rope], spec, capacity, like)
                self._compressed.append(compressed)
                self.compressed |= dict.fromkeys(layers, compressed)
            elif isinstance(kind, RecurrentSpec):
                states = RecurrentStates(kind, layers, spec.norm.eps, capacity, like)
                self._recurrent.append(states)
                self.recurrent |= dict.fromkeys(layers, states)

    def add_pages(self, tensor: Tensor, group: int = 0) -> Tensor:
        """List another tensor that has a row for each page of a group. Returns it."""
        assert len(tensor) == self._page_counts[group]
        self._added_pages[group].append(tensor)
        return tensor

    def pages_of(self, group: int) -> list[Tensor]:
        """Return every tensor whose first dimension is this group's page: all that a hit reads."""
        own = [tensor for kind in self.paged if kind.group == group for tensor in kind.pages]
        own += [x for kind in self._compressed for x, where in kind.held if where == group]
        return own + self._added_pages[group]

    @property
    def pages(self) -> list[Tensor]:
        """The layers' tensors whose first dimension is the page."""
        compressed = [each.pages for kind in self._compressed for each in kind.held]
        return [tensor for kind in self.paged for tensor in kind.pages] + compressed

    @property
    def snapshots(self) -> list[Tensor]:
        """The parts of `states` that a snapshot consists of."""
        return [tensor for kind in self._recurrent for tensor in kind.snapshots]

    @property
    def states(self) -> list[Tensor]:
        """Every tensor whose second dimension is the recurrent state, after the layer."""
        return [tensor for kind in self._recurrent for tensor in kind.states]

    @property
    def backend_names(self) -> str:
        names = [kind.backend.name for kind in self.paged]
        return ", ".join(dict.fromkeys(names + [kind.backend_name for kind in self._compressed]))

    def last_states(self, hidden: Tensor) -> Tensor:
        """Return what an MTP head reads of the pass that wrote these hidden states."""
        return hidden if self.streams is None else self.streams[: len(hidden)].flatten(1)

    def prepare(self, groups: Sequence[tuple[StepInputs, HostRows]]) -> None:
        """Plan a step, outside any graph. `groups` has the step as each page group sees it."""
        self.group_inputs = [inputs for inputs, _ in groups]
        for pages in self.paged:
            pages.prepare(*groups[pages.group])
        for compressed in self._compressed:
            compressed.prepare(groups)
        for states in self._recurrent:
            states.prepare(*groups[0])

    def focus(self, groups: Sequence[StepInputs], first_token: int) -> None:
        """Turn to some rows of a decode step, which attend without tiles. It fits in a graph."""
        rows = HostRows.of_decodes(len(groups[0].slots), first_token)
        self.prepare([(inputs, rows) for inputs in groups])

    def copy_state(self, source: int, target: int) -> None:
        for part in self.snapshots:
            part[:, target] = part[:, source]
