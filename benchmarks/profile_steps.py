"""Where a step's time goes: python -m benchmarks.profile_steps CONFIG [FLAGS OF AN ENGINE]

It runs an engine with random weights. CUDA events time the gap between two decode steps' models.
Then a trace lists the kernels, each charged from the end of those before it, and the idle time
under the kernel or copy that ends it. The tracer slows the host, so a short step idles more there.
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from statistics import mean, median
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from moesaic.bench.engine_driver import load_engine, require_room, submit
from moesaic.bench.workload import Workload
from moesaic.commands.flags import add_settings_flags, settings_from_flags
from moesaic.core.settings import GROUP_SETTINGS, SERVER_SETTINGS, Settings
from moesaic.engine.engine import Engine

PROMPT = 1024
Span = tuple[float, float, str]  # its start, end and name


def charge(spans: Iterable[Span]) -> tuple[Counter[str], Counter[str]]:
    """Give each moment to the earliest span that covers it, or else as idle to the next one."""
    busy: Counter[str] = Counter()
    idle: Counter[str] = Counter()
    ordered = sorted(spans)
    reached = ordered[0][0]
    for start, end, name in ordered:
        idle[name] += max(start - reached, 0)
        busy[name] += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return +busy, +idle


def summary(title: str, spans: Iterable[Span], steps: int) -> str:
    """Of the last `steps` whole steps. Times are in microseconds."""
    ordered = sorted(spans)
    starts = [index for index, span in enumerate(ordered) if span[2] == "_embed"]
    busy, idle = charge(ordered[starts[-steps - 1] : starts[-1] + 1])
    total = busy.total() + idle.total()
    lines = [f"{title}: {total / steps / 1e3:.2f} ms a step, {idle.total() / total:.1%} of it idle"]
    gaps = [(f"idle before {name}", time) for name, time in idle.most_common(8)]
    for name, microseconds in busy.most_common(16) + gaps:
        lines.append(f"  {microseconds / steps:8.0f} us  {name[:60]}")
    return "\n".join(lines)


def report(title: str, engine: Engine, steps: int) -> None:
    """Trace twice as many steps, since the first ones also pay for the start of the trace."""
    with profile(activities=[ProfilerActivity.CUDA]) as traced:
        for _ in range(2 * steps):
            engine.step()
        torch.cuda.synchronize()
    events = (each for each in traced.events() if each.device_type.name == "CUDA")
    spans = ((each.time_range.start, each.time_range.end, each.name) for each in events)
    print(summary(title, spans, steps))


def time_gaps(engine: Engine, steps: int) -> str:
    """A gap includes the few kernels that prepare the inputs, so it bounds the idle time."""
    runner, run = engine.rank.runner, engine.rank.runner._run
    stream, marks = torch.cuda.current_stream(), []

    def marked(*args: Any) -> None:
        marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
        run(*args)
        marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))

    with mock.patch.object(runner, "_run", marked):
        for _ in range(steps + 1):
            engine.step()
    torch.cuda.synchronize()
    times = [earlier.elapsed_time(later) for earlier, later in pairwise(marks[1:])]
    gaps, total = [1e3 * ms for ms in times[::2]], 1e3 * sum(times)
    return (
        f"{total / steps:.0f} us a step, {sum(gaps) / total:.1%} of it between steps. A gap takes "
        f"{mean(gaps):.1f} us on average, {median(gaps):.1f} at the median, {max(gaps):.1f} at most"
    )


def each_decoding(engine: Engine, streams: Iterable[int]) -> Iterator[str]:
    """Yield a title whenever one of these numbers of streams has got past its prompts."""
    for count in streams:
        while engine.has_work:
            engine.step()
        require_room(engine, work := Workload(count, PROMPT, 128))
        ids = submit(engine, work.prompts(engine.info.vocab_size), work.output_len)
        while len(engine.step()) < count:
            assert engine.has_work, "the first streams ended before the last began"
        yield f"Decode of {count} streams"
        engine.abort(ids)


def profile_engine(engine: Engine, streams: list[int]) -> None:
    for title in each_decoding(engine, streams):  # first, since the tracer never quite lets go
        print(f"{title}, untraced: {time_gaps(engine, 50)}")
    for title in each_decoding(engine, streams):
        report(title, engine, 20)
    vocab_size, step_tokens = engine.info.vocab_size, engine.rank.memory.capacity.max_step_tokens
    submit(engine, Workload(4 * step_tokens // PROMPT, PROMPT, 1).prompts(vocab_size), 1)
    report(f"Prefill of {step_tokens} tokens, in prompts of {PROMPT}", engine, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16, 64, 256])
    add_settings_flags(parser, Settings.model_fields.keys() - SERVER_SETTINGS - GROUP_SETTINGS)
    args = parser.parse_args()
    settings = settings_from_flags(args, load_format="dummy", language_model_only=True)
    if settings.drafts_by_default:
        settings = settings.model_copy(update={"speculative_tokens": 0})
    profile_engine(load_engine(settings), args.streams)


if __name__ == "__main__":
    main()
