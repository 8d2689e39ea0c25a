"""Where a step's time goes: python -m scripts.profile_steps CONFIG [FLAGS OF AN ENGINE]

It traces a running engine with random weights. The GPU is idle whenever no kernel runs, even if it
copies. Kernels overlap, so each is charged from the end of those before it.
Idle time is listed under the kernel that ends it.
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch.profiler import ProfilerActivity, profile

from moesaic.bench.engine_driver import load_engine, require_room, submit
from moesaic.bench.workload import Workload
from moesaic.core.flags import add_settings_flags, settings_from_flags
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


def idle_between_steps(ordered: Sequence[Span]) -> float:
    """From each step's last kernel to the next one's first layer."""
    total, ended = 0, None
    for index, (_, _, name) in enumerate(ordered):
        if name == "_advance":
            ended = index
        elif name == "_embed" and ended is not None:
            total += charge(ordered[ended : index + 2])[1].total()
            ended = None
    return total


def summary(title: str, spans: Iterable[Span], steps: int) -> str:
    """Of the last `steps` whole steps. Times are in microseconds."""
    ordered = sorted(span for span in spans if not span[2].startswith("Memcpy"))
    ends = [index for index, span in enumerate(ordered) if span[2] == "_advance"]
    start, first = ordered[ends[-steps - 1]][1], ends[-steps - 1] + 1
    whole = [(start, start, "_advance"), *ordered[first : ends[-1] + 1]]
    busy, idle = charge(whole)
    total, between = busy.total() + idle.total(), idle_between_steps(whole)
    shares = f"{between / total:.1%} idle between steps, {idle.total() / total:.1%} in all"
    lines = [f"{title}: {total / steps / 1e3:.3f} ms a step, {shares}"]
    gaps = [(f"idle before {name}", time) for name, time in idle.most_common(8)]
    for name, microseconds in busy.most_common(16) + gaps:
        lines.append(f"  {microseconds / steps:8.1f} us  {name[:60]}")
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


def profile_engine(engine: Engine, streams: Iterable[int]) -> None:
    vocab_size, step_tokens = engine.info.vocab_size, engine.rank.memory.capacity.max_step_tokens
    submit(engine, Workload(4 * step_tokens // PROMPT, PROMPT, 1).prompts(vocab_size), 1)
    report(f"Prefill of {step_tokens} tokens, in prompts of {PROMPT}", engine, 2)
    for count in streams:
        while engine.has_work:
            engine.step()
        require_room(engine, work := Workload(count, PROMPT, 128))
        ids = submit(engine, work.prompts(vocab_size), work.output_len)
        while len(engine.step()) < count:
            assert engine.has_work, "the first streams ended before the last began"
        report(f"Decode of {count} streams", engine, 20)
        engine.abort(ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16, 64, 256])
    add_settings_flags(parser, Settings.model_fields.keys() - SERVER_SETTINGS - GROUP_SETTINGS)
    args = parser.parse_args()
    settings = settings_from_flags(args, load_format="dummy", language_model_only=True)
    profile_engine(load_engine(settings), args.streams)


if __name__ == "__main__":
    main()
