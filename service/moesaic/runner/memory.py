"""The one memory plan. It is arithmetic on the config, so it is known before anything loads."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch

from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.model_config import ModelConfig
from moesaic.core.settings import Settings
from moesaic.core.step import PAGE_SIZE, Capacity, pages_for
from moesaic.graphs.buckets import Buckets
from moesaic.layers.feed_forward import MAX_EXPERT_ROWS
from moesaic.models.decoder import Decoder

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


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    capacity: Capacity
    buckets: Buckets
    parts: dict[str, int]  # bytes
    budget: int

    def __str__(self) -> str:
        cache_tokens = self.capacity.num_pages * PAGE_SIZE
        return (
            f"{_listed(self.parts)}, of {self.budget / GIB:.2f} GiB. The cache holds "
            f"{cache_tokens:,} tokens, and the context is {self.capacity.max_model_len:,}."
        )


def plan_memory(
    config: ModelConfig, settings: Settings, dtype: torch.dtype, budget: int, *, on_gpu: bool
) -> MemoryPlan:
    """Give the cache what is left of a rank's `budget`, or raise and name the setting to change."""
    context = settings.context_within(config.max_positions)
    plan = partial(_plan, config, settings, dtype, budget, on_gpu, context)
    if settings.max_num_batched_tokens or not on_gpu:
        return plan(settings.max_num_batched_tokens or 512)
    # Large steps prefill faster, but are not worth a shorter context.
    most = _GROUP_STEP_TOKENS // settings.layout.in_step(config).dp
    with suppress(StartupError):
        roomy = plan(min(8192, most))
        if settings.kv_cache_tokens or roomy.capacity.max_model_len == context:
            return roomy
    return plan(min(2048, most))


def _plan(
    config: ModelConfig,
    settings: Settings,
    dtype: torch.dtype,
    budget: int,
    on_gpu: bool,
    context: int,
    step_tokens: int,
) -> MemoryPlan:
    rows = min(settings.max_num_seqs, step_tokens)

    def sized_for(context: int, pages: int) -> tuple[Capacity, Buckets]:
        capacity = Capacity(rows, min(step_tokens, rows * context), context, pages)
        return capacity, Buckets() if settings.enforce_eager else Buckets.covering(capacity)

    layout = settings.layout.in_step(config)
    parts = _fixed_parts(config, layout, *sized_for(context, 0), dtype.itemsize, on_gpu)
    page_bytes = PAGE_SIZE * kv_bytes_per_token(
        layout.slices(config).narrow(config), dtype.itemsize
    )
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
        remedy = f"lower {length}, --max-num-seqs or --max-num-batched-tokens"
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
    return MemoryPlan(*sized_for(min(context, pages * PAGE_SIZE), pages), parts, budget)


def kv_bytes_per_token(config: ModelConfig, itemsize: int) -> int:
    return 2 * config.num_layers * config.num_kv_heads * config.head_dim * itemsize


def routed_token_bytes(config: ModelConfig, itemsize: int) -> int:
    """Return the size of a token on its way to the experts, with their ids and weights."""
    return config.hidden_size * itemsize + (8 * config.experts.top_k if config.experts else 0)


def _fixed_parts(
    config: ModelConfig,
    layout: Layout,
    capacity: Capacity,
    buckets: Buckets,
    itemsize: int,
    on_gpu: bool,
) -> dict[str, int]:
    slices = layout.slices(config)  # no rank holds more than the first
    own, hidden, experts = slices.narrow(config), config.hidden_size, config.experts
    rows, tokens, vocab = capacity.max_rows, capacity.max_step_tokens, slices.padded_vocab_size
    inner = len(slices.expert_inner)

    def received(tokens: int) -> int:
        return layout.size * layout.tokens_per_rank(tokens) if layout.sends_tokens else tokens

    def activations(tokens: int, rows: int, float_copies_of_logits: int) -> int:
        widest = tokens * max(own.qkv_size, 3 * len(slices.mlp))
        if experts:
            pairs = min(received(tokens), MAX_EXPERT_ROWS) * experts.top_k
            widest = max(widest, pairs * (inner + hidden))
        logits = (
            rows * vocab * (4 * float_copies_of_logits + (2 * itemsize if layout.tp > 1 else 0))
        )
        return int(_ALLOCATOR_SLACK * ((widest + 3 * tokens * hidden) * itemsize + logits))

    parts = {
        "weights": sum(weight.numel() for weight in Decoder(config, slices).parameters())
        * itemsize,
        "buffers": tokens * 2 * (hidden + own.num_heads * own.head_dim) * itemsize
        + rows * vocab * (8 + itemsize)  # penalties, biases and logits
        + capacity.max_model_len * own.head_dim * 4  # the rotary table
        + rows * pages_for(capacity.max_model_len) * 4,
        "activations": activations(tokens, rows, 3),
    }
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
            parts["graphs"] = pool + len(shapes) * config.num_layers * _GRAPH_BYTES_PER_LAYER
    return parts


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / GIB:.2f}" for name, size in parts.items())
