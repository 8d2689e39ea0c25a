"""Models what each layout of a model would hold, send and take. Nothing here is measured."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from moesaic.bench import floors
from moesaic.bench.exchanges import Group
from moesaic.bench.workload import Workload
from moesaic.checkpoint.config import model_to_run, with_precisions
from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.settings import Settings
from moesaic.models.spec import ModelSpec
from moesaic.parallel.choice import modelled_backend
from moesaic.runner.footprint import GIB
from moesaic.runner.memory import MemoryPlan, plan_memory


class Machines(NamedTuple):
    gpus: int
    gpus_per_node: int
    memory_bytes: int  # of one GPU
    ceilings: floors.Ceilings


class Estimate(NamedTuple):
    """What one layout would hold, send and take."""

    layout: str
    groups: int
    weights_gib: float  # these three are a rank's
    cache_gib: float
    memory_gib: float
    cache_tokens: int  # over all shards
    context: int
    all_to_all_bytes: int  # that a rank sends in a decode step
    exchanges: int  # likewise
    link_ms: float  # their time, which the floor includes
    step_floor_ms: float | None  # None if the streams cannot all run at once
    flags: str


def estimate_layouts(
    spec: ModelSpec, base: Settings, dtype: torch.dtype, machines: Machines, work: Workload
) -> list[Estimate]:
    """Return the layouts that use every GPU and fit, the quickest first."""
    budget = int(machines.memory_bytes * base.gpu_memory_utilization)
    spec = with_precisions(spec, base)
    estimates, refusal, to_run = [], "", model_to_run(spec, base)
    sizes = dtype.itemsize, spec.routed_size, machines.gpus_per_node
    for candidate in _candidates(to_run, base, machines.gpus):
        backend = modelled_backend(base.all2all_backend, candidate.layout, *sizes)
        settings = candidate.model_copy(update={"all2all_backend": backend})
        try:
            memory = plan_memory(to_run, settings, dtype, budget, on_gpu=True)
        except StartupError as error:
            refusal = f"With {settings.layout}: {str(error).partition(' Raise ')[0]}"
        else:
            estimates.append(_estimate(spec, settings, memory, dtype.itemsize, machines, work))
    if not estimates:
        raise StartupError(f"No layout fits on {machines.gpus} of these GPUs. {refusal}")
    return sorted(estimates, key=lambda each: (each.step_floor_ms or math.inf, -each.cache_tokens))


def _candidates(spec: ModelSpec, base: Settings, gpus: int) -> Iterator[Settings]:
    """Yield each valid layout's settings, smallest groups first. Dense models get one shard."""
    for size in _divisors(gpus):
        for tp in _divisors(size) if spec.moe else [size]:
            for spread in (False, True) if spec.moe and size > 1 else (False,):
                shape = {"tensor_parallel_size": tp, "data_parallel_size": size // tp}
                update = shape | {"enable_expert_parallel": spread, "groups": gpus // size}
                if not spread:
                    update |= {"enable_eplb": False, "num_redundant_experts": 0}
                settings = base.model_copy(update=update)
                try:
                    spec.check_layout(settings.layout)
                except StartupError:
                    continue
                yield settings


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, min(number, 256) + 1) if number % n == 0]


def _estimate(
    spec: ModelSpec,
    settings: Settings,
    memory: MemoryPlan,
    itemsize: int,
    machines: Machines,
    work: Workload,
) -> Estimate:
    layout, capacity = settings.layout, memory.capacity
    shards, cache_tokens = layout.dp * settings.groups, capacity.cache_tokens
    own = work._replace(streams=math.ceil(work.streams / shards))
    length = work.input_len + work.output_len
    held = min(length, capacity.page_groups[0].window or length)
    runs = own.streams <= min(capacity.max_sequences, cache_tokens // held)
    runs &= length <= capacity.max_model_len
    group = Group(
        spec, layout, itemsize, machines.gpus_per_node, all2all_backend=settings.all2all_backend
    )
    rows = memory.buckets.shape_for(own.streams, decode_only=True).num_tokens
    exchanges = group.exchanges(rows)
    link_s = group.seconds(exchanges)
    seconds = link_s + device_seconds(spec, layout, own, itemsize, machines.ceilings)
    sizes = {"tensor-parallel-size": layout.tp, "data-parallel-size": layout.dp}
    flags = [f"--{name} {n}" for name, n in (sizes | {"groups": settings.groups}).items() if n > 1]
    return Estimate(
        layout=str(layout),
        groups=settings.groups,
        weights_gib=memory.parts["weights"] / GIB,
        cache_gib=(memory.parts["KV cache"] + memory.parts.get("states", 0)) / GIB,
        memory_gib=sum(memory.parts.values()) / GIB,
        cache_tokens=cache_tokens * shards,
        context=capacity.max_model_len,
        all_to_all_bytes=round(group.all_to_all_bytes(rows)),
        exchanges=exchanges.total(),
        link_ms=1e3 * link_s,
        step_floor_ms=1e3 * seconds if runs else None,
        flags=" ".join(flags + ["--enable-expert-parallel"] * layout.spreads_experts),
    )


def device_seconds(
    spec: ModelSpec, layout: Layout, work: Workload, itemsize: int, ceilings: floors.Ceilings
) -> float:
    """Return the floor of a rank's own work in a decode step. `work` is its shard's."""
    part = spec.part(layout)
    read, computed = _own_experts(spec, layout, work)
    flops = work.streams * floors.decode_flops(spec, part, computed)
    reading_s = floors.decode_bytes(spec, work, itemsize, read, part) / ceilings.copy_bytes_per_s
    return max(reading_s, flops / ceilings.matmul_flops)


def experts_share(spec: ModelSpec, layout: Layout, work: Workload, itemsize: int) -> float:
    """Return the routed experts' share of the bytes that a rank reads in a decode step."""
    without, whole = (
        floors.decode_bytes(spec, work, itemsize, read, spec.part(layout))
        for read in (0, _own_experts(spec, layout, work)[0])
    )
    return 1 - without / whole


def _own_experts(spec: ModelSpec, layout: Layout, work: Workload) -> tuple[float, float]:
    """Return how many of a layer's a rank reads in a step, and runs for each token of its shard."""
    if (moe := spec.moe) is None:
        return 0, 0
    held = layout.experts_per_rank(moe.routing.experts) / moe.routing.experts
    reached = floors.evenly_routed_experts(spec, work.streams * layout.dp) or 0
    return held * reached, held * moe.routing.top_k * layout.dp
