"""The one memory plan. It is arithmetic on the config, so it is known before anything loads."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch

from moesaic.core.errors import StartupError
from moesaic.core.model_config import ModelConfig
from moesaic.core.settings import Settings
from moesaic.core.step import PAGE_SIZE, Capacity, pages_for
from moesaic.graphs.buckets import Buckets
from moesaic.models.decoder import Decoder

MIB, GIB = 1 << 20, 1 << 30
_CPU_CACHE_BYTES = 4 * GIB
_CPU_SERVICE_BYTES = 2 * GIB  # left for Ray, the router and torch itself
_CGROUP = Path("/sys/fs/cgroup")
# The CUDA context, kernels' code, and the workspaces of cuBLAS and FlashInfer.
_CUDA_RUNTIME_BYTES = 1280 * MIB
# What the driver keeps for one layer of one bucket's graphs.
_GRAPH_BYTES_PER_LAYER = 256 << 10
# The allocator rounds blocks up, and cannot use every gap.
_ALLOCATOR_SLACK = 1.5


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
    """Give the cache what is left of `budget`, or raise and name the setting to change."""
    context = settings.context_within(config.max_positions)
    plan = partial(_plan, config, settings, dtype, budget, on_gpu, context)
    if settings.max_num_batched_tokens or not on_gpu:
        return plan(settings.max_num_batched_tokens or 512)
    # Large steps prefill faster, but are not worth a shorter context.
    with suppress(StartupError):
        roomy = plan(8192)
        if settings.kv_cache_tokens or roomy.capacity.max_model_len == context:
            return roomy
    return plan(2048)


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

    parts = _fixed_parts(config, *sized_for(context, 0), dtype.itemsize, on_gpu)
    page_bytes = PAGE_SIZE * kv_bytes_per_token(config, dtype.itemsize)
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
            remedy = "choose a smaller model or a larger device, since the weights alone do not fit"
        raise StartupError(
            f"The model needs {sum(parts.values()) / GIB:.2f} GiB ({_listed(parts)}), but "
            f"{budget / GIB:.2f} GiB are available. "
            + (f"Raise --gpu-memory-utilization, or {remedy}." if on_gpu else f"Please {remedy}.")
            + ("" if dtype.itemsize == 2 else " --dtype bfloat16 halves the weights and the cache.")
        )
    if settings.max_model_len is not None and context > pages * PAGE_SIZE:
        raise StartupError(
            f"--max-model-len is {context}, but --kv-cache-tokens holds only {pages * PAGE_SIZE}."
        )
    return MemoryPlan(*sized_for(min(context, pages * PAGE_SIZE), pages), parts, budget)


def memory_budget(device: torch.device, utilization: float) -> int:
    if device.type != "cuda":
        return min(int(psutil.virtual_memory().available), _container_limit())
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    budget = int(total * utilization)
    # Part of what is not free is this process's own context, which the plan counts.
    if budget > free + _CUDA_RUNTIME_BYTES // 2:
        raise StartupError(
            f"--gpu-memory-utilization {utilization} asks for {budget / GIB:.2f} GiB, but only "
            f"{free / GIB:.2f} of the GPU's {total / GIB:.2f} GiB are free. Lower it, or end the "
            "other programs on this GPU."
        )
    return budget


def _container_limit() -> int:
    """In a container, psutil reports the host's memory."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, v1
        with suppress(OSError, ValueError):  # absent, or "max"
            return int((_CGROUP / name).read_text()) - _CPU_SERVICE_BYTES
    return sys.maxsize


def used_gpu_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def kv_bytes_per_token(config: ModelConfig, itemsize: int) -> int:
    return 2 * config.num_layers * config.num_kv_heads * config.head_dim * itemsize


def _fixed_parts(
    config: ModelConfig, capacity: Capacity, buckets: Buckets, itemsize: int, on_gpu: bool
) -> dict[str, int]:
    rows, tokens, vocab = capacity.max_rows, capacity.max_step_tokens, config.padded_vocab_size
    widest = max(config.qkv_size, 3 * config.intermediate_size)
    if experts := config.experts:
        widest = max(widest, experts.top_k * (experts.intermediate_size + config.hidden_size))

    def activations(tokens: int, rows: int, float_copies_of_logits: int) -> int:
        layers = tokens * (widest + 3 * config.hidden_size) * itemsize
        return int(_ALLOCATOR_SLACK * (layers + float_copies_of_logits * rows * vocab * 4))

    parts = {
        "weights": sum(weight.numel() for weight in Decoder(config).parameters()) * itemsize,
        "buffers": tokens * 2 * (config.hidden_size + config.num_heads * config.head_dim) * itemsize
        + rows * vocab * (8 + itemsize)  # penalties, biases and logits
        + capacity.max_model_len * config.head_dim * 4  # the rotary table
        + rows * pages_for(capacity.max_model_len) * 4,
        "activations": activations(tokens, rows, 3),
    }
    if on_gpu:
        parts["CUDA runtime"] = _CUDA_RUNTIME_BYTES
        if shapes := buckets.shapes:
            pool = activations(shapes[0].num_tokens, buckets.decode[-1], 2)
            parts["graphs"] = pool + len(shapes) * config.num_layers * _GRAPH_BYTES_PER_LAYER
    return parts


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / GIB:.2f}" for name, size in parts.items())
