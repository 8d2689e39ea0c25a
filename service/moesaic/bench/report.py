"""Runs workloads against an engine or a server, and sets each figure beside its floor."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from urllib.parse import urlsplit

import torch

from moesaic.bench import engine_driver, floors, server_driver
from moesaic.bench.adapters import add_random_adapters
from moesaic.bench.floors import Ceilings
from moesaic.bench.table import Report
from moesaic.bench.workload import Percentiles, Timing, Workload, measure
from moesaic.checkpoint.config import read_config, with_precisions
from moesaic.checkpoint.drafter import locate_target, with_drafter
from moesaic.core.settings import Settings
from moesaic.engine.startup import choose_device, choose_dtype
from moesaic.models.spec import ModelSpec
from moesaic.runner.footprint import GIB

logger = logging.getLogger(__name__)

_MOSTLY_PLAIN = 1.02  # tokens a step, below which the median step has no drafts


def bench_engine(
    settings: Settings,
    workloads: Sequence[Workload],
    rounds: int,
    ceilings: Ceilings | None,
    forced_tokens: float | None = None,
) -> Report:
    spec, device, dtype = describe(settings)
    ceilings = ceilings or floors.measure_ceilings(device, dtype)  # while there is room
    engine = engine_driver.load_engine(settings, forced_tokens)
    spec, rows = replace(spec, runs_draft=engine.rank.runner.model.spec.runs_draft), []
    for work in workloads:
        engine_driver.require_room(engine, work)
    for work in workloads:
        names = add_random_adapters(engine, work.adapters) if work.adapters else ()
        run_round = partial(engine_driver.run_round, engine, adapters=names, **_sending(work))
        timing = measure(run_round, work, spec.vocab_size, rounds)
        experts = engine_driver.count_experts_read(engine, work)
        drafts = engine.rank.memory.capacity.drafts_that_fit(work.streams)
        rows.append(_row(spec, settings, dtype, work, timing, ceilings, experts, drafts))
    warmup, stats = engine.rank.warmup, engine.stats()
    return {
        "model": settings.model,
        "device": engine.info.device,
        "dtype": engine.info.dtype,
        **_ceiling_figures(ceilings),
        "kernel_warmup_s": warmup.kernel_seconds,
        "capture_s": warmup.capture_seconds,
        "capture_gib": warmup.capture_bytes / GIB,
        "late_compiles": stats.late_compiles,
        "most_drafts": engine.rank.memory.capacity.max_drafts,
        "forced_tokens_per_step": forced_tokens,
        "workloads": rows,
    }


def bench_server(
    settings: Settings,
    url: str,
    headers: Mapping[str, str],
    workloads: Sequence[Workload],
    rounds: int,
    ceilings: Ceilings | None,
) -> Report:
    spec, device, dtype = describe(settings)
    run_round = partial(server_driver.run_round, url, headers, settings.model_name)
    timings = [
        measure(partial(run_round, **_sending(work)), work, spec.vocab_size, rounds)
        for work in workloads
    ]
    # Only a server on this machine has this machine's ceilings.
    if ceilings is None and urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1"):
        try:
            ceilings = floors.measure_ceilings(device, dtype)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            logger.warning("The server leaves no room to measure the floors. Pass --ceilings.")
    rows = [
        _row(spec, settings, dtype, work, timing, ceilings, None, settings.speculative_tokens or 0)
        for work, timing in zip(workloads, timings, strict=True)
    ]
    return {"model": settings.model, "url": url, **_ceiling_figures(ceilings), "workloads": rows}


def describe(settings: Settings) -> tuple[ModelSpec, torch.device, torch.dtype]:
    settings, folder = locate_target(settings)
    published = read_config(folder, settings.hf_overrides, language_model_only=True)
    spec = replace(with_precisions(published, settings), runs_draft=settings.asked_drafter == "mtp")
    device = choose_device(settings)
    return with_drafter(spec, settings), device, choose_dtype(settings, spec, device)


def _sending(work: Workload) -> Report:
    return {"sampling": work.sampling, "spacing_s": work.spacing_s}


def _row(
    spec: ModelSpec,
    settings: Settings,
    dtype: torch.dtype,
    work: Workload,
    timing: Timing,
    ceilings: Ceilings | None,
    experts_read: float | None,
    drafts: int,
) -> Report:
    row: Report = work._asdict()
    for name, value in asdict(timing).items():
        if name in ("first_token_ms", "inter_token_ms"):
            row |= {f"{name}_{p}": getattr(value, p, None) for p in Percentiles._fields}
        else:
            row[name] = value
    if timing.decode_step_ms and timing.tokens_per_step:
        row["ms_per_step"] = timing.decode_step_ms * timing.tokens_per_step
        rate = 1e3 * work.streams / timing.decode_step_ms
        row["decode_tokens_per_s"] = None if work.rate else rate
    else:
        row |= dict.fromkeys(("ms_per_step", "decode_tokens_per_s"))
    if settings.adaptive_speculation and (timing.tokens_per_step or 1) < _MOSTLY_PLAIN:
        drafts = 0
    even = floors.evenly_routed_experts(spec, work.streams * (1 + drafts))
    row |= {"experts_read": experts_read, "experts_read_if_even": even}
    row |= dict.fromkeys(
        ("prefill_floor_ms", "prefill_floor_ratio", "decode_floor_ms", "decode_floor_ratio")
    )
    if ceilings is None or timing.prefill_ms is None:  # steady arrivals have no one batch
        return row
    floor = 1e3 * floors.prefill_flops(spec, work) / ceilings.matmul_flops
    row |= {"prefill_floor_ms": floor, "prefill_floor_ratio": floor / timing.prefill_ms}
    drafted = drafts or (timing.tokens_per_step or 1) >= _MOSTLY_PLAIN
    steady = not (drafted and settings.adaptive_speculation)  # or steps have no one floor
    if steady and timing.inter_token_ms and timing.inter_token_ms.p50:
        size = floors.decode_bytes(spec, work, dtype.itemsize, experts_read or even or 0)
        if drafts and spec.runs_draft:
            size += drafts * floors.draft_bytes(spec, work, dtype.itemsize)
        if drafts and spec.drafter:
            size += floors.drafter_bytes(spec, work, dtype.itemsize, drafts)
        floor = 1e3 * size / ceilings.copy_bytes_per_s
        row |= {"decode_floor_ms": floor, "decode_floor_ratio": floor / timing.inter_token_ms.p50}
    return row


def _ceiling_figures(ceilings: Ceilings | None) -> Report:
    return {
        "copy_tb_per_s": ceilings and ceilings.copy_bytes_per_s / 1e12,
        "matmul_tflops": ceilings and ceilings.matmul_flops / 1e12,
    }
