"""Types of flags that `moesaic bench` and `moesaic plan` share."""

import argparse
import math
from typing import Any

from moesaic.bench.chats import Agents, Evicted
from moesaic.bench.workload import SAMPLINGS, Workload


def workload(text: str) -> Workload:
    if len(parts := text.split(":")) < 3:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 64:1024:128")
    streams, input_len, output_len = map(count, parts[:3])
    work = Workload(streams, input_len, output_len)
    for option in parts[3:]:
        if option in SAMPLINGS:
            work = work._replace(sampling=option)
        elif option.startswith("shared="):
            work = work._replace(shared=count(option.removeprefix("shared=")))
        elif option.startswith("adapters="):
            work = work._replace(adapters=count(option.removeprefix("adapters=")))
        elif option.startswith("rate="):
            work = work._replace(rate=positive(option.removeprefix("rate=")))
        else:
            raise argparse.ArgumentTypeError(
                f"{option!r} is none of {', '.join(SAMPLINGS)}, shared=N, adapters=N, rate=R"
            )
    if work.shared >= input_len:
        raise argparse.ArgumentTypeError(f"in {text!r}, shared must be less than the prompt")
    return work


def any_work(text: str) -> Workload | Agents | Evicted:
    match text.split(":"):
        case ["agents", chats, start, end, *options]:
            return _with_options(Agents(count(chats), count(start), count(end)), options)
        case ["evicted", length, new]:
            return Evicted(count(length), count(new))
        case ["agents" | "evicted", *_]:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not like agents:24:14000:19000 or evicted:80000:256"
            )
    return workload(text)


def _with_options(work: Agents, options: list[str]) -> Agents:
    for option in options:
        name, _, value = option.partition("=")
        if name not in Agents._field_defaults:
            known = ", ".join(f"{each}=" for each in Agents._field_defaults)
            raise argparse.ArgumentTypeError(f"{option!r} is none of {known}")
        given: dict[str, Any] = {name: (positive if name == "pause" else count)(value)}
        work = work._replace(**given)
    if work.start < work.system:
        raise argparse.ArgumentTypeError(f"chats must start at system={work.system} or above")
    if work.end < (least := work.start + 3 * (work.turn + work.reply) // 2):
        raise argparse.ArgumentTypeError(f"chats must end at {least} or above, to have a turn")
    return work


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
