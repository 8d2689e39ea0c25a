"""Seeded chats over real schedulers, which say what was truly found in the cache."""

import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from statistics import mean
from typing import NamedTuple

import pytest

from moesaic.core.sequence import SequenceRequest
from moesaic.core.shard import ShardKey
from moesaic.core.step import PAGE_SIZE, Capacity, PageGroup, StepResult
from moesaic.router.dispatch.prefixes import PrefixRecord
from moesaic.router.dispatch.shard_pool import ShardPool
from moesaic.scheduling.scheduler import Scheduler
from tests.support.scripted_shard import INFO

SHARDS, USERS, TURNS, STEPS = 4, 96, 6, 2000
SYSTEM_PROMPT = tuple(range(256))
# Too small for every chat, so a shard cannot hit by having seen them all.
SHARD = replace(INFO, max_model_len=2048, max_num_seqs=32, cache_tokens=32768)


class Connection:
    """One router's view of a shard."""

    info = SHARD

    def __init__(self, shard):
        self.shard, self.prefixes = shard, PrefixRecord(SHARD)
        self.load, self.others_load, self.accepting, self.closed = 0, 0, True, False

    def drain(self):
        self.accepting = False


class SimulatedShard:
    def __init__(self, key, pools):
        pages = (PageGroup(SHARD.cache_tokens // PAGE_SIZE),)
        capacity = Capacity(SHARD.max_num_seqs, 2048, SHARD.max_model_len, pages)
        self.key, self.scheduler = key, Scheduler(capacity, prefix_caching=True)
        self.connections = [Connection(self) for _ in pools]
        self.routes = []  # since the last bulletin
        for pool, connection in zip(pools, self.connections, strict=True):
            pool.add(key, connection)

    @property
    def load(self):
        return sum(connection.load for connection in self.connections)

    def publish(self):
        for connection in self.connections:
            connection.others_load = self.load - connection.load
            for route in self.routes:
                if route.connection is not connection:
                    connection.prefixes.add(route.blocks[0])
        self.routes = []

    def step(self):
        if (plan := self.scheduler.plan()) is None:
            return []
        return self.scheduler.commit(StepResult([7] * (len(plan.decodes) + len(plan.prefills)), {}))


@dataclass
class User:
    rng: random.Random  # of its own, so that its chats do not depend on the routing
    speaks_at: int
    turns: int = 0
    history: tuple[int, ...] = ()

    def speak(self, id_):
        if self.turns % TURNS == 0:
            self.history = SYSTEM_PROMPT
        self.turns += 1
        self.history += tuple(self.rng.choices(range(1000), k=self.rng.randint(20, 200)))
        return SequenceRequest(id_, self.history, max_tokens=self.rng.randint(20, 80))


class Outcome(NamedTuple):
    hit_rate: float  # of prompt tokens
    imbalance: float  # the busiest shard's load over the mean
    most_turns: float  # the share of the shard that had most


@cache
def simulate(routers=1, *, by_prefix=True, bulletins=True, churn=False, pause=60):
    """Each turn goes through any router. With `churn`, a shard is replaced every 500 steps."""
    rng, pools = random.Random(0), [ShardPool(prefix_caching=by_prefix) for _ in range(routers)]
    shards = [SimulatedShard(ShardKey(str(index)), pools) for index in range(SHARDS)]
    users = {str(n): User(random.Random(n), speaks_at=n * pause // 60) for n in range(USERS)}
    sent, prompt_tokens, cached_tokens, loads, turns = {}, 0, 0, [], Counter()
    for now in range(STEPS):
        if churn and now % 500 == 250:
            for pool in pools:
                pool.remove(shards[-SHARDS].key)
            shards.append(SimulatedShard(ShardKey(str(len(shards))), pools))
        for id_, user in users.items():
            if user.speaks_at == now:
                request = user.speak(id_)
                route = rng.choice(pools).pick([(request.prompt_ids, ())], 1)
                route.connection.shard.scheduler.add(request)
                route.connection.shard.routes.append(route)
                route.connection.load += 1
                route.mark_sent()
                sent[id_] = route.connection, len(request.prompt_ids)
                turns[route.key] += 1
        loads.append([shard.load for shard in shards[-SHARDS:]])
        for update in [update for shard in shards for update in shard.step()]:
            user, (connection, length) = users[update.id], sent[update.id]
            user.history += update.token_ids
            if update.finish_reason:
                connection.load -= 1
                prompt_tokens += length
                cached_tokens += update.cached_tokens
                user.speaks_at = now + user.rng.randint(1, pause)
        for shard in shards if bulletins and now % 2 else ():
            shard.publish()
    imbalance = mean(map(max, loads)) / mean(map(mean, loads))
    return Outcome(cached_tokens / prompt_tokens, imbalance, max(turns.values()) / turns.total())


def test_routing_by_prefix_beats_least_loaded_and_keeps_the_balance():
    print(simulate(), simulate(by_prefix=False))
    assert simulate().hit_rate > simulate(by_prefix=False).hit_rate + 0.2
    assert simulate().imbalance < 1.25


@pytest.mark.parametrize("routers", [2, 4])
def test_several_routers_hit_as_often_as_one(routers):
    told, untold = simulate(routers), simulate(routers, bulletins=False)
    print(told, untold)
    assert told.hit_rate > simulate().hit_rate - 0.02
    assert told.hit_rate > untold.hit_rate + 0.05
    assert told.imbalance < 1.25


def test_replacing_shards_costs_few_hits():
    print(outcome := simulate(4, churn=True))
    assert outcome.hit_rate > simulate(4).hit_rate - 0.08


def test_chats_that_mostly_pause_still_spread():
    print(outcome := simulate(4, pause=1500))
    assert outcome.most_turns < 0.35
