"""Drives an engine in this process: scheduler, model and sampler, with no router."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from statistics import mean

from moesaic.bench.forced import ForcedRunner
from moesaic.bench.workload import SAMPLINGS, Workload
from moesaic.core.errors import StartupError
from moesaic.core.sequence import SamplingParams, SequenceRequest, SequenceUpdate
from moesaic.core.settings import Settings
from moesaic.core.step import PAGE_SIZE, pages_for
from moesaic.engine.engine import Engine
from moesaic.engine.startup import start_rank
from moesaic.graphs.buckets import Buckets
from moesaic.host.heap import keep_collections_out_of_steps
from moesaic.layers.context import StepContext
from moesaic.layers.moe import ExpertRouter
from moesaic.parallel.dispatch import RoutedTokens
from moesaic.runner.runner import Runner


def load_engine(settings: Settings, forced_tokens: float | None = None) -> Engine:
    """`forced_tokens` is what a step with drafts then yields for each sequence."""
    rank = start_rank(settings, runner_type=ForcedRunner if forced_tokens else Runner)
    if forced_tokens and isinstance(rank.runner, ForcedRunner):
        rank.runner.tokens_per_step = forced_tokens
    engine = Engine.on(rank, settings)
    if copies := rank.copies:  # or the first timings would include its pinning
        copies.copier.memory.wait()
    keep_collections_out_of_steps()  # as a serving engine does
    return engine


def require_room(engine: Engine, workload: Workload) -> None:
    """Raise unless all the streams of a burst can run at once, as its decode figures assume."""
    name = ":".join(map(str, workload[:3]))
    workload = workload._replace(streams=1) if workload.rate else workload
    info, length = engine.info, workload.input_len + workload.output_len
    if engine.rank.memory.capacity.pools and workload.output_len > 1:
        raise StartupError("A pooling model gives one vector an input. Give --work an OUT of 1.")
    window = engine.rank.memory.capacity.page_groups[0].window
    held = min(length, window + PAGE_SIZE) if window else length
    pages = workload.streams * (pages_for(held) + 1)  # admission keeps one spare for each
    pages -= 0 if window else (workload.streams - 1) * (workload.shared // PAGE_SIZE)
    runner = engine.rank.runner
    forced = math.ceil(runner.tokens_per_step) - 1 if isinstance(runner, ForcedRunner) else 0
    verify_rows = workload.streams * (1 + forced) if forced else 0
    if workload.adapters and runner.adapters is None:
        raise StartupError("--work with adapters needs --enable-lora.")
    for flag, needed, available in (
        ("--speculative-tokens", forced, runner.capacity.max_drafts),
        (
            "--max-num-batched-tokens",
            2 * verify_rows,
            runner.capacity.max_step_tokens,
        ),
        ("--max-model-len", length, info.max_model_len),
        ("--max-loras", min(workload.adapters, workload.streams), runner.capacity.adapter_slots),
        ("--max-num-seqs", workload.streams, info.max_num_seqs),
        ("--kv-cache-tokens", pages * PAGE_SIZE, info.cache_tokens),
    ):
        if needed > available:
            raise StartupError(f"--work {name} needs {flag} {needed}, and there is {available}.")


def run_round(
    engine: Engine,
    prompts: list[list[int]],
    output_len: int,
    sampling: str = "greedy",
    adapters: Sequence[str] = (),
    spacing_s: float = 0.0,
) -> list[list[float]]:
    arrivals: list[list[float]] = [[] for _ in prompts]
    start = time.perf_counter()
    requests = _requests(engine, prompts, output_len, sampling, adapters)
    for updates in _steps(engine, requests, spacing_s):
        now = time.perf_counter() - start
        for update in updates:
            arrivals[int(update.id)] += [now] * (1 if update.vector else len(update.token_ids))
    return arrivals


def count_experts_read(engine: Engine, workload: Workload) -> float | None:
    """Measure how many of a layer's experts a decode step reaches, on average."""
    counts: list[tuple[int, int]] = []  # (tokens, experts reached)

    most = workload.streams * (1 + engine.rank.memory.capacity.drafts_that_fit(workload.streams))

    def note(_router: object, args: tuple[object, StepContext], routed: RoutedTokens) -> None:
        if args[1].shape.num_tokens <= most and not engine.scheduler.waiting:
            counts.append((len(routed.hidden), len(routed.expert_ids.unique())))

    model, buckets = engine.rank.runner.model, engine.buckets
    routers = [module for module in model.stack.modules() if isinstance(module, ExpertRouter)]
    if not routers or workload.output_len == 1 or workload.rate:
        return None
    hooks = [router.register_forward_hook(note) for router in routers]
    try:
        prompts = workload.prompts(engine.info.vocab_size)
        requests = _requests(engine, prompts, workload.output_len, workload.sampling)
        for step, _ in enumerate(_steps(engine, requests)):
            # Hooks fire only in eager steps. Those are slow, so a long run takes a sample.
            eager = workload.output_len < 32 or step % 8 == 0
            engine.buckets = Buckets() if eager else buckets
    finally:
        engine.buckets = buckets
        for hook in hooks:
            hook.remove()
    if not counts:
        return None
    fullest = max(counts)[0]
    return mean(experts for tokens, experts in counts if tokens == fullest)


def submit(
    engine: Engine, prompts: list[list[int]], output_len: int, sampling: str = "greedy"
) -> list[str]:
    """Add a sequence for each prompt, and return their ids."""
    engine.add(requests := _requests(engine, prompts, output_len, sampling))
    return [request.id for request in requests]


def _requests(
    engine: Engine,
    prompts: list[list[int]],
    output_len: int,
    sampling: str = "greedy",
    adapters: Sequence[str] = (),
) -> list[SequenceRequest]:
    """One for each prompt. They take the adapters in turn."""
    requests = [
        SequenceRequest(
            str(i), ids, output_len, SamplingParams(**SAMPLINGS[sampling], seed=i), adapter=name
        )
        for (i, ids), name in zip(enumerate(prompts), cycle(adapters or [""]))
    ]
    if pooling := engine.rank.runner.model.spec.pooling:
        last = pooling.reads_one_token
        requests = [
            replace(each, pooled_from=last * (len(each.prompt_ids) - 1)) for each in requests
        ]
    return requests


def _steps(
    engine: Engine, requests: Sequence[SequenceRequest], spacing_s: float = 0.0
) -> Iterator[list[SequenceUpdate]]:
    start, sent = time.perf_counter(), 0
    while sent < len(requests) or engine.has_work:
        elapsed = time.perf_counter() - start
        due = 1 + int(elapsed / spacing_s) if spacing_s else len(requests)
        if new := requests[sent:due]:
            engine.add(new)
            sent += len(new)
        if engine.has_work:
            yield engine.step()
