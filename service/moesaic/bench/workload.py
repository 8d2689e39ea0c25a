"""What a benchmark sends, and the figures that it draws from the arrival of tokens."""

import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any, NamedTuple

import numpy as np

# Sends the prompts, each for this many tokens. Returns, for each prompt, the seconds from the
# round's start until each of its tokens arrived.
RunRound = Callable[[list[list[int]], int], list[list[float]]]

SAMPLINGS: Mapping[str, Mapping[str, Any]] = {
    "greedy": {"temperature": 0},
    "chat": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},  # Qwen's
    "nucleus": {"temperature": 1.0, "top_p": 0.95},
    "logprobs": {"temperature": 1.0, "logprobs": 5},
}


def random_ids(count: int, vocab_size: int) -> list[int]:
    """Return random tokens. They are unseeded, so that no prefix cache has ever met them."""
    return random.choices(range(vocab_size), k=count)


class Workload(NamedTuple):
    streams: int
    input_len: int
    output_len: int
    shared: int = 0  # leading tokens that are the same in all prompts
    sampling: str = "greedy"
    adapters: int = 0  # that the streams take in turn
    rate: float | None = None  # prompts a second, if they do not all come at once

    @property
    def spacing_s(self) -> float:
        return 1 / self.rate if self.rate else 0.0

    def prompts(self, vocab_size: int, prefix: list[int] | None = None) -> list[list[int]]:
        prefix, own = prefix or random_ids(self.shared, vocab_size), self.input_len - self.shared
        return [prefix + random_ids(own, vocab_size) for _ in range(self.streams)]


class Percentiles(NamedTuple):
    p50: float
    p90: float
    p99: float

    @classmethod
    def in_ms(cls, seconds: list[float]) -> "Percentiles":
        p50, p90, p99 = (1e3 * np.percentile(seconds, (50, 90, 99))).tolist()
        return cls(p50, p90, p99)


@dataclass(frozen=True, slots=True)
class Timing:
    output_tokens_per_s: float  # prefill included
    # Until every stream has one token, when one is all that it asks for. Only for a burst.
    prefill_ms: float | None
    first_token_ms: Percentiles
    decode_step_ms: float | None  # the time that the other tokens add, over their number
    inter_token_ms: Percentiles | None  # between the steps that add to a stream
    tokens_per_step: float | None  # above 1 if drafts are accepted


def time_rounds(
    run_round: RunRound, workload: Workload, vocab_size: int, rounds: int
) -> tuple[float, list[list[float]]]:
    """After one round of warm-up, return the median seconds, and every stream's arrivals."""
    prefix = random_ids(workload.shared, vocab_size)  # the warm-up caches it
    results = [
        run_round(workload.prompts(vocab_size, prefix), workload.output_len)
        for _ in range(1 + rounds)
    ]
    seconds = statistics.median(max(times[-1] for times in result) for result in results[1:])
    return seconds, [times for result in results[1:] for times in result]


def measure(run_round: RunRound, workload: Workload, vocab_size: int, rounds: int) -> Timing:
    whole, streams = time_rounds(run_round, workload, vocab_size, rounds)
    decodes, first_tokens = workload.output_len - 1, workload._replace(output_len=1)
    if workload.rate:  # prefills fall among the decode steps, so each stream is timed alone
        prefill, decoding = None, statistics.mean(times[-1] - times[0] for times in streams)
    else:
        prefill = time_rounds(run_round, first_tokens, vocab_size, rounds)[0] if decodes else whole
        decoding = whole - prefill
    sent = cycle(number * workload.spacing_s for number in range(workload.streams))
    gaps = [later - earlier for times in streams for earlier, later in pairwise(times)]
    steps = [gap for gap in gaps if gap] or gaps
    return Timing(
        output_tokens_per_s=workload.streams * workload.output_len / whole,
        prefill_ms=prefill and 1e3 * prefill,
        first_token_ms=Percentiles.in_ms([times[0] - next(sent) for times in streams]),
        decode_step_ms=1e3 * decoding / decodes if decodes else None,
        inter_token_ms=Percentiles.in_ms(steps) if decodes else None,
        tokens_per_step=len(gaps) / len(steps) if decodes else None,
    )
