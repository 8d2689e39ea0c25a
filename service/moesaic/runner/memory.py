"""The one memory plan. It is arithmetic on the config, so it is known before anything loads."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch

from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.model_config import ModelConfig
from moesaic.core.settings import Settings
from moesaic.core.step import PAGE_SIZE, Capacity, ImageCapacity, pages_for
from moesaic.core.vision_config import Tiling, VisionConfig
from moesaic.graphs.buckets import Buckets
from moesaic.kernels.delta_inputs import CHUNK
from moesaic.kernels.latent_attention import scratch_bytes
from moesaic.layers.feed_forward import MAX_EXPERT_ROWS
from moesaic.layers.vision import MAX_MLP_ROWS, padded_inner
from moesaic.weights.checkpoint import Checkpoint
from moesaic.weights.fp8 import declare_model

MIB, GIB = 1 << 20, 1 << 30
_CPU_CACHE_BYTES = 4 * GIB
# The CUDA context, kernels' code, and the workspaces of cuBLAS and FlashInfer.
CUDA_RUNTIME_BYTES = 1280 * MIB
# What the driver keeps for one layer of one bucket's graphs.
_GRAPH_BYTES_PER_LAYER = 256 << 10
# The allocator rounds blocks up, and cannot use every gap.
_ALLOCATOR_SLACK = 1.5
# Estimates: a communicator's channels, and the buffers for sending to one more rank.
_NCCL_BYTES, _NCCL_BYTES_PER_PEER = 768 * MIB, 32 * MIB
# Every rank has room to receive a step of all shards, so many shards take smaller steps.
_GROUP_STEP_TOKENS = 65536
_SPARE_STATES = 256  # for snapshots, if there is room


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    capacity: Capacity
    buckets: Buckets
    parts: dict[str, int]  # bytes
    budget: int

    def __str__(self) -> str:
        cache_tokens = self.capacity.num_pages * PAGE_SIZE
        states, sequences = self.capacity.num_states, self.capacity.max_sequences
        return (
            f"{_listed(self.parts)}, of {self.budget / GIB:.2f} GiB. The cache holds "
            f"{cache_tokens:,} tokens, and the context is {self.capacity.max_model_len:,}."
            + f" {states:,} states serve {sequences:,} sequences and the snapshots."
            * bool(states)
        )


def plan_memory(
    config: ModelConfig,
    settings: Settings,
    dtype: torch.dtype,
    budget: int,
    *,
    on_gpu: bool,
    checkpoint: Checkpoint | None = None,
) -> MemoryPlan:
    """Give the cache what is left of a rank's `budget`, or raise and name the setting to change."""
    context = settings.context_within(config.max_positions)
    slices = settings.layout.in_step(config).slices(config)
    weights = declare_model(config, slices, checkpoint).weight_bytes(dtype.itemsize)
    plan = partial(_plan, config, settings, dtype, budget, on_gpu, context, weights)
    if settings.max_num_batched_tokens or not on_gpu:
        return plan(settings.max_num_batched_tokens or 512)
    # Large steps prefill faster, but are not worth a shorter context or fewer sequences.
    most = _GROUP_STEP_TOKENS // settings.layout.in_step(config).dp
    with suppress(StartupError):
        roomy = plan(min(8192, most))
        whole = settings.kv_cache_tokens or roomy.capacity.max_model_len == context
        full = settings.state_slots or roomy.capacity.max_sequences >= min(
            settings.max_num_seqs, most
        )
        if whole and full:
            return roomy
    return plan(min(2048, most))


def _plan(
    config: ModelConfig,
    settings: Settings,
    dtype: torch.dtype,
    budget: int,
    on_gpu: bool,
    context: int,
    weights: int,
    step_tokens: int,
) -> MemoryPlan:
    layout, drafts = settings.layout.in_step(config), settings.speculative_tokens
    own = layout.slices(config).narrow(config)
    sequences, states = min(settings.max_num_seqs, step_tokens), 0
    text_bytes = 4 * (settings.speculative_method == "ngram")
    page_bytes = PAGE_SIZE * (kv_bytes_per_token(own, dtype.itemsize) + text_bytes)
    page_bytes += config.runs_draft_head * config.hidden_size * dtype.itemsize

    def sized_for(sequences: int, context: int, pages: int) -> tuple[Capacity, Buckets]:
        tokens = min(step_tokens, sequences * context)
        vision = config.vision
        images = _image_capacity(vision, settings, context, step_tokens) if vision else None
        capacity = Capacity(sequences, tokens, context, pages, states, drafts, images)
        return capacity, Buckets() if settings.enforce_eager else Buckets.covering(capacity)

    def fixed_parts(sequences: int) -> dict[str, int]:
        sizes = sized_for(sequences, context, 0)
        return _fixed_parts(config, layout, weights, *sizes, dtype.itemsize, on_gpu)

    def affordable_states(sequences: int) -> int:
        left = budget - sum(fixed_parts(sequences).values())
        asked = pages_for(settings.kv_cache_tokens or settings.max_model_len or 0) * page_bytes
        return min((left if on_gpu else min(left, _CPU_CACHE_BYTES)) // 2, left - asked) // size

    if size := state_bytes(own, dtype.itemsize, drafts):
        sequences, states = _share_states(settings, sequences, affordable_states)
    elif settings.state_slots:
        raise StartupError(
            f"--state-slots needs recurrent layers, and {own.architecture} has none."
        )
    parts = fixed_parts(sequences) | ({"states": states * size} if states else {})
    left = budget - sum(parts.values())
    if settings.kv_cache_tokens is not None:
        pages = pages_for(settings.kv_cache_tokens)
    else:
        pages = max(left if on_gpu else min(left, _CPU_CACHE_BYTES), 0) // page_bytes
        # The CPU's cap is only a default, so a context that was asked for lifts it.
        pages = max(pages, pages_for(settings.max_model_len or min(context, 256)))
    parts["KV cache"] = pages * page_bytes
    if parts["KV cache"] > left:
        length = "--max-model-len" if settings.kv_cache_tokens is None else "--kv-cache-tokens"
        length += ", --state-slots" * bool(settings.state_slots)
        remedy = f"lower {length}, --max-num-seqs or --max-num-batched-tokens"
        if config.vision:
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
    if settings.max_model_len is not None and context > pages * PAGE_SIZE:
        raise StartupError(
            f"--max-model-len is {context}, but --kv-cache-tokens holds only {pages * PAGE_SIZE}."
        )
    return MemoryPlan(*sized_for(sequences, min(context, pages * PAGE_SIZE), pages), parts, budget)


def _image_capacity(
    vision: VisionConfig, settings: Settings, context: int, step_tokens: int
) -> ImageCapacity:
    """A step encodes as many patches as it may run tokens, and at least a token or a square."""
    tokens, each = min(vision.max_tokens, context), vision.patches_per_token
    unit = each * (tokens if isinstance(vision.sizing, Tiling) else 1)
    pages = pages_for(max(settings.image_cache_tokens, tokens))
    return ImageCapacity(vision, tokens, max(step_tokens // unit, 1) * unit, pages)


def _image_bytes(images: ImageCapacity, graphs: int, hidden: int, itemsize: int) -> int:
    """The cache and the static buffers, then the peaks of an eager run and of the largest graph."""
    vision = images.vision
    mlp = (2 + vision.gated) * padded_inner(vision) * itemsize

    def peak(patches: int) -> float:
        angles = 6 * vision.width // vision.heads
        wide = patches * (4 * vision.width * itemsize + angles)
        return _ALLOCATOR_SLACK * max(wide, min(patches, MAX_MLP_ROWS) * (mlp + 4 * vision.width))

    static = images.max_patches * (vision.width * itemsize + vision.patch_bytes + 40)
    static += images.num_pages * PAGE_SIZE * hidden * itemsize
    return int(static + peak(images.max_patches) + peak(graphs))


def _share_states(
    settings: Settings, most: int, affordable: Callable[[int], int]
) -> tuple[int, int]:
    """Return how many sequences may run, and the number of states."""
    caching = settings.enable_prefix_caching

    def states_with(sequences: int) -> int:
        wanted = sequences + caching * max(_SPARE_STATES, sequences // 4)
        return settings.state_slots or max(min(affordable(sequences), wanted), 1)

    def too_many(sequences: int) -> bool:
        """Under full load, an eighth of the states is still left for snapshots."""
        states = states_with(sequences)
        return sequences > states - caching * (states // 8)

    sequences = bisect_left(range(1, most + 1), True, key=too_many)
    return sequences, states_with(sequences)


def kv_bytes_per_token(config: ModelConfig, itemsize: int) -> int:
    return len(config.attention_layers) * config.cached_size * (1 if config.fp8_cache else itemsize)


def state_bytes(config: ModelConfig, itemsize: int, max_drafts: int = 0) -> int:
    """Return the size of one sequence's recurrent state, which is 0 for most models."""
    if (delta := config.delta_net) is None:
        return 0
    ring = delta.ring_size(max_drafts) * delta.channels * itemsize
    return len(delta.layers) * (4 * delta.key_dim * delta.value_size + ring)


def routed_token_bytes(config: ModelConfig, itemsize: int) -> int:
    """Return the size of a token on its way to the experts, with their ids and weights."""
    return config.hidden_size * itemsize + (8 * config.experts.top_k if config.experts else 0)


def _fixed_parts(
    config: ModelConfig,
    layout: Layout,
    weights: int,
    capacity: Capacity,
    buckets: Buckets,
    itemsize: int,
    on_gpu: bool,
) -> dict[str, int]:
    slices = layout.slices(config)  # no rank holds more than the first
    own, hidden, experts = slices.narrow(config), config.hidden_size, config.experts
    rows, tokens, vocab = capacity.max_rows, capacity.max_step_tokens, slices.padded_vocab_size
    inner, delta = len(slices.expert_inner), own.delta_net
    mlp = max(len(slices.mlp), len(slices.shared_expert))

    def received(tokens: int) -> int:
        return layout.size * layout.tokens_per_rank(tokens) if layout.sends_tokens else tokens

    def activations(tokens: int, rows: int, float_copies_of_logits: int) -> int:
        chunked = delta.channels + delta.value_heads * (delta.key_dim + CHUNK) if delta else 0
        widest = tokens * max(own.qkv_size, 3 * mlp, chunked)
        if experts:
            pairs = min(received(tokens), MAX_EXPERT_ROWS) * experts.top_k
            widest = max(widest, pairs * (inner + hidden))
        if config.fp8:  # and a quantised copy of a product's inputs
            widest += widest // 4
        logits = (
            rows * vocab * (4 * float_copies_of_logits + (2 * itemsize if layout.tp > 1 else 0))
        )
        return int(_ALLOCATOR_SLACK * ((widest + 3 * tokens * hidden) * itemsize + logits))

    parts = {
        "weights": weights,
        "buffers": tokens * (2 * hidden + own.num_heads * (own.head_dim + own.value_dim)) * itemsize
        + rows * vocab * (8 + itemsize)  # penalties, biases and logits
        + rows * vocab // 4  # masks
        + capacity.max_model_len * own.rotary_dim * 4  # the rotary table
        + rows * pages_for(capacity.max_model_len) * 4,
        "activations": activations(tokens, rows, 3),
    }
    if delta:
        update = delta.value_heads + delta.key_heads * delta.key_dim + delta.value_size
        parts["buffers"] += tokens * (delta.projected_size + delta.value_size) * itemsize
        parts["buffers"] += capacity.max_verify_rows * len(delta.layers) * update * 4
    if own.latent:
        static, passing = scratch_bytes(own, capacity, itemsize, on_gpu=on_gpu)
        parts["buffers"] += static
        parts["activations"] += int(_ALLOCATOR_SLACK * passing)
    if images := capacity.images:
        parts["images"] = _image_bytes(images, max(buckets.patches, default=0), hidden, itemsize)
    if layout.sends_tokens:
        # Tokens and results, and the collective dispatcher's packed copy of each. Either
        # dispatcher must fit, since the choice comes later.
        parts["all-to-all"] = 4 * received(tokens) * routed_token_bytes(config, itemsize)
    if layout.balances:  # one layer's experts, on their way in
        parts["expert moves"] = len(slices.experts) * 3 * inner * hidden * itemsize
    if on_gpu:
        parts["CUDA runtime"] = CUDA_RUNTIME_BYTES
        if layout.size > 1:
            communicators = 2 if layout.tp > 1 and layout.dp > 1 else 1
            peers = layout.size - 1 if layout.sends_tokens else 0
            parts["NCCL"] = communicators * _NCCL_BYTES + peers * _NCCL_BYTES_PER_PEER
        if shapes := buckets.shapes:
            pool = activations(shapes[0].num_tokens, buckets.decode[-1], 2)
            layers = len(shapes) * config.num_layers + len(buckets.draft)
            layers += len(buckets.patches) * (config.vision.depth if config.vision else 0)
            parts["graphs"] = pool + layers * _GRAPH_BYTES_PER_LAYER
    return parts


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / GIB:.2f}" for name, size in parts.items())
