"""The back end for latent attention that runs everywhere.

The absorbed form moves the queries into the space of the latents, and reads the cache as it is. The
expanded form first makes every head's keys and values, which pays once a row has many queries.
"""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.core.step import PAGE_SIZE, Capacity, pages_for
from moesaic.kernels import ops
from moesaic.kernels.inputs import HostRows, Indexing, Latents, StepInputs
from moesaic.kernels.reference.latent import MOST_TOKENS
from moesaic.kernels.tile_plan import CPU_WIDTHS, TilePlanner, Tiles, Widths
from moesaic.models.spec import IndexerSpec, LatentSpec

# These bound a prefill's scratch, however long the context.
_MOST_HEADS_AT_ONCE = 32
_KEYS_AT_ONCE = 8192  # that a GPU expands, or a step's tokens if they are more
_MOST_ON_CPU = 2048  # keys, and so queries: it holds the scores of all their pairs


class PromptRow(NamedTuple):
    number: int  # among the step's prefill rows
    tokens: slice  # of the step's prefill tokens
    length: int


class LatentBackend:
    """Runs MLA, and chooses for each prefill row the absorbed, expanded or sparse form."""

    def __init__(
        self, spec: LatentSpec, capacity: Capacity, device: torch.device, dtype: torch.dtype
    ) -> None:
        on_gpu = device.type == "cuda"
        self.name = "Triton" if on_gpu else "torch"
        self._latent, self._scale = spec, spec.scale
        self._heads_at_once = _heads_at_once(spec)
        self._keys_at_once = _keys_at_once(capacity, on_gpu)
        self._attend_each: Callable[..., None] = ops.latent_attention
        self._most_dense: float = math.inf
        if indexer := spec.indexer:
            self._most_dense, tokens = indexer.most_seen, capacity.max_step_tokens
            keys = pages_for(capacity.max_model_len) * PAGE_SIZE // indexer.tokens_per_key
            self._scores = torch.empty((MOST_TOKENS, keys), device=device)
            # Each token's keys, from the last layer that chose.
            self._all_chosen = self._scores.new_empty(
                (tokens, _list_width(indexer)), dtype=torch.int32
            )
            if indexer.pool:
                self._best_pools = self._all_chosen.new_empty(
                    (tokens, indexer.top_k // indexer.pool)
                )
                self._all_ends = self._all_chosen.new_empty(tokens, dtype=torch.int64)
        widths = tile_widths(spec, device, dtype)
        self._planner = TilePlanner(widths, capacity.max_rows, device) if widths else None

    def prepare(self, inputs: StepInputs, host: HostRows) -> None:
        self._inputs, self._first_prefill = inputs, host.num_decodes
        self._tiles = self._planner.for_decodes(inputs, host) if self._planner else None
        if indexer := self._latent.indexer:
            self._chosen = self._all_chosen[host.first_token :]
            if indexer.pool:
                self._ends = self._all_ends[host.first_token :]
        self._expanded: list[PromptRow] = []
        self._absorbed: list[PromptRow] = []
        self._sparse: list[PromptRow] = []
        end, enough = 0, _queries_worth_expanding(self._latent)
        for index, (count, length) in enumerate(zip(host.query_lens, host.seq_lens, strict=True)):
            start, end = end, end + int(count)
            row = PromptRow(index, slice(start, end), int(length))
            dense = self._expanded if count >= enough else self._absorbed
            (self._sparse if length > self._most_dense else dense).append(row)

    def decode(self, out: Tensor, query: Tensor, layer: Latents, first_key: int = 0) -> None:
        if self._tiles is None or self._latent.indexer:  # then each token has keys of its own
            self._attend_one_by_one(out, query, layer, 0, first_key, self._tiles)
            return
        inputs, tokens = self._inputs, slice(len(query))
        places = (inputs.page_table, inputs.token_rows[tokens], inputs.key_counts[tokens])
        self._attend_cached(
            out, query, layer, ops.tiled_latent_attention, (*places, self._tiles), first_key
        )

    def prefill(self, out: Tensor, query: Tensor, layer: Latents) -> None:
        self._prefill_one_by_one(out, query, layer, self._sparse)
        if self._absorbed:
            self._prefill_absorbed(out, query, layer)
        for row in chain.from_iterable(map(self._pieces, self._expanded)):
            for heads in self._head_groups(query):
                part = layer._replace(expansion=layer.expansion[heads])
                self._expand(out[row.tokens, heads], query[row.tokens, heads], part, row)

    def _pieces(self, row: PromptRow) -> Iterator[PromptRow]:
        """Split a row so that a piece's own keys fit one chunk. On a GPU it stays whole."""
        for start in range(row.tokens.start, row.tokens.stop, self._keys_at_once):
            end = min(start + self._keys_at_once, row.tokens.stop)
            yield PromptRow(row.number, slice(start, end), row.length - (row.tokens.stop - end))

    def _prefill_absorbed(self, out: Tensor, query: Tensor, layer: Latents) -> None:
        self._prefill_one_by_one(out, query, layer, self._absorbed)

    def _prefill_one_by_one(
        self, out: Tensor, query: Tensor, layer: Latents, rows: list[PromptRow]
    ) -> None:
        for run in _runs_of(rows):
            self._attend_one_by_one(out[run], query[run], layer, self._first_prefill + run.start, 0)

    def _attend_one_by_one(
        self,
        out: Tensor,
        query: Tensor,
        layer: Latents,
        first: int,
        first_key: int,
        tiles: Tiles | None = None,
    ) -> None:
        """Attend token by token, in the absorbed form. They start at `first` in the step."""
        inputs = self._inputs
        for start in range(0, len(query), MOST_TOKENS):
            own = slice(start, min(start + MOST_TOKENS, len(query)))
            tokens = slice(first + own.start, first + own.stop)
            counts, chosen = inputs.key_counts[tokens], None
            places = (inputs.page_table, inputs.token_rows[tokens])
            if indexer := self._latent.indexer:
                chosen = self._chosen[tokens]
                if layer.indexing is not None:
                    counts = self._choose(tokens, layer.indexing, indexer.pool, first_key, tiles)
                if indexer.pool:
                    counts = self._ends[tokens]
            keys = (*places, counts, chosen)
            self._attend_cached(out[own], query[own], layer, self._attend_each, keys, first_key)

    def _attend_cached(
        self,
        out: Tensor,
        query: Tensor,
        layer: Latents,
        attend: Callable[..., None],
        keys: tuple[object, ...],
        first_key: int,
    ) -> None:
        """Absorb, with the cache's scale. `keys` tell `attend` what to read."""
        scale = self._scale * layer.scales.keys if layer.scales else self._scale
        self._absorb(out, query, layer.expansion, attend, layer.cache, *keys, scale, first_key)
        if layer.scales:
            out.mul_(layer.scales.keys)

    def _choose(
        self, tokens: slice, by: Indexing, pool: int | None, first_key: int, tiles: Tiles | None
    ) -> Tensor:
        """List the keys that the tokens attend to. Return the counts of those they chose from."""
        inputs, chosen, first = self._inputs, self._chosen[tokens], tokens.start
        places = (inputs.page_table, inputs.token_rows[tokens])
        asking = (self._scores, by.queries[tokens], by.head_weights[tokens], by.keys, *places)
        to_score = counts = inputs.key_counts[tokens]
        if pool and first_key:  # a shifted pool ends at the first position of its entry
            to_score = counts + (pool - 1)
        if by.first_draft_only:
            earlier = inputs.draft_index[tokens]
            to_score, counts = to_score.masked_fill(earlier > 0, -1), counts - earlier
        if pool:
            best = self._best_pools[tokens]
            ops.choose_keys(
                best, *asking, to_score, first_key, by_number=True, tiles=tiles, first_token=first
            )
            ops.list_members(chosen, self._ends[tokens], best, *places, counts, pool, first_key)
        else:
            ops.choose_keys(chosen, *asking, to_score, first_key, tiles=tiles, first_token=first)
        return counts

    def _absorb(
        self,
        out: Tensor,
        query: Tensor,
        expansion: Tensor,
        attend: Callable[..., None],
        *rest: object,
    ) -> None:
        nope = self._latent.nope_dim
        absorbed = query.new_empty((*query.shape[:2], self._latent.rank))
        mixed = torch.empty_like(absorbed)
        ops.linear_by_head(absorbed, query[..., :nope], expansion[:, :nope])
        attend(mixed, absorbed, query[..., nope:], *rest)
        ops.linear_by_head(out, mixed, expansion[:, nope:].transpose(1, 2))

    def _expand(self, out: Tensor, query: Tensor, layer: Latents, row: PromptRow) -> None:
        """Attend in the expanded form, from the last chunk of keys back. Only that is masked."""
        pages = self._inputs.page_table[self._first_prefill + row.number]
        chunks = (
            self._keys_and_values(layer, pages, max(end - self._keys_at_once, 0), end)
            for end in range(row.length, 0, -self._keys_at_once)
        )
        total, log_sums = self._attend_expanded(query, *next(chunks), causal=True)
        for keys, values in chunks:
            part, part_sums = self._attend_expanded(query, keys, values, causal=False)
            total = total.float().lerp_(part.float(), (part_sums - log_sums).sigmoid()[..., None])
            log_sums = log_sums.logaddexp(part_sums)
        out.copy_(total)

    def _keys_and_values(
        self, layer: Latents, pages: Tensor, start: int, end: int
    ) -> tuple[Tensor, Tensor]:
        rank, nope, expansion = self._latent.rank, self._latent.nope_dim, layer.expansion
        cached = layer.cache.index_select(0, pages[start // PAGE_SIZE : pages_for(end)])
        cached = cached.flatten(0, 1)[start % PAGE_SIZE :][: end - start].to(expansion.dtype)
        if layer.scales:
            cached.mul_(layer.scales.keys)
        both = (cached[:, :rank] @ expansion.flatten(0, 1).T).unflatten(1, expansion.shape[:2])
        rotated = cached[:, None, rank:].expand(-1, len(expansion), -1)
        return torch.cat([both[..., :nope], rotated], dim=2), both[..., nope:]

    def _attend_expanded(
        self, query: Tensor, keys: Tensor, values: Tensor, *, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the result, and the log of each softmax's sum."""
        out = query.new_empty((*query.shape[:2], values.shape[2]))
        log_sums = query.new_empty(query.shape[:2], dtype=torch.float32)
        ops.expanded_attention(out, log_sums, query, keys, values, self._scale, causal)
        return out, log_sums

    def _head_groups(self, query: Tensor) -> Iterator[slice]:
        size = self._heads_at_once
        return (slice(first, first + size) for first in range(0, query.shape[1], size))


def tile_widths(spec: LatentSpec, device: torch.device, dtype: torch.dtype) -> Widths | None:
    """Return those of the kernel that reads every key: the indexer's, if there is one."""
    if device.type != "cuda":
        return CPU_WIDTHS
    from moesaic.kernels.triton.indexer import indexer_widths
    from moesaic.kernels.triton.tiled import latent_widths

    like = torch.empty(0, dtype=dtype, device=device)
    if indexer := spec.indexer:
        return indexer_widths(like.view(0, indexer.heads, indexer.head_dim))
    return latent_widths(like.view(0, spec.heads, spec.rank))


def scratch_bytes(
    spec: LatentSpec, capacity: Capacity, itemsize: int, *, on_gpu: bool
) -> tuple[int, int]:
    """Return the size of the indexer's buffers, and the most that a prefill allocates."""
    tokens = capacity.max_step_tokens
    static = 0
    if indexer := spec.indexer:
        listed = _list_width(indexer) + (indexer.top_k // indexer.pool + 2 if indexer.pool else 0)
        scores = MOST_TOKENS * capacity.max_model_len // indexer.tokens_per_key
        static = 4 * (scores + tokens * listed)
    heads, keys = _heads_at_once(spec), _keys_at_once(capacity, on_gpu)
    # Two chunks of keys and values, and float32 sums.
    by_key = 2 * (spec.nope_dim + spec.value_dim + spec.head_dim) * itemsize
    by_query = spec.value_dim * (8 + itemsize) + (0 if on_gpu else 3 * 4 * keys)
    absorbed = tokens * (spec.head_dim + 2 * spec.rank + spec.value_dim) * itemsize
    queries = tokens if on_gpu else min(tokens, _MOST_ON_CPU)
    return static, heads * max(keys * by_key + queries * by_query, absorbed)


def _list_width(indexer: IndexerSpec) -> int:
    """Return the width of a token's list of keys. Whole pools keep each list aligned alike."""
    return indexer.top_k + (indexer.pool or 0)


def _heads_at_once(spec: LatentSpec) -> int:
    return max(n for n in range(1, _MOST_HEADS_AT_ONCE + 1) if spec.heads % n == 0)


def _keys_at_once(capacity: Capacity, on_gpu: bool) -> int:
    tokens = capacity.max_step_tokens
    most = max(tokens, _KEYS_AT_ONCE) if on_gpu else min(tokens, _MOST_ON_CPU)
    return min(most, capacity.max_model_len)


def _queries_worth_expanding(spec: LatentSpec) -> float:
    """Return the queries at which both forms cost the same: 171 for DeepSeek, and 399 for GLM."""
    expanded = spec.nope_dim + spec.value_dim
    saved_by_a_query = 2 * spec.rank - expanded
    return spec.rank * expanded / saved_by_a_query if saved_by_a_query > 0 else math.inf


def _runs_of(rows: list[PromptRow]) -> list[slice]:
    """Join the tokens of neighbouring rows."""
    runs: list[slice] = []
    for row in rows:
        joins = runs and runs[-1].stop == row.tokens.start
        runs.append(slice(runs.pop().start, row.tokens.stop) if joins else row.tokens)
    return runs
