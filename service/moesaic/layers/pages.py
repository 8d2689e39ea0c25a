"""The KV cache of attention layers of one kind, and a step's path through their back end."""

from collections.abc import Mapping
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from moesaic.core.step import PAGE_SIZE, Capacity, GraphMode
from moesaic.graphs.recorder import GraphBreak
from moesaic.kernels import ops
from moesaic.kernels.attention import AttentionBackend
from moesaic.kernels.backends import choose_attention, choose_latent_attention
from moesaic.kernels.inputs import (
    FP8,
    HostRows,
    Indexing,
    KvCache,
    Latents,
    Rotary,
    StepInputs,
    ValueOptions,
)
from moesaic.kernels.pool_inputs import Pools, PoolWeights
from moesaic.models.spec import (
    AttentionSpec,
    CacheScales,
    IndexerSpec,
    LatentSpec,
    ModelSpec,
    PageSpec,
    RopeSpec,
)
from moesaic.models.spec.latent import Selection

Memory = TypeVar("Memory")


class _Pages(Generic[Memory]):
    """The base of paged caches. Rejected drafts need no undoing: keys past a length are unread."""

    def __init__(
        self,
        kind: AttentionSpec | LatentSpec,
        model: ModelSpec,
        capacity: Capacity,
        like: Tensor,
        backend: AttentionBackend[Memory],
    ) -> None:
        self.backend = backend
        self.pages: list[Tensor] = []  # all that it has allocated
        self.group = capacity.group_of(kind.caches()[0].window)
        self._num_pages = capacity.page_groups[self.group].num_pages
        self._draft_layer = model.num_layers
        self._dtype = FP8 if model.fp8_cache else like.dtype
        self.scales = list(model.cache_scales or (None,) * (model.num_layers + 1))
        self.unscaled: list[int] = []  # the layers whose FP8 pages have no scales in the checkpoint
        self._stored: dict[int, list[Tensor]] = {}
        # Static, because the call at a graph break reads the one and writes the other.
        scratch = (capacity.max_step_tokens, kind.heads)
        self._queries = like.new_zeros((*scratch, kind.head_dim))
        self._results = like.new_zeros((*scratch, kind.value_dim))

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        self._inputs = inputs  # with its own group's page table and cache indices
        self.backend.prepare(inputs, host)
        decodes, prefills = host.num_decodes, int(host.query_lens.sum())
        parts = ((self.backend.decode, 0, decodes), (self.backend.prefill, decodes, prefills))
        self._calls = [
            partial(attend, self._results[first : first + n], self._queries[first : first + n])
            for attend, first, n in parts
            if n > 0
        ]

    def stored(self, layer: int) -> list[Tensor]:
        """Return the pages that a layer's scales apply to: its keys', then any values'."""
        return self._stored[layer]

    def rescale(self, layer: int, scales: CacheScales) -> None:
        """Change a layer's scales, before any graph or sequence has used them."""
        self.scales[layer] = scales

    def _allocate_scaled(self, layer: int, *caches: PageSpec) -> list[Tensor]:
        if self._dtype == FP8 and self.scales[layer] is None:
            self.scales[layer] = CacheScales(1.0, 1.0)
            self.unscaled.append(layer)
        self._stored[layer] = [self._allocate(cache) for cache in caches]
        return self._stored[layer]

    def _allocate(self, cache: PageSpec) -> Tensor:
        like = self._queries
        # GPU kernels read whole pages and mask by multiplying, so a stray NaN would spread.
        # On the CPU, untouched pages take no memory.
        allocate = like.new_zeros if like.is_cuda else like.new_empty
        shape = (self._num_pages, PAGE_SIZE // cache.ratio, *cache.shape)
        self.pages.append(allocate(shape, dtype=like.dtype if cache.exact else self._dtype))
        return self.pages[-1]

    def _attend(
        self, layer: int, memory: Memory, tokens: int, mode: GraphMode, graph_break: GraphBreak
    ) -> Tensor:
        """Attend with the queries that were stored last."""
        queries, results = self._queries[:tokens], self._results[:tokens]
        if layer == self._draft_layer:  # it only decodes, and has no position 0
            self.backend.decode(results, queries, memory, first_key=1)
        elif mode is GraphMode.DECODE:
            self.backend.decode(results, queries, memory)
        else:
            graph_break(partial(self._run_calls, memory))
        return results.flatten(1)

    def _run_calls(self, memory: Memory) -> None:
        for call in self._calls:
            call(memory)


class KvPages(_Pages[KvCache]):
    """The paged keys and values of attention layers of one kind."""

    def __init__(
        self,
        kind: AttentionSpec,
        layers: Mapping[int, AttentionSpec],
        angles: Mapping[RopeSpec, Tensor],
        model: ModelSpec,
        capacity: Capacity,
        like: Tensor,
    ) -> None:
        self._grouped = backend = choose_attention(
            kind, capacity, like.device, like.dtype, fp8_cache=model.fp8_cache
        )
        super().__init__(kind, model, capacity, like, backend)
        keys, values = kind.caches()
        self._caches: dict[int, KvCache] = {}
        for n, own in layers.items():
            if own.reads_layer is None:
                own_keys, own_values = self._allocate_scaled(n, keys, values)
                self._caches[n] = KvCache(own_keys, own_values, scales=self.scales[n])
            else:
                self._caches[n] = self._caches[own.reads_layer]
        ropes = {n: own.rope for n, own in layers.items()}
        no_pairs = Rotary(like.new_empty((capacity.max_model_len, 0), dtype=torch.float32))
        self._rotaries = {
            n: Rotary(angles[rope], rope.mrope, bool(rope.whole_dim)) if rope else no_pairs
            for n, rope in ropes.items()
        }
        self._values = {
            n: ValueOptions(kind.value_norm, kind.keys_as_values, own.reads_layer is not None)
            for n, own in layers.items()
        }
        self._eps = model.norm.eps

    def rescale(self, layer: int, scales: CacheScales) -> None:
        super().rescale(layer, scales)
        old = self._caches[layer]
        readers = [n for n, cache in self._caches.items() if cache is old]
        self._caches |= dict.fromkeys(readers, old._replace(scales=scales))

    def store(
        self, layer: int, projected: Tensor, norm: Tensor | None, *, only_keys: bool = False
    ) -> None:
        """With `only_keys`, `projected` has one query, which is dropped."""
        queries, cache = self._queries[: len(projected)], self._caches[layer]
        if only_keys:
            queries = queries.new_empty(queries[:, :1].shape)
        rotary, eps = self._rotaries[layer], self._eps
        ops.rotate_and_cache(
            queries, cache, projected, self._inputs, rotary, norm, eps, self._values[layer]
        )

    def attend(
        self,
        layer: int,
        sinks: Tensor | None,
        tokens: int,
        mode: GraphMode,
        graph_break: GraphBreak,
    ) -> Tensor:
        return self._attend(layer, self._cache(layer, sinks), tokens, mode, graph_break)

    def attend_for(self, wanted: Tensor, layer: int, sinks: Tensor | None, tokens: int) -> Tensor:
        """Attend for a token of each row, outside any graph. The others' results mean nothing."""
        self._grouped.attend_for(wanted, self._results, self._queries, self._cache(layer, sinks))
        return self._results[:tokens].flatten(1)

    def _cache(self, layer: int, sinks: Tensor | None) -> KvCache:
        return self._caches[layer] if sinks is None else self._caches[layer]._replace(sinks=sinks)


class LatentPages(_Pages[Latents]):
    """The paged latents of MLA layers of one kind, and their indexers' keys."""

    def __init__(
        self,
        kind: LatentSpec,
        layers: Mapping[int, LatentSpec],
        angles: Tensor,
        model: ModelSpec,
        capacity: Capacity,
        like: Tensor,
    ) -> None:
        backend = choose_latent_attention(
            kind, capacity, like.device, like.dtype, fp8_cache=model.fp8_cache
        )
        super().__init__(kind, model, capacity, like, backend)
        self.angles, self._interleaved, caches = angles, kind.interleaved, kind.caches()
        self._caches = {layer: self._allocate_scaled(layer, caches[0])[0] for layer in layers}
        self._eps, self._max_rows = kind.norm_eps, capacity.max_rows
        self.indexing: dict[int, Indexing] = {}
        self._pools: dict[int, Pools] = {}
        if indexer := kind.indexer:
            queries = like.new_zeros((capacity.max_step_tokens, indexer.heads, indexer.head_dim))
            weights = like.new_zeros(queries.shape[:2])
            for layer, op in layers.items():
                if own := op.own_indexer:
                    once = own.selection is Selection.FIRST_DRAFT
                    keys, *members = map(self._allocate, own.caches())
                    self.indexing[layer] = Indexing(keys, queries, weights, once)
                    if ring := own.ring_size(capacity.max_drafts):
                        members = [like.new_zeros((capacity.max_sequences, ring, 2 * own.head_dim))]
                    if own.pool:
                        self._pools[layer] = Pools(keys, members[0], own.shifted)

    def pool(
        self,
        layer: int,
        projected: Tensor,
        weights: PoolWeights,
        inputs: StepInputs,
        mode: GraphMode,
    ) -> None:
        """Add the step's tokens to their pools, and note their indexer heads' weights."""
        # A piecewise graph is replayed with any number of rows, so it must see all that may be.
        if mode is not GraphMode.DECODE:
            slots, table = (
                each.as_strided((self._max_rows, *each.shape[1:]), each.stride())
                for each in (inputs.slots, inputs.page_table)
            )
            inputs = inputs._replace(slots=slots, page_table=table)
        out = self.indexing[layer].head_weights[: len(projected)]
        ops.pool_keys(out, self._pools[layer], projected, weights, inputs, IndexerSpec.NORM_EPS)

    def store(
        self, layer: int, query: Tensor, latent: Tensor, gain: Tensor, inputs: StepInputs
    ) -> None:
        queries, cache = self._queries[: len(query)], self._caches[layer]
        rest = self.angles, self._interleaved, self._eps, self.scales[layer]
        ops.cache_latents(queries, cache, query, latent, gain, inputs, *rest)

    def attend(
        self, layer: int, expansion: Tensor, tokens: int, mode: GraphMode, graph_break: GraphBreak
    ) -> Tensor:
        memory = Latents(
            self._caches[layer], expansion, self.indexing.get(layer), self.scales[layer]
        )
        return self._attend(layer, memory, tokens, mode, graph_break)
