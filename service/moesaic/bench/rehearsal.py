"""Times one rank of a group on one device, and models the time of its exchanges."""

import statistics
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from moesaic.bench import engine_driver, floors
from moesaic.bench.exchanges import Exchange, Group
from moesaic.bench.layouts import device_seconds, experts_share
from moesaic.bench.stand_ins import AbsentPeers, ForcedRehearsedRunner, RehearsedRunner
from moesaic.bench.table import Report
from moesaic.bench.workload import Workload, random_ids
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.core.step import Demand, StepShape
from moesaic.engine.engine import Engine
from moesaic.engine.startup import start_rank
from moesaic.host.heap import keep_collections_out_of_steps
from moesaic.runner.footprint import GIB

_NEVER = 2**62


class _Step(NamedTuple):
    seconds: float
    tokens: int  # that it gave all streams together


def rehearse(
    settings: Settings,
    workloads: Sequence[Workload],
    rounds: int,
    ceilings: floors.Ceilings,
    gpus_per_node: int,
    forced_tokens: float | None = None,
) -> Report:
    """A workload's streams are those of the rank's own shard. Every other shard has as many."""
    engine = load_rank(settings, gpus_per_node, forced_tokens)
    keep_collections_out_of_steps()
    rank, model = engine.rank, engine.rank.runner.model
    how = not settings.disable_custom_all_reduce, settings.all2all_backend
    group = Group(model.spec, rank.topology.layout, model.embedding.itemsize, gpus_per_node, *how)
    has_twins = group.backend == "nccl_ep" or (group.backend, group.layout.tp) == ("collective", 1)
    if rank.runner.halves is not None and not has_twins:
        raise StartupError(
            f"A real group of {group.layout} would not use --enable-dbo. Leave it out."
        )
    for work in workloads:
        engine_driver.require_room(engine, work)
    rows = [_row(engine, group, work, rounds, ceilings) for work in workloads]
    return {
        "model": settings.model,
        "device": engine.info.device,
        "dtype": engine.info.dtype,
        "rehearsed_rank_of": str(group.layout),
        "gpus_per_node": gpus_per_node,
        "modelled_all_to_all": group.backend if group.layout.sends_tokens else None,
        "weights_gib": rank.memory.parts["weights"] / GIB,
        "copy_tb_per_s": ceilings.copy_bytes_per_s / 1e12,
        "matmul_tflops": ceilings.matmul_flops / 1e12,
        "late_compiles": engine.stats().late_compiles,
        "forced_tokens_per_step": forced_tokens,
        "workloads": rows,
    }


def load_rank(settings: Settings, gpus_per_node: int, forced_tokens: float | None = None) -> Engine:
    """Start a group's first rank. Every step is alike: no expert moves, and drafts do not adapt."""
    fixed = {"eplb_step_interval": _NEVER, "adaptive_speculation": False, "kv_offloading_size": 0}
    no_drafts = {"speculative_tokens": 0} if settings.drafts_by_default else {}
    settings = settings.model_copy(update=fixed | no_drafts)
    runner_type = ForcedRehearsedRunner if forced_tokens else RehearsedRunner
    rank = start_rank(settings, runner_type=runner_type, stand_ins=AbsentPeers(gpus_per_node))
    if forced_tokens and isinstance(rank.runner, ForcedRehearsedRunner):
        rank.runner.tokens_per_step = forced_tokens
    return Engine.on(rank, settings)


def _row(
    engine: Engine, group: Group, work: Workload, rounds: int, ceilings: floors.Ceilings
) -> Report:
    runner, memory = engine.rank.runner, engine.rank.memory
    assert isinstance(runner, RehearsedRunner)
    prompts = work.prompts(runner.own_tokens, random_ids(work.shared, runner.own_tokens))
    # It also fills the prefix cache, so that the streams of a round start together.
    prefill_s = max(times[0] for times in engine_driver.run_round(engine, prompts, 1))
    steps = [step for _ in range(rounds) for step in _full_steps(engine, prompts, work)]
    if not steps:
        name = ":".join(map(str, work[:3]))
        raise StartupError(f"In --work {name}, the streams never all decode at once. Raise OUT.")
    drafts = memory.capacity.drafts_that_fit(work.streams)
    shape = engine.buckets.fit([Demand(work.streams * (1 + drafts), False, drafts, work.streams)])
    halved = runner.twin_for(shape) is not None
    exchanges = _exchanges(group, shape, halved)
    compute_s, link_s = statistics.median(step.seconds for step in steps), group.seconds(exchanges)
    hidden_s = 0.0
    if halved:
        half = work._replace(streams=-(-work.streams // 2))
        experts_s = compute_s * experts_share(group.spec, group.layout, half, group.itemsize)
        hidden_s = group.hidden_seconds(shape.num_tokens, experts_s, compute_s - experts_s)
    per_gpu = statistics.mean(step.tokens for step in steps) / group.layout.tp
    floor_s = device_seconds(group.spec, group.layout, work, group.itemsize, ceilings)
    return work._asdict() | {
        "measured_prefill_ms": 1e3 * prefill_s,
        "measured_step_ms": 1e3 * compute_s,
        "measured_tokens_per_gpu_s": per_gpu / compute_s,
        "step_floor_ms": None if drafts else 1e3 * floor_s,
        "step_floor_ratio": None if drafts else floor_s / compute_s,
        "exchanges": exchanges.total(),
        "modelled_link_ms": 1e3 * link_s,
        "modelled_link_ms_at_best": 1e3 * group.seconds(exchanges, forwards=True),
        "modelled_hidden_link_ms": 1e3 * hidden_s if halved else None,
        "modelled_tokens_per_gpu_s": per_gpu / (compute_s + link_s - hidden_s),
    }


def _full_steps(engine: Engine, prompts: list[list[int]], work: Workload) -> list[_Step]:
    """Run a round, and return its steps in which every stream decoded, as in the step before."""
    engine_driver.submit(engine, prompts, work.output_len, work.sampling)
    steps, full_since = [], None
    while engine.has_work:
        counts = [len(update.token_ids) for update in engine.step() if update.token_ids]
        now, full = time.perf_counter(), len(counts) == work.streams
        if full and full_since is not None:
            steps.append(_Step(now - full_since, sum(counts)))
        full_since = now if full else None
    return steps


def _exchanges(group: Group, shape: StepShape, halved: bool) -> Counter[Exchange]:
    exchanges = group.exchanges(shape.num_tokens, halved=halved)
    if shape.draft_shape and group.spec.draft and group.spec.runs_draft:
        one_pass = group.exchanges(shape.draft_shape.num_tokens, group.spec.draft.sublayers)
        return sum([one_pass] * shape.drafts, exchanges)
    return exchanges
