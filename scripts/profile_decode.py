"""Where a decode step's time goes: python -m scripts.profile_decode CONFIG [STREAMS ...]

It traces a running engine with random weights. The GPU is idle whenever no kernel or copy
runs, within a step too. Kernels overlap, so each is charged from the end of those before it.
"""

import sys
from collections import Counter
from collections.abc import Iterable

import torch
from torch.profiler import ProfilerActivity, profile

from moesaic.bench.engine_driver import load_engine, require_room, submit
from moesaic.bench.workload import Workload
from moesaic.core.settings import Settings
from moesaic.engine.engine import Engine

STEPS, IDLE = 20, "idle"
Span = tuple[float, float, str]  # its start, end and name


def charge(spans: Iterable[Span]) -> Counter[str]:
    """Give each moment to the earliest span that covers it, or to IDLE."""
    times: Counter[str] = Counter()
    ordered = sorted(spans)
    reached = ordered[0][0]
    for start, end, name in ordered:
        times[IDLE] += max(start - reached, 0)
        times[name] += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return times


def trace(engine: Engine, streams: int) -> list[Span]:
    require_room(engine, work := Workload(streams, 1024, 128))
    ids = submit(engine, work.prompts(engine.info.vocab_size), work.output_len)
    while len(engine.step()) < streams:
        assert engine.has_work, "the first streams ended before the last began"
    with profile(activities=[ProfilerActivity.CUDA]) as traced:
        for _ in range(2 * STEPS):
            engine.step()
        torch.cuda.synchronize()
    engine.abort(ids)
    while engine.has_work:
        engine.step()
    events = (each for each in traced.events() if each.device_type.name == "CUDA")
    spans = sorted((each.time_range.start, each.time_range.end, each.name) for each in events)
    # The first steps also pay for the start of the trace.
    starts = [index for index, span in enumerate(spans) if span[2] == "_embed"]
    return spans[starts[-STEPS - 1] : starts[-1] + 1]


def main(config: str, *streams: str) -> None:
    engine = load_engine(Settings(model=config, load_format="dummy", language_model_only=True))
    for count in map(int, streams or (1, 16, 64, 256)):
        times = charge(trace(engine, count))
        step_ms, idle = times.total() / STEPS / 1e3, times[IDLE] / times.total()
        print(f"{count} streams: {step_ms:.2f} ms a step, {idle:.1%} of it idle")
        for name, microseconds in times.most_common(12):
            print(f"  {microseconds / STEPS:8.0f} us  {name[:60]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
