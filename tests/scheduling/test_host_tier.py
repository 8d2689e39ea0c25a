"""The host tier's protocol, in seeded simulations against toy ranks."""

import random
from collections import Counter, defaultdict, deque
from dataclasses import replace

import pytest

from moesaic.core.sequence import SequenceRequest
from moesaic.core.step import PAGE_SIZE, Capacity, PageGroup
from moesaic.engine.copies import LeaderCopies
from moesaic.scheduling.scheduler import Scheduler
from tests.scheduling.test_scheduler import random_group
from tests.support.toy_device import VOCAB, expected_output
from tests.support.toy_ranks import ToyRank


class ToyShard:
    """Steps as an engine does. The toy devices check all that each step reads."""

    def __init__(self, capacity, places, *, seed=0, ranks=2, failure_rate=0, lag=1):
        self.steps, self.lag, self.drafts = 0, lag, capacity.max_drafts
        self.scheduler = Scheduler(
            capacity, prefix_caching=True, host_tier=True, clock=lambda: self.steps / 50
        )
        self.ranks = [ToyRank(seed, n, capacity, places, failure_rate) for n in range(ranks)]
        self.copies = LeaderCopies(self.ranks[0], self.ranks[1:])
        self.copies.serve(self.scheduler.cache.tier)
        self.in_flight, self.outputs = deque(), defaultdict(list)
        self.finished, self.cached = set(), {}

    @classmethod
    def ready(cls, capacity, places):
        shard = cls(capacity, places)
        for rank in shard.ranks:
            rank.places, rank.ready, rank.speed = places, places, 1
        return shard

    def step(self):
        self.steps += 1
        self.copies.collect()
        plan = self.scheduler.plan(self.drafts)
        self.copies.start()
        results = []
        for rank in self.ranks:
            rank.work()  # a copy may be done before the step that follows it, or long after
            results.append(plan and rank.device.run(plan))
            rank.work()
        if plan:
            self.in_flight.append(results[0])
        if self.in_flight and (not plan or len(self.in_flight) > self.lag):
            for update in self.scheduler.commit(self.in_flight.popleft()):
                self.outputs[update.id] += update.token_ids
                self.cached[update.id] = update.cached_tokens
                self.finished |= {update.id} if update.finish_reason else set()

    def run(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        last = self.steps + 50_000
        while self.scheduler.has_work:
            self.step()
            assert self.steps < last

    def assert_all_is_free(self):
        cache = self.scheduler.cache
        for pool in (*(group.pool for group in cache.page_groups), *cache.tier.pools):
            assert pool.num_free == pool.num_pages
            assert not any(map(pool.holders, range(pool.num_pages)))
        assert not cache.states or cache.states.pool.num_free == cache.states.pool.num_states


def simulate(seed, windows, hybrid):
    rng = random.Random(seed)
    rows = rng.choice([1, 3, 6])
    step = rng.choice([20, 200])
    groups = tuple(random_group(rng, window, step) for window in windows)
    groups = tuple(replace(each, num_pages=min(each.num_pages, 24)) for each in groups)
    states = hybrid * (rows + rng.choice([0, 2, 6]))
    capacity = Capacity(rows, step, 128, groups, states, rng.choice([0, 3]))
    places = [rng.choice([3, 20, 80]) for _ in range(len(groups) + hybrid)]
    failure_rate = rng.choice([0, 0, 0.02, 0.02, 1])
    shard = ToyShard(capacity, places, seed=seed, failure_rate=failure_rate, lag=seed % 3)
    scheduler, requests, aborted, seen = shard.scheduler, {}, set(), Counter()
    chats = [rng.choices(range(VOCAB), k=110) for _ in range(5)]
    while len(requests) < 40:
        if rng.random() < 0.3 and len(scheduler.waiting) < 4:
            prompt = chats[chat := rng.randrange(5)][: rng.randint(30, 110)]
            request = SequenceRequest(
                str(len(requests)),
                prompt,
                rng.randint(1, min(128 - len(prompt), 50)),
                boundaries=(rng.randrange(128),),
                priority=rng.random() < 0.1,
                cache_salt=b"salt" * (rng.random() < 0.1),
            )
            if len(text := [*prompt, *expected_output(request)]) > 90:
                chats[chat] = text
            requests[request.id] = request
            scheduler.add(request)
        victims = [*scheduler.copying, *scheduler.running, *scheduler.waiting]
        if victims and rng.random() < 0.01:
            victim = rng.choice(victims)
            seen["aborts in mid-copy"] += victim in scheduler.copying
            aborted.add(victim.request.id)
            scheduler.abort(victim.request.id)
        shard.step()
        assert shard.steps < 50_000
    shard.run()

    shard.assert_all_is_free()
    assert shard.finished | aborted == requests.keys()
    for name, request in requests.items():
        expected, output = expected_output(request), shard.outputs[name]
        assert output == (expected if name in shard.finished else expected[: len(output)])
    tier = scheduler.cache.tier
    seen.update(hits=scheduler.host_hit_tokens, failures=tier.failures)
    seen.update(preemptions=scheduler.preemptions, **{"loads of each pool": min(tier.loaded)})
    return seen


KINDS = [((None,), False), ((None,), True), ((32,), False), ((None, 16), False), ((None, 7), True)]


@pytest.mark.parametrize(("windows", "hybrid"), KINDS, ids=str)
@pytest.mark.parametrize(
    "seeds", [range(14), pytest.param(range(14, 120), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_texts_stay_the_same_and_all_is_free_afterwards(windows, hybrid, seeds):
    seen = sum((simulate(seed, windows, hybrid) for seed in seeds), Counter())
    assert len(seen) == 5, seen


def text(name, pages, tokens=1, **options):
    prompt = random.Random(name[0]).choices(range(VOCAB), k=pages * PAGE_SIZE + 1)
    return SequenceRequest(name, prompt, tokens, **options)


def with_a_chat_on_the_host():
    shard = ToyShard.ready(Capacity(4, 64, 512, (PageGroup(32),)), [64])
    for name in "abcde":
        shard.run(text(name, 8))
    assert shard.scheduler.cache.tier.stored[0] >= 8
    return shard


def test_a_request_that_waits_for_one_ranks_copy_blocks_no_other():
    shard = with_a_chat_on_the_host()
    shard.ranks[1].speed = 0
    shard.scheduler.add(text("a again", 8))
    shard.scheduler.add(SequenceRequest("short", [1, 2, 3], 5))
    for _ in range(20):
        shard.step()
    assert "short" in shard.finished
    assert not shard.outputs["a again"]
    shard.ranks[1].speed = 1
    shard.run()
    assert shard.cached["a again"] == shard.scheduler.host_hit_tokens == 8 * PAGE_SIZE


def test_choices_load_their_prompt_once():
    shard = with_a_chat_on_the_host()
    shard.run(*(text(f"a{choice}", 8) for choice in range(3)))
    assert [shard.cached[f"a{choice}"] for choice in range(3)] == [8 * PAGE_SIZE] * 3
    assert shard.scheduler.cache.tier.loaded == [8]


def test_the_host_serves_no_other_salt():
    shard = with_a_chat_on_the_host()
    shard.run(text("a salted", 8, cache_salt=b"other"))
    assert shard.cached["a salted"] == 0


def test_steps_that_copy_nothing_look_for_no_report():
    shard = ToyShard.ready(Capacity(4, 64, 512, (PageGroup(32),)), [64])
    shard.step()
    polls = [rank.polls for rank in shard.ranks]
    shard.run(text("a", 8, 10))
    assert [rank.polls for rank in shard.ranks] == polls


def test_a_preempted_sequence_resumes_from_the_host():
    shard = ToyShard.ready(Capacity(2, 64, 512, (PageGroup(16),)), [64])
    shard.run(text("a", 4, 180), text("b", 8, 100))
    assert shard.scheduler.preemptions == 1
    assert shard.scheduler.cache.tier.loaded[0] >= 7
    assert shard.outputs["b"] == expected_output(text("b", 8, 100))


def test_a_host_no_larger_than_the_device_adds_to_it():
    shard = ToyShard.ready(Capacity(1, 64, 512, (PageGroup(64),)), [64])
    names = "abcdefghijkl"  # 96 pages
    for name in (*names, *(f"{name} again" for name in names)):
        shard.run(text(name, 8))
    assert {shard.cached[f"{name} again"] for name in names} == {8 * PAGE_SIZE}
