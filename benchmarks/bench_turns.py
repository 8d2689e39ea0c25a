"""Agents' chats through the real scheduler, on a simulated H200 that runs Qwen3-30B-A3B.

python -m benchmarks.bench_turns [WORKLOAD ...]

It needs no GPU and no model, and its results are seeded. The steps' costs are fitted to the figures
in docs/performance.md, so they show what scheduling changes, and not how quick the kernels are.
"""

import heapq
import math
import random
import statistics
import sys
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from moesaic.core.sequence import SequenceRequest
from moesaic.core.step import PAGE_SIZE, Capacity, PageGroup, StepPlan, StepResult
from moesaic.scheduling.scheduler import Scheduler

TOKEN_BYTES = 96 * 1024
LINK_RATE, MEMORY_RATE = 50e9, 4.2e12  # bytes a second
SLOWED_BY_A_COPY = 1.1  # a guess: the copy takes 8 of 132 processors
SYSTEM_PROMPT, TURN, REPLY, ONE_OFF = 2048, 1024, 128, 4096


@dataclass(frozen=True)
class Workload:
    chats: int
    first: int
    last: int
    pause: float = 0  # the median, in seconds
    one_offs: float = 0  # a second
    cache_tokens: int = 262_144
    host_gib: float = 48


WORKLOADS = {
    "24 chats": Workload(24, 14_000, 19_000),
    "The same, if all fitted the card": Workload(24, 14_000, 19_000, cache_tokens=2**20),
    "24 longer chats, pauses of 0.3 s": Workload(24, 14_000, 26_000, 0.3),
    "24 longer chats, pauses of 3 s": Workload(24, 14_000, 26_000, 3),
    "12 chats, pauses of 5 s, and one-offs": Workload(12, 14_000, 26_000, 5, one_offs=4),
    "64 chats, pauses of 1 s": Workload(64, 14_000, 22_000, 1),
    "64 chats, pauses of 60 s, and one-offs": Workload(64, 14_000, 22_000, 60, one_offs=1),
    "40 shorter chats, pauses of 3 s": Workload(40, 9000, 14_000, 3),
    "8 chats of 60,000, pauses of 2 s": Workload(8, 60_000, 72_000, 2),
}


@dataclass
class Outcome:
    seconds: float = 0
    hit_share: float = 0  # of the turns' prompts
    turn_waits: list[float] = field(default_factory=list)  # until the first token
    one_off_waits: list[float] = field(default_factory=list)

    @property
    def turns_a_second(self) -> float:
        return len(self.turn_waits) / self.seconds


def step_seconds(plan: StepPlan, decoded_context: int) -> float:
    tokens = plan.num_tokens
    weights = 1.45e-3 + 15e-3 * (1 - (1 - 8 / 128) ** tokens)  # of the experts that are reached
    pairs = sum(len(row.token_ids) * (row.start + len(row.token_ids) / 2) for row in plan.prefills)
    attention = 1.5e-9 * pairs + decoded_context * TOKEN_BYTES / MEMORY_RATE
    return math.hypot(weights, 12e-6 * tokens) + attention


class Clients:
    """Chats that take turns until they are too long, and one-off requests for as long."""

    def __init__(self, work: Workload) -> None:
        self.work, self.open_chats = work, work.chats
        self.due: list[tuple[float, int, SequenceRequest]] = []
        self._order, self._rng = count(), random.Random(0)
        self._chats = {str(n): random.Random(str(n)) for n in range(work.chats)}
        system = self._text(SYSTEM_PROMPT)
        for name in self._chats:
            self.take_turn(name, system + self._text(work.first - SYSTEM_PROMPT), 0)
        if work.one_offs:
            self.add_one_off(0)

    def take_turn(self, name: str, history: list[int], now: float) -> None:
        own = self._chats[name]  # so that a chat is the same in any order of arrival
        added, reply = (own.randint(mean // 2, mean + mean // 2) for mean in (TURN, REPLY))
        if len(history) + added + reply > self.work.last:
            self.open_chats -= 1
            return
        pause = self.work.pause and self.work.pause * own.lognormvariate(0, 0.7)
        self._send(now + pause, SequenceRequest(name, history + self._text(added), reply))

    def add_one_off(self, now: float) -> None:
        request = SequenceRequest(f"one-off {now}", self._text(ONE_OFF), REPLY // 2)
        self._send(now + random.Random(now).expovariate(self.work.one_offs), request)

    def _send(self, at: float, request: SequenceRequest) -> None:
        heapq.heappush(self.due, (at, next(self._order), request))

    def _text(self, tokens: int) -> list[int]:
        return [self._rng.randrange(2**30)] * tokens


def simulate(work: Workload, *, host_tier: bool, for_turns: bool) -> Outcome:
    """As in an engine, a step is planned while the one before it runs."""
    now = device_free = link_free = 0.0
    capacity = Capacity(256, 8192, 131_072, (PageGroup(work.cache_tokens // PAGE_SIZE),))
    scheduler = Scheduler(
        capacity, prefix_caching=True, graph_tokens=2048, host_tier=host_tier, clock=lambda: now
    )
    if not for_turns:
        scheduler.turns = None
    if tier := scheduler.cache.tier:
        tier.grow([int(work.host_gib * 2**30 / (TOKEN_BYTES * PAGE_SIZE))])
    clients, outcome = Clients(work), Outcome()
    sequences, unanswered, copies = {}, {}, deque[float]()
    running, hits, prompts = None, 0, 0
    while clients.open_chats:
        while clients.due and clients.due[0][0] <= now:
            at, _, request = heapq.heappop(clients.due)
            sequences[request.id], unanswered[request.id] = scheduler.add(request), at
            if request.id.startswith("one-off"):
                clients.add_one_off(at)
        while tier and copies and copies[0] <= now:
            copies.popleft()
            tier.settle(True)
        plan, start = scheduler.plan(), max(now, device_free)
        for copy in tier.take_copies() if tier else ():
            tokens = PAGE_SIZE * sum(len(move.pages) for move in copy)
            copies.append(link_free := max(link_free, start) + tokens * TOKEN_BYTES / LINK_RATE)
        if plan:
            context = sum(each.planned for each in scheduler.running if each.decoding)
            seconds = step_seconds(plan, context)
            beside_a_copy = min(max(link_free - start, 0), seconds)
            device_free = start + seconds + (SLOWED_BY_A_COPY - 1) * beside_a_copy
        if running:
            now = running[0]
            for update in scheduler.commit(StepResult([7] * running[1], {})):
                is_turn = not update.id.startswith("one-off")
                if update.id in unanswered:
                    waits = outcome.turn_waits if is_turn else outcome.one_off_waits
                    waits.append(now - unanswered.pop(update.id))
                if update.finish_reason and (sequence := sequences.pop(update.id)) and is_turn:
                    hits += update.cached_tokens
                    prompts += len(sequence.request.prompt_ids)
                    clients.take_turn(update.id, sequence.token_ids, now)
        elif not plan:
            now = min([*copies, *(each[0] for each in clients.due[:1])])
        running = plan and (device_free, plan.num_rows)
    outcome.seconds, outcome.hit_share = now, hits / prompts
    outcome.one_off_waits += [now - at for at in unanswered.values()]
    return outcome


def main(names: list[str]) -> None:
    print("| Workload | Tier | Order | Turns/s | Hits | First token | Longest | One-offs' |")
    for name in names or WORKLOADS:
        for host_tier in (False, True):
            for for_turns in (False, True):
                got = simulate(WORKLOADS[name], host_tier=host_tier, for_turns=for_turns)
                one_offs = got.one_off_waits and f"{statistics.median(got.one_off_waits):.2f} s"
                print(
                    f"| {name} | {'on' if host_tier else 'off'} | "
                    f"{'turns' if for_turns else 'LRU'} | {got.turns_a_second:.2f} | "
                    f"{got.hit_share:.0%} | {statistics.median(got.turn_waits):.2f} s | "
                    f"{max(got.turn_waits + got.one_off_waits):.1f} s | {one_offs or ''} |",
                    flush=True,
                )


if __name__ == "__main__":
    main(sys.argv[1:])
