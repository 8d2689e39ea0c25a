"""Types of flags that `moesaic bench` and `moesaic plan` share."""

import argparse
import math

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
        else:
            raise argparse.ArgumentTypeError(
                f"{option!r} is none of {', '.join(SAMPLINGS)}, shared=N"
            )
    if work.shared >= input_len:
        raise argparse.ArgumentTypeError(f"in {text!r}, shared must be less than the prompt")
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
