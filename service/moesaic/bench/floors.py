"""The least time that a step could take on a device, from its bytes and its arithmetic."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from moesaic.bench.schemes import Counts, SublayerSchemes, added, schemes_of
from moesaic.bench.workload import Workload
from moesaic.models.spec import Cost, EagleSpec, ModelSpec, Part, Sublayer, first_after_caches


class Ceilings(NamedTuple):
    """A device's peak memory bandwidth and arithmetic rate."""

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


def evenly_routed_experts(spec: ModelSpec, tokens: int) -> float | None:
    """Model how many of a layer's experts some tokens reach, if all are equally likely."""
    if spec.moe is None:
        return None
    routing = spec.moe.routing
    return routing.experts * (1 - (1 - routing.top_k / routing.experts) ** tokens)


def decode_bytes(
    spec: ModelSpec,
    workload: Workload,
    itemsize: int,
    experts_read: float,
    part: Part | None = None,
) -> float:
    """Count what a decode step must read, at the workload's mean context, on one rank if given."""
    own = spec.shard(part) if part else spec
    weights = _decode_weights(spec, own, experts_read)
    return _bytes(weights, itemsize) + _cache_bytes(own, own.sublayers, workload, itemsize)


def draft_bytes(spec: ModelSpec, workload: Workload, itemsize: int) -> float:
    """Count what one pass of the MTP head must read, with even routing."""
    assert spec.draft is not None
    sublayers, experts_read = spec.draft.sublayers, evenly_routed_experts(spec, workload.streams)
    layer = _weights(_costs(spec, sublayers), schemes_of(spec).draft, experts_read or 0)
    weights = _bytes(layer, itemsize) + _bytes(_head_weights(spec, spec), itemsize)
    join = 2 * spec.hidden_size**2 * itemsize
    return weights + join + _cache_bytes(spec, sublayers, workload, itemsize)


def drafter_bytes(spec: ModelSpec, workload: Workload, itemsize: int, drafts: int) -> float:
    """Count what a round of the drafter must read. A block needs one pass for all its drafts."""
    assert spec.drafter is not None
    own, design, hidden = spec.drafter.model, spec.drafter.design, spec.hidden_size
    weights = sum(cost.weights for cost in _costs(own, own.sublayers)) + own.vocab_size * hidden
    cache = _cache_bytes(own, own.sublayers, workload, itemsize)
    fusing = len(spec.drafter.taps) * hidden**2 * itemsize
    if isinstance(design, EagleSpec):  # its attention reads two vectors
        weights += hidden * spec.drafter.attentions[0].projected_size
        return fusing + drafts * (weights * itemsize + cache)
    biases = drafts * design.markov.rank * own.vocab_size if design.markov else 0
    return fusing + (weights + biases) * itemsize + cache


def decode_flops(spec: ModelSpec, part: Part, experts_used: float) -> float:
    """Count a rank's arithmetic on the matrices for one token, in 16-bit operations."""
    return _flops(_decode_weights(spec, spec.shard(part), experts_used))


def prefill_flops(spec: ModelSpec, workload: Workload) -> float:
    """Count a prefill's arithmetic, in 16-bit operations. A shared prefix is cached."""
    own = _prompt_flops(spec, workload.input_len)
    own -= _prompt_flops(spec, workload.shared) if workload.shared else 0
    return workload.streams * (own + _flops(_head_weights(spec, spec)))


def _prompt_flops(spec: ModelSpec, tokens: int) -> float:
    top_k = spec.moe.routing.top_k if spec.moe else 0
    costs, schemes = _costs(spec, spec.sublayers, context=tokens), schemes_of(spec).sublayers
    products = tokens * _flops(_weights(costs, schemes, top_k))
    if not spec.runs_draft:  # only the last token needs the sublayers after the last cache
        last = first_after_caches(spec.sublayers)
        products -= (tokens - 1) * _flops(_weights(costs[last:], schemes[last:], top_k))
    return products + 2 * sum(cost.prefill_products for cost in costs)


def _costs(
    spec: ModelSpec, sublayers: Sequence[Sublayer], itemsize: int = 2, context: float = 0
) -> list[Cost]:
    usage = spec.usage(itemsize, context)
    return [each.op.cost(usage) for each in sublayers]


def _cache_bytes(
    spec: ModelSpec, sublayers: Sequence[Sublayer], workload: Workload, itemsize: int
) -> float:
    def read(context: float) -> float:
        return sum(cost.decode_bytes for cost in _costs(spec, sublayers, itemsize, context))

    each = read(workload.input_len + workload.output_len / 2)
    once = read(workload.shared) - read(0) if workload.shared else 0
    return workload.streams * (each - once) + once


def _decode_weights(spec: ModelSpec, own: ModelSpec, experts_used: float) -> Counts:
    """Count the elements of all matrices at the sizes of `own`, with so many experts a layer."""
    layers = _weights(_costs(own, own.sublayers), schemes_of(spec).sublayers, experts_used)
    return added([(layers, 1), (_head_weights(spec, own), 1)])


def _weights(costs: list[Cost], schemes: list[SublayerSchemes], experts_used: float) -> Counts:
    pairs = zip(costs, schemes, strict=True)
    return added((own.counts(cost, experts_used), 1) for cost, own in pairs)


def _head_weights(spec: ModelSpec, own: ModelSpec) -> Counts:
    return {schemes_of(spec).head: own.vocab_size * own.hidden_size}


def _bytes(weights: Counts, itemsize: int) -> float:
    return sum(count * scheme.weight_bytes(itemsize) for scheme, count in weights.items())


def _flops(weights: Counts) -> float:
    return sum(2 * count * scheme.arithmetic_cost for scheme, count in weights.items())
