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
from moesaic.kernels.delta_inputs import CHUNK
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
_MOST_SPARE_STATES = 256  # beyond one for each sequence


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
    layout, drafts = settings.layout.in_step(config), settings.speculative_tokens
    own = layout.slices(config).narrow(config)
    sequences, states = min(settings.max_num_seqs, step_tokens), 0

    def sized_for(context: int, pages: int) -> tuple[Capacity, Buckets]:
        tokens = min(step_tokens, sequences * context)
        capacity = Capacity(sequences, tokens, context, pages, states, drafts)
        return capacity, Buckets() if settings.enforce_eager else Buckets.covering(capacity)

    def fixed_parts() -> dict[str, int]:
        return _fixed_parts(config, layout, *sized_for(context, 0), dtype.itemsize, on_gpu)

    parts = fixed_parts()
    if size := state_bytes(own, dtype.itemsize, drafts):
        left = budget - sum(parts.values())
        affordable = (left if on_gpu else min(left, _CPU_CACHE_BYTES)) // 2 // size
        sequences, states = _share_states(settings, sequences, affordable)
        parts = fixed_parts() | {"states": states * size}
    elif settings.state_slots:
        raise StartupError(
            f"--state-slots needs recurrent layers, and {own.architecture} has none."
        )
    text_bytes = 4 * (settings.speculative_method == "ngram")
    page_bytes = PAGE_SIZE * (kv_bytes_per_token(own, dtype.itemsize) + text_bytes)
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


def _share_states(settings: Settings, sequences: int, affordable: int) -> tuple[int, int]:
    """Return how many sequences may run, and the number of states."""
    caching = settings.enable_prefix_caching
    wanted = sequences + caching * max(_MOST_SPARE_STATES, sequences // 4)
    states = settings.state_slots or max(min(affordable, wanted), 1)
    # Under full load, an eighth is still left for snapshots.
    return min(sequences, states - caching * (states // 8)), states


def kv_bytes_per_token(config: ModelConfig, itemsize: int) -> int:
    return 2 * len(config.attention_layers) * config.num_kv_heads * config.head_dim * itemsize


def state_bytes(config: ModelConfig, itemsize: int, max_drafts: int = 0) -> int:
    """Return the size of one sequence's recurrent state, which is 0 for most models."""
    if (delta := config.delta_net) is None:
        return 0
    ring = delta.ring_size(max_drafts) * delta.channels * itemsize
    carried = config.runs_draft_head * config.hidden_size * itemsize
    return len(delta.layers) * (4 * delta.key_dim * delta.value_size + ring) + carried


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
    inner, delta = len(slices.expert_inner), own.delta_net

    def received(tokens: int) -> int:
        return layout.size * layout.tokens_per_rank(tokens) if layout.sends_tokens else tokens

    def activations(tokens: int, rows: int, float_copies_of_logits: int, scratch: int = 0) -> int:
        widest = max(tokens * max(own.qkv_size, 3 * len(slices.mlp)), scratch)
        if experts:
            pairs = min(received(tokens), MAX_EXPERT_ROWS) * experts.top_k
            widest = max(widest, pairs * (inner + hidden))
        logits = (
            rows * vocab * (4 * float_copies_of_logits + (2 * itemsize if layout.tp > 1 else 0))
        )
        return int(_ALLOCATOR_SLACK * ((widest + 3 * tokens * hidden) * itemsize + logits))

    parts = {
        "weights": Decoder(config, slices).weight_bytes(itemsize),
        "buffers": tokens * 2 * (hidden + own.num_heads * own.head_dim) * itemsize
        + rows * vocab * (8 + itemsize)  # penalties, biases and logits
        + capacity.max_model_len * own.rotary_dim * 4  # the rotary table
        + rows * pages_for(capacity.max_model_len) * 4,
        "activations": activations(tokens, rows, 3),
    }
    if delta:
        update = delta.value_heads + delta.key_heads * delta.key_dim + delta.value_size
        solved = delta.value_heads * (delta.key_dim + delta.value_dim + CHUNK + 2)
        # Each row, and each snapshot, may end a chunk that is nearly empty.
        chunked = min(tokens + 2 * rows * CHUNK, tokens * CHUNK)
        parts["activations"] = activations(tokens, rows, 3, chunked * (delta.channels + solved))
        parts["buffers"] += tokens * (delta.projected_size + delta.value_size) * itemsize
        parts["buffers"] += capacity.max_verify_rows * len(delta.layers) * update * 4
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
            parts["graphs"] = pool + layers * _GRAPH_BYTES_PER_LAYER
    return parts


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / GIB:.2f}" for name, size in parts.items())
