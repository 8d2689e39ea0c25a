"""The one memory plan. It is arithmetic on the spec, so it is known before anything loads."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import torch

from moesaic.cache.sizing import longest_context, size_groups
from moesaic.checkpoint.adapter_layout import AdapterLayout
from moesaic.checkpoint.declaration import declare_model
from moesaic.checkpoint.drafter_weights import declare_drafter
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.errors import StartupError
from moesaic.core.routed_experts import RoutedShape
from moesaic.core.settings import Settings
from moesaic.core.step import (
    MAX_DRAFTS,
    MAX_VERIFY_ROWS,
    PAGE_SIZE,
    Capacity,
    ImageCapacity,
    PageGroup,
    pages_for,
)
from moesaic.core.vision_config import VisionConfig
from moesaic.graphs.buckets import Buckets
from moesaic.models.spec import ModelSpec, RecurrentSpec
from moesaic.runner.footprint import GIB, adapter_scratch, fixed_parts, nccl_ep_bytes
from moesaic.runner.narrow_head import head_to_narrow, narrow_bytes

_CPU_CACHE_BYTES = 4 * GIB
# Every rank has room to receive a step of all shards, so many shards take smaller steps.
_GROUP_STEP_TOKENS = 65536
_SPARE_STATES = 256  # for snapshots, if there is room
_DEFAULT_VERIFY_ROWS = 1024  # each has a row of logits, and few larger steps would gain
_HEAD_DRAFTS = 7


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    capacity: Capacity
    buckets: Buckets
    parts: dict[str, int]  # bytes
    budget: int

    def __str__(self) -> str:
        cache_tokens = self.capacity.cache_tokens
        states, sequences = self.capacity.num_states, self.capacity.max_sequences
        return (
            f"{_listed(self.parts)}, of {self.budget / GIB:.2f} GiB. The cache holds "
            f"{cache_tokens:,} tokens, and the context is {self.capacity.max_model_len:,}."
            + f" {states:,} states serve {sequences:,} sequences and the snapshots."
            * bool(states)
        )


def plan_memory(
    spec: ModelSpec,
    settings: Settings,
    dtype: torch.dtype,
    budget: int,
    *,
    on_gpu: bool,
    checkpoint: Checkpoint | None = None,
) -> MemoryPlan:
    """Give the cache what is left of a rank's `budget`, or raise and name the setting to change.

    NCCL EP gets room only if `settings` name it, so settle "auto" first.
    """
    context = spec.context(settings.max_model_len)
    layout = spec.in_step(settings.layout)
    model = declare_model(spec, spec.part(layout), checkpoint)
    weights = model.weight_bytes(dtype.itemsize)
    if spec.drafter:
        weights += declare_drafter(spec.drafter, spec.part(layout)).weight_bytes(dtype.itemsize)
    adapters = AdapterLayout(spec, model.part, settings) if settings.enable_lora else None
    plan = partial(_with_best_step, spec, settings, dtype, budget, on_gpu, context, adapters)
    memory = plan(weights)
    if (head := head_to_narrow(model, dtype.itemsize, on_gpu=on_gpu)) is None:
        return memory
    # Quicker drafts are worth no context, no sequence and no smaller step.
    with suppress(StartupError):
        narrow = plan(weights + narrow_bytes(head))
        limits = attrgetter("max_model_len", "max_sequences", "max_step_tokens")
        if limits(narrow.capacity) == limits(memory.capacity):
            return narrow
    return replace(memory, capacity=replace(memory.capacity, fits_narrow_head=False))


def _with_best_step(
    spec: ModelSpec,
    settings: Settings,
    dtype: torch.dtype,
    budget: int,
    on_gpu: bool,
    context: int,
    adapters: AdapterLayout | None,
    weights: int,
) -> MemoryPlan:
    plan = partial(_plan, spec, settings, dtype, budget, on_gpu, context, adapters, weights)
    if settings.max_num_batched_tokens or not on_gpu:
        return plan(settings.max_num_batched_tokens or 512)
    # Large steps prefill faster, but are not worth a shorter context or fewer sequences.
    most = _GROUP_STEP_TOKENS // spec.in_step(settings.layout).dp
    with suppress(StartupError):
        # Twice as many would prefill a little quicker, but double the streams' wait for a prompt.
        roomy = plan(min(8192, most))
        whole = settings.kv_cache_tokens or roomy.capacity.max_model_len == context
        full = settings.state_slots or roomy.capacity.max_sequences >= min(
            settings.max_num_seqs, most
        )
        if whole and full:
            return roomy
    return plan(min(2048, most))


def _plan(
    spec: ModelSpec,
    settings: Settings,
    dtype: torch.dtype,
    budget: int,
    on_gpu: bool,
    context: int,
    adapters: AdapterLayout | None,
    weights: int,
    step_tokens: int,
) -> MemoryPlan:
    layout, drafts = spec.in_step(settings.layout), _most_drafts(spec, settings)
    verify_rows = MAX_VERIFY_ROWS if settings.speculative_tokens else _DEFAULT_VERIFY_ROWS
    own = spec.shard(spec.part(layout))
    if spec.vision and spec.vision.seen_whole:
        step_tokens = _with_room_for(min(spec.vision.max_tokens, context), step_tokens, settings)
    sequences, states = min(settings.max_num_seqs, step_tokens), 0
    page_bytes = _page_bytes(own, settings, dtype.itemsize)
    if routed := _routed_shape(spec, settings, page_bytes):
        page_bytes[None] += PAGE_SIZE * routed.nbytes
    slots = adapters.slots(dtype.itemsize) if adapters else 0

    def cache_for(sequences: int) -> _CacheSizes:
        return _CacheSizes(page_bytes, sequences, min(step_tokens, sequences * context))

    def sized_for(cache: _CacheSizes, context: int, pages: int) -> tuple[Capacity, Buckets]:
        sequences = cache.sequences
        tokens = min(step_tokens, sequences * context)
        vision = spec.vision
        images = _image_capacity(vision, settings, context, step_tokens) if vision else None
        groups = cache.groups(pages)
        capacity = Capacity(sequences, tokens, context, groups, states, drafts, images, verify_rows)
        capacity = replace(
            capacity, pools=spec.pooling is not None, routed=routed, adapter_slots=slots
        )
        return capacity, Buckets() if settings.enforce_eager else Buckets.covering(capacity)

    def parts_for(sequences: int) -> dict[str, int]:
        capacity, buckets = sized_for(cache_for(sequences), context, 0)
        parts = fixed_parts(spec, layout, weights, capacity, buckets, dtype.itemsize, on_gpu)
        if on_gpu and settings.all2all_backend == "nccl_ep":
            twins = settings.enable_dbo
            parts["NCCL EP"] = nccl_ep_bytes(spec, layout, capacity, dtype.itemsize, twins=twins)
        if adapters:
            scratch = adapter_scratch(adapters, spec, layout, capacity, buckets, dtype.itemsize)
            parts["adapters"] = slots * adapters.slot_bytes(dtype.itemsize) + scratch
        return parts

    def affordable_states(sequences: int) -> int:
        left = budget - sum(parts_for(sequences).values())
        cache, tokens = cache_for(sequences), settings.kv_cache_tokens
        pages = pages_for(tokens) if tokens else cache.pages_for(settings.max_model_len or 0)
        asked = cache.nbytes(pages)
        return min((left if on_gpu else min(left, _CPU_CACHE_BYTES)) // 2, left - asked) // size

    if size := own.state_bytes(dtype.itemsize, drafts):
        sequences, states = _share_states(settings, sequences, affordable_states)
    elif settings.state_slots:
        raise StartupError(
            f"--state-slots needs recurrent layers, and {own.architecture} has none."
        )
    parts = parts_for(sequences) | ({"states": states * size} if states else {})
    left, cache = budget - sum(parts.values()), cache_for(sequences)
    room = max(left if on_gpu else min(left, _CPU_CACHE_BYTES), 0)
    if settings.kv_cache_tokens is not None:
        pages = pages_for(settings.kv_cache_tokens)
    else:
        # Windows may be most of a token's bytes, and give up to half the room for the context.
        longest = min(pages_for(context), replace(cache, window_pages=0).pages_within(room // 2))
        # The CPU's cap is only a default, so a context that was asked for lifts it.
        asked = cache.pages_for(settings.max_model_len or min(context, 256))
        pages = max(cache.pages_within(room), longest, asked)
    is_asked = settings.kv_cache_tokens or settings.max_model_len
    cache = cache.with_windows_within(left if is_asked else room, pages)
    parts["KV cache"] = cache.nbytes(pages)
    if parts["KV cache"] > left:
        length = "--max-model-len" if settings.kv_cache_tokens is None else "--kv-cache-tokens"
        length += ", --state-slots" * bool(settings.state_slots)
        remedy = f"lower {length}, --max-num-seqs or --max-num-batched-tokens"
        remedy += ", or --max-loras or --max-lora-rank" * bool(adapters)
        if spec.vision:
            remedy += ", or --max-image-tokens (--language-model-only frees all that images take)"
        if parts["weights"] > budget:
            remedy = "spread it over more devices, since the weights alone do not fit"
            remedy += " (`moesaic plan` lists the layouts that do)"
        raise StartupError(
            f"A rank needs {sum(parts.values()) / GIB:.2f} GiB ({_listed(parts)}), but "
            f"{budget / GIB:.2f} GiB are available. "
            + (f"Raise --gpu-memory-utilization, or {remedy}." if on_gpu else f"Please {remedy}.")
            + ("" if dtype.itemsize == 2 else " --dtype bfloat16 halves the weights and the cache.")
        )
    held = cache.context(pages, context)
    if settings.max_model_len is not None and held < context:
        raise StartupError(
            f"--max-model-len is {context}, but --kv-cache-tokens holds only {held}."
        )
    capacity, buckets = sized_for(cache, held, pages)
    if drafts and not capacity.max_drafting:
        raise StartupError(
            f"Drafts need steps of 4 tokens or more, and these have {capacity.max_step_tokens}. "
            "Raise --max-num-batched-tokens, or pass --speculative-tokens 0."
        )
    return MemoryPlan(capacity, buckets, parts, budget)


def _most_drafts(spec: ModelSpec, settings: Settings) -> int:
    if spec.drafter:
        return spec.drafter.drafts
    if settings.speculative_tokens or not settings.asked_drafter:
        return settings.speculative_tokens or 0
    if spec.state_bytes(itemsize=2, max_drafts=0):  # more would lengthen every state's backlog
        return RecurrentSpec.LAG - 1
    return MAX_DRAFTS if settings.asked_drafter == "ngram" else _HEAD_DRAFTS


def _with_room_for(image_tokens: int, step_tokens: int, settings: Settings) -> int:
    if settings.max_num_batched_tokens and step_tokens < image_tokens:
        raise StartupError(
            f"--max-num-batched-tokens is {step_tokens}, but this model reads all of an image's "
            f"{image_tokens} tokens in one step. Raise it, or pass --language-model-only."
        )
    return max(step_tokens, image_tokens)


def _routed_shape(
    spec: ModelSpec, settings: Settings, windows: Container[int | None]
) -> RoutedShape | None:
    if not settings.enable_return_routed_experts:
        return None
    layers = sum(layer < spec.num_layers for layer in spec.moe_layers)
    if not layers or not spec.moe or spec.pooling or None not in windows:
        raise StartupError(
            "--enable-return-routed-experts needs a model that generates, has routed experts, "
            "and attends to its whole context in some layer."
        )
    routing = spec.moe.routing
    return RoutedShape(layers, routing.top_k, 1 if routing.experts <= 256 else 2)


def _page_bytes(own: ModelSpec, settings: Settings, itemsize: int) -> dict[int | None, int]:
    """Return the size of a page in each group, by its window."""
    sizes = {window: PAGE_SIZE * size for window, size in own.token_bytes(itemsize).items()}
    # A drafter keeps its text, or its keys and a state for each page, in the longest-lived group.
    first = size_groups(sizes, 0, 0, 0)[0].window
    sizes[first] += PAGE_SIZE * 4 * (settings.speculative_method == "ngram")
    carried, window = own.carried(first)
    sizes[window] += carried * itemsize
    sizes[first] += own.drafter.page_bytes(itemsize) if own.drafter else 0
    return sizes


@dataclass(frozen=True, slots=True)
class _CacheSizes:
    """The KV cache as a function of `pages`, the size of its longest-lived group."""

    page_bytes: dict[int | None, int]
    sequences: int
    step_tokens: int
    window_pages: int | None = None  # the most for each other group

    def groups(self, pages: int) -> tuple[PageGroup, ...]:
        return size_groups(
            self.page_bytes, pages, self.sequences, self.step_tokens, self.window_pages
        )

    def with_windows_within(self, nbytes: int, pages: int) -> "_CacheSizes":
        """Shrink the other groups as far as they must, and can, to fit beside `pages`."""

        def total(most: int) -> int:
            return replace(self, window_pages=most).nbytes(pages)

        return replace(self, window_pages=bisect_right(range(pages + 1), nbytes, key=total) - 1)

    def nbytes(self, pages: int) -> int:
        return sum(each.num_pages * self.page_bytes[each.window] for each in self.groups(pages))

    def context(self, pages: int, at_most: int) -> int:
        return longest_context(self.groups(pages), self.step_tokens, at_most)

    def pages_within(self, nbytes: int) -> int:
        return bisect_right(range(nbytes + 1), nbytes, key=self.nbytes) - 1

    def pages_for(self, context: int) -> int:
        """Return the fewest pages that hold this context. With a window, that is not all of it."""
        most = range(pages_for(context))
        return bisect_left(most, context, key=lambda pages: self.context(pages, context))


def _image_capacity(
    vision: VisionConfig, settings: Settings, context: int, step_tokens: int
) -> ImageCapacity:
    """Size the image work: as many patches a step as tokens, and at least a token or a square."""
    tokens, each = min(vision.max_tokens, context), vision.patches_per_token
    unit = each * (tokens if vision.sees_squares else 1)
    pages = pages_for(max(settings.image_cache_tokens, tokens))
    return ImageCapacity(vision, tokens, max(step_tokens // unit, 1) * unit, pages)


def _share_states(
    settings: Settings, most: int, affordable: Callable[[int], int]
) -> tuple[int, int]:
    """Return how many sequences may run, and the number of states."""
    caching = settings.enable_prefix_caching

    def states_with(sequences: int) -> int:
        wanted = sequences + caching * max(_SPARE_STATES, sequences // 4)
        return settings.state_slots or max(min(affordable(sequences), wanted), 1)

    def too_many(sequences: int) -> bool:
        """Whether they would leave under an eighth of the states for snapshots."""
        states = states_with(sequences)
        return sequences > states - caching * (states // 8)

    sequences = bisect_left(range(1, most + 1), True, key=too_many)
    return sequences, states_with(sequences)


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / GIB:.2f}" for name, size in parts.items())
