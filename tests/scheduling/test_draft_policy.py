"""The policy against modelled costs, with results a step late as on a GPU. No clock is read."""

import random
from collections import Counter, deque
from typing import NamedTuple

import pytest

from moesaic.core.sequence import SamplingParams
from moesaic.core.step import (
    REJECTED,
    Capacity,
    DecodeRow,
    PageGroup,
    SlotSetup,
    StepPlan,
    StepResult,
)
from moesaic.scheduling.draft_policy import DraftPolicy

CAPACITY = Capacity(256, 8192, 2048, (PageGroup(1),), max_drafts=15, verify_limit=1024)
DRAFTERS = {  # its passes for some drafts, and the cost of one in plain steps
    "head": (lambda drafts: drafts, 0.1),
    "block": (lambda drafts: 1, 0.25),
    "text": (lambda drafts: 0, 0),
}
MODELS = {  # the cost of some rows
    "dense": lambda rows: max(1 + rows / 400, rows / 100),  # free until arithmetic takes over
    "sparse": lambda rows: 0.85 + 5 * (1 - 0.97**rows) + rows / 100,  # each reaches more experts
}


class Costs(NamedTuple):
    model: str = "sparse"
    drafter: str = "head"

    def seconds(self, counts):
        passes, each = DRAFTERS[self.drafter]
        drafting = each * passes(max(counts)) * (1 + len(counts) / 100) if any(counts) else 0
        return MODELS[self.model](len(counts) + sum(counts)) + drafting

    def speed(self, chances, counts):
        tokens = (p**n for p, count in zip(chances, counts, strict=True) for n in range(1 + count))
        return sum(tokens) / self.seconds(counts)

    def uniform_speeds(self, chances):
        most = CAPACITY.drafts_that_fit(len(chances))
        return [self.speed(chances, [drafts] * len(chances)) for drafts in range(1 + most)]


class Shard:
    """Its sequences pass drafts with their `chances`, and are replaced every `life` steps."""

    def __init__(self, costs, chances, life=128):
        self.costs, self.chances, self.life, self.strengths = costs, chances, life, None
        self.policy = DraftPolicy(CAPACITY, DRAFTERS[costs.drafter][0], adaptive=True)
        self.rng, self.in_flight, self.step, self.most = random.Random(0), deque(), 0, 0

    def plan(self):
        slots = range(len(self.chances))
        counts = [min(count, self.most) for count in self.policy.wanted[: len(slots)]]
        new = [slot for slot in slots if (self.step + 37 * slot) % self.life == 0]
        return counts, StepPlan(
            decodes=tuple(map(DecodeRow, slots)),
            drafts=max(counts, default=0),
            draft_counts=tuple(counts) if any(counts) else (),
            setups=tuple(SlotSetup(slot, SamplingParams(), 0, (), ()) for slot in new),
        )

    def launch(self, counts, plan, seconds):
        tokens, strengths = [], []
        for slot, (chance, count) in enumerate(zip(self.chances, counts, strict=True)):
            kept = next((n for n in range(count) if self.rng.random() >= chance), count)
            tokens += [1] * (1 + kept) + [REJECTED] * (count - kept)
            strengths += [self.strengths[slot]] * (1 + count) if self.strengths else []
        self.policy.begin(plan)
        self.in_flight.append((plan, StepResult(tokens, {}, strengths=strengths), seconds))
        if len(self.in_flight) > 1:
            self.policy.note(*self.in_flight.popleft())
        self.step += 1


def run(shards, steps, slowness=1):
    """Return the first shard's expected speed, and its lengths in each step."""
    first, history, tokens, time = shards[0], [], 0, 0
    for _ in range(steps):
        plans = [shard.plan() for shard in shards]
        taken = slowness * max(first.costs.seconds(counts) for counts, _ in plans if counts)
        taken *= first.rng.uniform(0.98, 1.02) * (20 if first.rng.random() < 0.01 else 1)  # stalls
        for shard, (counts, plan) in zip(shards, plans, strict=True):
            shard.launch(counts, plan, taken)
        most = min(shard.policy.vote(len(shard.chances), shard.step) for shard in shards)
        for shard in shards:
            shard.most = most
        history.append(counts := plans[0][0])
        time += (seconds := first.costs.seconds(counts))
        tokens += first.costs.speed(first.chances, counts) * seconds
    return tokens / time, history


def usual_length(history, slot=0):
    return Counter(counts[slot] for counts in history).most_common(1)[0][0]


def cases(*sizes):
    """Each drafter on each model, at these batch sizes. A third are run by default."""
    every = [(Costs(m, d), n) for n in sizes for m in MODELS for d in DRAFTERS]
    marks = [
        () if (index + index // 6) % 3 == 0 else pytest.mark.slow for index in range(len(every))
    ]
    params = [pytest.param(*case, marks=mark) for case, mark in zip(every, marks, strict=True)]
    return pytest.mark.parametrize(("costs", "sequences"), params, ids=str)


@cases(1, 8, 64, 256)
def test_where_nothing_is_accepted_it_loses_under_one_percent(costs, sequences):
    chances = [0] * sequences
    speed, _ = run([Shard(costs, chances)], 2048)
    assert speed > 0.99 * costs.uniform_speeds(chances)[0]


@pytest.mark.parametrize("sequences", [1, 8])
def test_matches_of_every_strength_that_all_fail_lose_under_one_percent(sequences):
    class Misled(Shard):
        def launch(self, *step):
            self.strengths = self.rng.choices(range(16), k=sequences)
            super().launch(*step)

    shard = Misled(Costs("sparse", "text"), [0] * sequences)
    assert run([shard], 2048)[0] > 0.99 * shard.costs.uniform_speeds(shard.chances)[0]


@cases(1, 8, 64)
@pytest.mark.parametrize("chance", [0.3, 0.6, 0.8, 0.95])
def test_it_comes_near_the_best_length_and_never_far_under_no_drafts(costs, sequences, chance):
    speed, _ = run([Shard(costs, [chance] * sequences)], 1024)
    speeds = costs.uniform_speeds([chance] * sequences)
    assert speed > 0.93 * max(speeds)
    assert speed > 0.98 * speeds[0]


@cases(1, 16)
def test_it_finds_long_drafts_within_32_steps(costs, sequences):
    shard = Shard(costs, [0.97] * sequences)
    run([shard], 32)
    assert run([shard], 32)[0] > 0.9 * max(costs.uniform_speeds(shard.chances))


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_sequences_whose_drafts_fail_give_up_their_rows(drafter):
    costs, chances = Costs("sparse", drafter), [0.95] * 8 + [0.02] * 56
    speed, history = run([Shard(costs, chances, life=512)], 512)
    assert usual_length(history, 0) >= 4
    assert usual_length(history, 63) == 0
    assert speed > 1.1 * max(costs.uniform_speeds(chances))


def test_a_text_without_a_match_takes_no_row_and_one_with_a_match_drafts_at_once():
    shard = Shard(Costs("sparse", "text"), [0, 0])
    shard.strengths = [0, 0]
    assert not any(map(any, run([shard], 600)[1]))
    shard.chances, shard.strengths = [0.97, 0], [15, 0]
    _, history = run([shard], 64)
    assert history[3][0] > 0
    assert usual_length(history) >= 11
    assert not any(counts[1] for counts in history)


def test_it_stops_and_starts_again_as_the_text_changes():
    shard = Shard(Costs(), [0] * 4)
    for chance, least, most in [(0.9, 3, 15), (0, 0, 0), (0.9, 3, 15)]:
        shard.chances = [chance] * 4
        assert least <= usual_length(run([shard], 1024)[1]) <= most


def test_times_from_longer_contexts_do_not_keep_it_drafting():
    shard = Shard(Costs(), [0.9] * 4)
    run([shard], 1024, slowness=3)
    shard.chances = [0] * 4
    assert run([shard], 1024)[0] > 0.96 * shard.costs.uniform_speeds(shard.chances)[0]


def test_a_loaded_shard_stops_its_peers_and_an_idle_one_does_not():
    costs = Costs("dense")
    _, history = run([Shard(costs, [0.9] * 2), Shard(costs, [0.3] * 200)], 400)
    assert sum(map(any, history)) < 12
    assert usual_length(run([Shard(costs, [0.9] * 2), Shard(costs, [])], 400)[1]) >= 3


def test_drafts_leave_half_of_a_small_step_to_prompts():
    capacity = Capacity(256, 256, 2048, (PageGroup(1),), max_drafts=3)
    assert [capacity.drafts_that_fit(n) for n in (32, 33, 64, 65)] == [3, 2, 1, 0]
    assert capacity.max_rows == 256


def test_a_fixed_length_is_cut_only_to_fit_a_step():
    policy = DraftPolicy(CAPACITY, lambda drafts: drafts, adaptive=False)
    assert [policy.vote(n, 0) for n in (1, 64, 65, 256)] == [15, 15, 14, 3]
    assert policy.wanted is None
    assert Capacity(256, 8192, 2048, (PageGroup(1),), max_drafts=15).drafts_that_fit(256) == 15
