"""The caches of compressed attention, and a step's path through its kernels.

An unfinished entry has no state of its own. Its tokens' sources are in a window's pages, and the
token that completes it pools them. So it survives whatever keys do, and a rejected draft's entry is
written again before anything reads it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.core.step import PAGE_SIZE, Capacity, GraphMode, pages_for
from moesaic.graphs.recorder import GraphBreak
from moesaic.kernels import ops
from moesaic.kernels.compressed_inputs import CompressedCache, IndexQueries, Paged, Pooling
from moesaic.kernels.inputs import FP8, HostRows, StepInputs
from moesaic.models.spec import CompressedSpec, ModelSpec, PageSpec

_SCORED_AT_ONCE = 256  # tokens of the longest context. Shorter ones share the same scratch.
_SCORES_ALIGNMENT = 16


class _Held(NamedTuple):
    pages: Tensor
    group: int


class CompressedPages:
    """The paged keys, sources and entries of compressed attention layers of one kind."""

    def __init__(
        self,
        kind: CompressedSpec,
        layers: Mapping[int, CompressedSpec],
        angles: Tensor,
        model: ModelSpec,
        capacity: Capacity,
        like: Tensor,
    ) -> None:
        self._kind, self._layers, self._angles, self._eps = kind, layers, angles, model.norm.eps
        self._draft_layer = model.num_layers
        self.backend_name = "Triton" if like.is_cuda else "torch"
        self.held: list[_Held] = []  # all that it has allocated
        self._caches: dict[int, dict[str, _Held]] = {}
        last: dict[str, _Held] = {}
        for layer, op in layers.items():
            own = op.named_caches().items()
            new = {name: _allocate(each, model, capacity, like) for name, each in own}
            self.held += new.values()
            self._caches[layer] = last = last | new  # only a first turn has new entries
        # Static, because the call at a graph break reads some and writes others.
        tokens = capacity.max_step_tokens
        self.asked = like.new_zeros((tokens, kind.queries_size))
        self._results = like.new_zeros((tokens, kind.heads, kind.head_dim))
        self._indexing, self._chosen = None, None
        if indexer := kind.indexer:
            queries = like.new_zeros((tokens, indexer.heads, indexer.head_dim))
            self._indexing = IndexQueries(queries, like.new_zeros(queries.shape[:2]))
            self._chosen = like.new_empty((tokens, indexer.top_k), dtype=torch.int32)
            self._widest = _scores_width(kind, capacity.max_model_len)
            self._scores = like.new_empty(_SCORED_AT_ONCE * self._widest, dtype=torch.float32)

    def prepare(self, groups: Sequence[tuple[StepInputs, HostRows]]) -> None:
        self._inputs, self._host = [inputs for inputs, _ in groups], groups[0][1]

    def store(
        self, layer: int, asked: Tensor | None, key: Tensor, gain: Tensor, pooled: Tensor | None
    ) -> None:
        """Cache the tokens' keys and sources. `asked` is their rows of ours, if they attend."""
        tokens, indexing = len(key), self._indexing
        indexing = indexing and IndexQueries(*(each[:tokens] for each in indexing))
        cache, rest = self._cache(layer), (key, gain, pooled, self._angles, self._eps)
        ops.cache_shared_keys(cache.keys, cache.sources, indexing, asked, *rest)

    def attend(
        self,
        layer: int,
        sinks: Tensor,
        poolings: Sequence[Pooling],
        tokens: int,
        mode: GraphMode,
        graph_break: GraphBreak,
    ) -> Tensor:
        """Attend for the tokens that were stored last. `poolings` ends with the indexer's."""
        if mode is GraphMode.DECODE or layer == self._draft_layer:
            self._attend(layer, sinks, poolings, tokens)
        else:
            graph_break(partial(self._attend, layer, sinks, poolings))
        return self._results[:tokens]

    def _cache(self, layer: int) -> CompressedCache:
        held = self._caches[layer].items()
        return CompressedCache(**{name: Paged(x, self._inputs[group]) for name, (x, group) in held})

    def _attend(
        self, layer: int, sinks: Tensor, poolings: Sequence[Pooling], decodes: int | None = None
    ) -> None:
        """Given `decodes`, the step has nothing else, and the host's rows are not read."""
        cache, op, tokens = self._cache(layer), self._layers[layer], decodes
        if tokens is None:
            tokens = self._host.num_decodes + int(self._host.query_lens.sum())
        if not tokens:
            return
        targets = (cache.newest or cache.entries, cache.index_keys)
        for entries, pooling in zip(targets, poolings, strict=False):
            if entries and cache.sources:
                ops.compress(entries, cache.sources, pooling, self._angles, self._eps)
        if cache.entries and cache.newest:
            ops.shelve_entries(cache.entries, cache.newest, op.ratio, op.turn)
        if cache.index_keys:
            decodes = decodes or self._host.num_decodes
            self._choose(cache.index_keys, range(decodes), self._widest)
            if decodes < tokens:
                width = _scores_width(op, int(self._host.seq_lens.max()))
                self._choose(cache.index_keys, range(decodes, tokens), width)
        first_key = int(layer == self._draft_layer)  # it has no position 0
        rest = cache, self._chosen, sinks, self._angles, op, self._eps, first_key
        ops.compressed_attention(self._results[:tokens], self.asked[:tokens], *rest)

    def _choose(self, keys: Paged, tokens: range, width: int) -> None:
        assert self._indexing is not None
        assert self._chosen is not None
        most, inputs = len(self._scores) // width, keys.inputs
        scores = self._scores[: most * width].view(most, width)
        for first in tokens[::most]:
            own = slice(first, min(first + most, tokens.stop))
            asking = self._indexing.queries[own], self._indexing.head_weights[own], keys.pages
            places = inputs.page_table, inputs.token_rows[own], inputs.key_counts[own]
            ops.choose_keys(self._chosen[own], scores, *asking, *places)


def scratch_bytes(spec: CompressedSpec, capacity: Capacity) -> int:
    """Return the size of the indexer's scores and lists."""
    if spec.indexer is None:
        return 0
    scores = _SCORED_AT_ONCE * _scores_width(spec, capacity.max_model_len)
    return 4 * (scores + capacity.max_step_tokens * spec.indexer.top_k)


def _scores_width(spec: CompressedSpec, length: int) -> int:
    entries = pages_for(length) * PAGE_SIZE // spec.ratio
    return entries + -entries % _SCORES_ALIGNMENT


def _allocate(cache: PageSpec, model: ModelSpec, capacity: Capacity, like: Tensor) -> _Held:
    """No kernel reads an entry that was not written, so the pages start as they are."""
    group, dtype = capacity.group_of(cache.window), like.dtype
    shape = (capacity.page_groups[group].num_pages, PAGE_SIZE // cache.ratio, *cache.shape)
    pages = like.new_empty(shape, dtype=FP8 if model.fp8_cache and not cache.exact else dtype)
    return _Held(pages, group)
