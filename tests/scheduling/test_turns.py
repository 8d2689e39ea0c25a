"""Scheduling for chats: what is kept, who goes first, and that nobody starves."""

import random

import pytest

from benchmarks.bench_turns import WORKLOADS, Workload, simulate
from moesaic.core.sequence import SequenceRequest
from moesaic.core.step import PAGE_SIZE, Capacity, PageGroup, StepResult
from moesaic.scheduling.scheduler import Scheduler
from moesaic.scheduling.turns import EARNED_SHARE

STEP, CHAT = 128, 20 * PAGE_SIZE


class Shard:
    def __init__(self, *groups):
        self.now, self.steps, self.cached = 0.0, 0, {}
        capacity = Capacity(8, STEP, 4096, groups or (PageGroup(64),))
        self.scheduler = Scheduler(capacity, prefix_caching=True, clock=lambda: self.now)

    def add(self, name, length=CHAT, tokens=1, **options):
        """Names that begin alike have the same text."""
        prompt = random.Random(name[0]).choices(range(99), k=length)
        self.scheduler.add(SequenceRequest(name, prompt, tokens, **options))

    def step(self):
        self.steps += 1
        updates = self.scheduler.commit(StepResult([7] * self.scheduler.plan().num_rows, {}))
        self.cached |= {update.id: update.cached_tokens for update in updates}
        return [update.id for update in updates if update.finish_reason]

    def run(self, name, length=CHAT, after=0.0, tokens=1):
        self.now += after
        self.add(name, length, tokens)
        while self.scheduler.has_work:
            self.step()
        return self.cached[name]


@pytest.mark.parametrize(("silence", "cached"), [(4, CHAT), (6, 0)], ids=["due", "gone"])
@pytest.mark.parametrize("windows", [(), (PageGroup(24, 32),)], ids=["full", "windows"])
def test_one_off_requests_evict_a_chat_only_after_its_usual_pause(silence, cached, windows):
    shard = Shard(PageGroup(64), *windows)
    shard.run("a first", CHAT - 50)
    shard.run("a second", CHAT + 1, after=5, tokens=60)
    shard.now += silence
    for name in "bcdefg":
        shard.run(name)
    assert shard.run("a third", CHAT + 50) == cached


def busy_chats(**options):
    """Two chats fill the cache and take turns without end. Return when a third begins."""
    shard, ended = Shard(PageGroup(56)), []
    for name in "ab":
        shard.run(name)
    for name, tokens in ("a", 7), ("b", 11):
        shard.add(name, CHAT + 1, tokens)
    shard.step()
    shard.add("newcomer", **options)
    began = shard.steps
    while "newcomer" not in shard.cached:
        for name in shard.step():
            if name != "newcomer":
                ended.append(shard.cached[name])
                shard.add(name, CHAT + 1, 9)
        assert shard.steps < 1000
    return shard.steps - began, ended


def test_cached_turns_pass_a_new_prompt_until_it_has_earned_its_tokens():
    steps, turns = busy_chats()
    assert len(turns) > 6
    assert set(turns) == {CHAT}
    assert steps <= CHAT / (STEP * EARNED_SHARE)


@pytest.mark.parametrize("options", [{"priority": -1}, {"has_moved": True}], ids=str)
def test_no_turn_passes_what_is_more_urgent(options):
    assert busy_chats(**options)[0] < 12


def test_the_tier_nearly_makes_up_for_a_cache_that_the_chats_outgrow():
    work = WORKLOADS["24 chats"]
    plain = simulate(work, host_tier=False, for_turns=False)
    ours = simulate(work, host_tier=True, for_turns=True)
    roomy = simulate(WORKLOADS["The same, if all fitted the card"], host_tier=False, for_turns=True)
    assert ours.hit_share == roomy.hit_share
    assert ours.turns_a_second > max(1.8 * plain.turns_a_second, 0.93 * roomy.turns_a_second)


@pytest.mark.parametrize("host_tier", [False, True], ids=["device", "both"])
def test_chats_that_outgrow_every_tier_finish_turns_and_do_not_thrash(host_tier):
    work = Workload(12, 12_000, 19_000, 0.3, cache_tokens=65_536, host_gib=6)
    plain, ours = (simulate(work, host_tier=host_tier, for_turns=each) for each in (False, True))
    assert ours.turns_a_second > 1.15 * plain.turns_a_second
    assert ours.hit_share > plain.hit_share + 0.25


def test_a_shard_that_keeps_up_holds_nobody_back():
    work = Workload(16, 4000, 8000, 3, one_offs=1, cache_tokens=65_536)
    plain, ours = (simulate(work, host_tier=False, for_turns=each) for each in (False, True))
    assert ours.hit_share < 0.7  # it is short of memory
    assert max(ours.one_off_waits + ours.turn_waits) < 1.5 * max(plain.turn_waits)
