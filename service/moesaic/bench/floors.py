"""The least time that a step could take on a device, from its bytes and its arithmetic."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from moesaic.bench.workload import Workload
from moesaic.core.model_config import ModelConfig
from moesaic.runner.memory import kv_bytes_per_token, state_bytes


class Ceilings(NamedTuple):
    copy_bytes_per_s: float  # read plus written
    matmul_flops: float


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    on_gpu = device.type == "cuda"

    def seconds(operation: Callable[[], object], repeats: int) -> float:
        times = []
        for _ in range(3):
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                operation()
            torch.get_device_module(device).synchronize()
            times.append((time.perf_counter() - start) / repeats)
        return min(times)

    # Random values, since a card multiplies zeros faster.
    source, target = torch.randn((2, 1 << (29 if on_gpu else 25)), device=device, dtype=dtype)
    side = 8192 if on_gpu else 1024
    left, right = source[: 2 * side * side].view(2, side, side)
    return Ceilings(
        2 * source.nbytes / seconds(lambda: target.copy_(source), 20 if on_gpu else 1),
        2 * side**3 / seconds(lambda: left @ right.T, 10 if on_gpu else 1),
    )


def evenly_routed_experts(config: ModelConfig, tokens: int) -> float | None:
    """Model how many of a layer's experts some tokens reach, if all are equally likely."""
    if (experts := config.experts) is None:
        return None
    return experts.count * (1 - (1 - experts.top_k / experts.count) ** tokens)


def decode_bytes(
    config: ModelConfig, workload: Workload, itemsize: int, experts_read: float
) -> float:
    """Count what a decode step must read, at the workload's mean context."""
    weights = decode_weights(config, experts_read)
    context = workload.input_len + workload.output_len / 2
    memory = context * kv_bytes_per_token(config, itemsize) + state_bytes(config, itemsize)
    return weights * itemsize + workload.streams * memory


def draft_bytes(config: ModelConfig, workload: Workload, itemsize: int) -> float:
    """Count what one pass of the MTP head must read, with even routing."""
    experts = config.experts and replace(config.experts, layers=frozenset({0}))
    head = replace(config, num_layers=1, delta_net=None, experts=experts)
    experts_read = evenly_routed_experts(head, workload.streams) or 0
    join = 2 * config.hidden_size**2 * itemsize
    return decode_bytes(head, workload, itemsize, experts_read) + join


def decode_weights(config: ModelConfig, experts_used: float) -> float:
    return _layer_weights(config, experts_used) + config.vocab_size * config.hidden_size


def prefill_flops(config: ModelConfig, workload: Workload) -> float:
    tokens, top_k = workload.input_len, config.experts.top_k if config.experts else 0
    visible_pairs = tokens * (tokens + 1) / 2
    attention = (
        2 * visible_pairs * len(config.attention_layers) * config.num_heads * config.head_dim
    )
    if delta := config.delta_net:  # a token reads its matrices twice, and adds to them
        attention += 3 * tokens * len(delta.layers) * delta.key_dim * delta.value_size
    head = config.vocab_size * config.hidden_size
    return 2 * workload.streams * (tokens * _layer_weights(config, top_k) + attention + head)


def _layer_weights(config: ModelConfig, experts_used: float) -> float:
    """Count the matrix elements of all layers, with this many experts in each."""
    attention = config.qkv_size + config.num_heads * config.head_dim
    columns: float = len(config.attention_layers) * attention
    if delta := config.delta_net:
        columns += len(delta.layers) * (delta.projected_size + delta.value_size)
    dense_layers = config.num_layers
    if experts := config.experts:
        dense_layers -= 0 if experts.shared else len(experts.layers)
        per_layer = experts.count + 3 * experts.intermediate_size * experts_used
        columns += len(experts.layers) * per_layer
    return config.hidden_size * (columns + dense_layers * 3 * config.intermediate_size)
