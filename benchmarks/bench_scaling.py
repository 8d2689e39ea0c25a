"""Whether the host's work grows faster than the load: each case at a usual size, and ten times it.

python -m benchmarks.bench_scaling

It needs no GPU and no model. Times are the CPU's, and each figure is the least of five.
"""

import cProfile
import gc
import pstats
import random
import resource
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from moesaic.core.sequence import SequenceRequest
from moesaic.core.step import PAGE_SIZE, REJECTED, Capacity, PageGroup, StepResult
from moesaic.host.heap import keep_collections_out_of_steps
from moesaic.scheduling.draft_policy import DraftPolicy
from moesaic.scheduling.scheduler import Scheduler
from tests.support.router_stack import MODEL, RouterStack, eventually
from tests.support.toy_tokenizer import save_toy_tokenizer

CONTEXT, STEP_TOKENS, ROUTED_TOKENS = 131072, 8192, 32
_rng = random.Random(0)


def requests(count: int, prompt: int, output: int) -> list[SequenceRequest]:
    """Outputs differ in length, so that sequences leave and arrive in every step."""
    return [
        SequenceRequest(
            str(_rng.random()), _rng.choices(range(50000), k=prompt), _rng.randint(1, 2 * output)
        )
        for _ in range(count)
    ]


def scheduling_seconds(
    scheduler: Scheduler, work: list[SequenceRequest], steps: int | None = None
) -> float:
    thresholds = gc.get_threshold()
    keep_collections_out_of_steps()  # as a rank does, and a router does not
    start = time.process_time()
    for request in work:
        scheduler.add(request)
    for plan in islice(iter(scheduler.plan, None), steps):
        scheduler.commit(StepResult([7] * plan.num_rows, {}))
    gc.set_threshold(*thresholds)
    return time.process_time() - start


def new_scheduler(streams: int, pages: int, *, hybrid: bool = False) -> Scheduler:
    capacity = Capacity(streams, STEP_TOKENS, CONTEXT, (PageGroup(pages),), 2 * streams * hybrid)
    return Scheduler(capacity, prefix_caching=True)


def scheduling_calls(scheduler: Scheduler, work: list[SequenceRequest]) -> int:
    """Unlike a time, this depends on neither the CPU's caches nor the host's other work."""
    profile = cProfile.Profile()
    profile.runcall(scheduling_seconds, scheduler, work)
    return pstats.Stats(profile).total_calls


def per_output_token(
    measure: Callable[[Scheduler, list[SequenceRequest]], float], streams: int, *, hybrid: bool
) -> float:
    work = requests(3 * streams, 128, 64)
    cost = measure(new_scheduler(streams, 20 * streams, hybrid=hybrid), work)
    return cost / sum(request.max_tokens for request in work)


def scheduler_by_streams(streams: int, *, hybrid: bool) -> float:
    return 1e6 * per_output_token(scheduling_seconds, streams, hybrid=hybrid)


def drafting_by_streams(streams: int, *, accepted: int) -> float:
    """The scheduler and the draft policy, where so many drafts pass, and each costs a little."""
    capacity = Capacity(streams, STEP_TOKENS, CONTEXT, (PageGroup(20 * streams),), max_drafts=15)
    scheduler = Scheduler(capacity, prefix_caching=True)
    policy = DraftPolicy(capacity, lambda drafts: drafts, adaptive=True)
    work, step, most = requests(3 * streams, 128, 64), 0, 0
    thresholds = gc.get_threshold()
    keep_collections_out_of_steps()
    start = time.process_time()
    for request in work:
        scheduler.add(request)
    answers = [([7] * (1 + accepted) + [REJECTED] * 15)[:span] for span in range(17)]
    while plan := scheduler.plan(most, policy.wanted if most else None):
        policy.begin(plan)
        tokens = [token for span in plan.spans for token in answers[span]]
        result = StepResult(tokens + [7] * len(plan.prefills), {})
        policy.note(plan, result, 1 + 0.2 * plan.num_decode_rows / max(len(plan.decodes), 1))
        scheduler.commit(result)
        most = policy.vote(len(scheduler.running), step := step + 1)
    gc.set_threshold(*thresholds)
    return 1e6 * (time.process_time() - start) / sum(request.max_tokens for request in work)


def scheduler_by_prompt(tokens: int) -> float:
    return 1e6 * scheduling_seconds(new_scheduler(8, 20000), requests(8, tokens, 1)) / (8 * tokens)


def scheduler_by_cached_prompt(tokens: int) -> float:
    scheduler, work = new_scheduler(8, 8 * CONTEXT // PAGE_SIZE), requests(8, tokens, 1)
    scheduling_seconds(scheduler, work)
    return 1e6 * scheduling_seconds(scheduler, work) / (8 * tokens)


def scheduler_by_cache(pages: int) -> float:
    scheduler = new_scheduler(256, pages)
    scheduling_seconds(scheduler, requests(pages * PAGE_SIZE // 8192 + 1, 8192, 1))
    return 1e6 * scheduling_seconds(scheduler, requests(1000, 1024, 1)) / 1000


def scheduler_by_waiting_prompt(tokens: int) -> float:
    """Eight streams decode, and a chat's next turn finds its past in the cache, but no room."""
    scheduler = new_scheduler(64, tokens // PAGE_SIZE + 700)
    [turn] = requests(1, tokens, 1)
    scheduling_seconds(scheduler, [SequenceRequest("past", turn.prompt_ids[:-4000], 1)])
    streams = [replace(each, max_tokens=400) for each in requests(8, 1400, 1)]
    for request in (*streams, turn):
        scheduler.add(request)
    scheduling_seconds(scheduler, [], steps=5)
    seconds = scheduling_seconds(scheduler, [], steps=200)
    assert len(scheduler.waiting) == 1
    return 1e6 * seconds / 200


def route(streams: int, prompt: int, measure: Callable[[], float]) -> tuple[float, float]:
    """Return what `measure` gains while the streams open, and then over all their tokens."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        router = stack.enter_context(RouterStack(save_toy_tokenizer(Path(folder))))
        sizes = {"max_model_len": CONTEXT, "max_num_seqs": 4096, "cache_tokens": 1 << 22}
        shards = [router.add_shard(key, **sizes) for key in "ab"]  # or it would not route by prefix
        body = {"model": MODEL, "max_tokens": ROUTED_TOKENS, "stream": True}
        texts = ["".join(_rng.choices("abcdefgh ", k=prompt)) for _ in range(streams)]
        start = measure()
        for text in texts:
            stack.enter_context(
                router.post_without_reading("/v1/completions", body | {"prompt": text})
            )
        eventually(lambda: time.sleep(0.05) or sum(len(each.open) for each in shards) == streams)
        opened = measure()
        for _ in range(ROUTED_TOKENS):
            for shard in shards:
                shard.step(dict.fromkeys(list(shard.open), ord("a")))
            wait_until_idle()
        return opened - start, measure() - opened


def wait_until_idle() -> None:
    """Or the router would send several steps' tokens in one message."""
    before = 0.0
    while (now := time.process_time()) - before > 0.001:
        before = now
        time.sleep(0.02)


def router_microseconds(streams: int, prompt: int, *, decoding: bool, per: int) -> float:
    return 1e6 * route(streams, prompt, time.process_time)[decoding] / per


def router_bytes(streams: int, prompt: int, *, per: int) -> float:
    tracemalloc.start()
    try:
        return route(streams, prompt, lambda: tracemalloc.get_traced_memory()[0])[0] / per
    finally:
        tracemalloc.stop()


CASES: dict[str, tuple[int, Callable[[int], float]]] = {
    "scheduler, us an output token, by streams": (256, partial(scheduler_by_streams, hybrid=False)),
    "the same for a hybrid model": (256, partial(scheduler_by_streams, hybrid=True)),
    "the same with the draft policy, if no draft passes": (
        25,
        partial(drafting_by_streams, accepted=0),
    ),
    "the same if two pass in each step": (25, partial(drafting_by_streams, accepted=2)),
    "scheduler, calls an output token, by streams": (
        256,
        partial(per_output_token, scheduling_calls, hybrid=False),
    ),
    "scheduler, us a prompt token, by its length": (12800, scheduler_by_prompt),
    "the same if it is cached": (12800, scheduler_by_cached_prompt),
    "scheduler, us a step, by the length of a waiting prompt": (12800, scheduler_by_waiting_prompt),
    "scheduler, us a request, by a full cache's pages": (50000, scheduler_by_cache),
    "router, us a request, by streams": (
        256,
        lambda n: router_microseconds(n, 128, decoding=False, per=n),
    ),
    "router, us an output token, by streams": (
        256,
        lambda n: router_microseconds(n, 128, decoding=True, per=n * ROUTED_TOKENS),
    ),
    "router, bytes a request, by streams": (256, lambda n: router_bytes(n, 128, per=n)),
    "router, us a prompt token, by its length": (
        12800,
        lambda n: router_microseconds(16, n, decoding=False, per=16 * n),
    ),
    "router, bytes a prompt token, by its length": (
        12800,
        lambda n: router_bytes(16, n, per=16 * n),
    ),
}


def main() -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    route(4, 16, time.process_time)  # for the imports
    gc.freeze()  # as a server does
    for name, (size, case) in CASES.items():
        # The sizes take turns, or a slow spell of the host could fall on one alone.
        rounds = [(case(size), case(10 * size)) for _ in range(5)]
        usual, large = map(min, zip(*rounds, strict=True))
        print(f"{name}: {usual:,.2f} at {size:,}, {large:,.2f} at {10 * size:,}", flush=True)


if __name__ == "__main__":
    main()
