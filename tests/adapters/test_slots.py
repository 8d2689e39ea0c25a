"""Which adapters are on the device, and whose cache a sequence may use."""

import random

import pytest

from moesaic.core.adapters import NO_ADAPTER
from moesaic.core.sequence import SequenceRequest
from moesaic.core.step import Capacity, PageGroup, StepResult
from moesaic.runner.results import PendingResult
from moesaic.scheduling.adapters import AdapterSlots
from moesaic.scheduling.scheduler import Scheduler
from tests.support.adapters import Adapters
from tests.support.checkpoints import tiny_model
from tests.support.engines import GREEDY, random_prompts, run_all, tiny_engine
from tests.support.host_tier import TIER, wait_for_memory


class Shard:
    """A scheduler, and a device that checks each row's adapter."""

    def __init__(self, slots=2, pages=64):
        capacity = Capacity(4, 24, 256, (PageGroup(pages),))
        adapters = AdapterSlots(range(5, 5 + slots), {name: name.upper() for name in "abcde"})
        self.scheduler = Scheduler(capacity, prefix_caching=True, adapters=adapters)
        self.held, self.by_slot, self.loads, self.ended = {NO_ADAPTER: ""}, {}, "", []

    def add(self, id_, adapter, tokens=2, length=3):
        self.scheduler.add(SequenceRequest(id_, [7] * length, tokens, adapter=adapter))

    def step(self):
        if (plan := self.scheduler.plan()) is None:
            return
        self.held |= dict(plan.adapter_loads)
        self.loads += "".join(digest.lower() for _, digest in plan.adapter_loads)
        self.by_slot |= {setup.slot: setup.adapter for setup in plan.setups}
        wanted = {each.slot: each.request.adapter.upper() for each in self.scheduler.running}
        assert [self.held[self.by_slot[x]] for x in plan.slots] == [wanted[x] for x in plan.slots]
        assert plan.adapted == any(wanted.values())
        updates = self.scheduler.commit(StepResult([1] * plan.num_rows, {}))
        self.ended += [update.id for update in updates if update.finish_reason]

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.has_work:
                return
            self.step()
        pytest.fail("it is stuck")


def test_the_adapter_that_was_idle_longest_leaves():
    shard = Shard()
    for n, name in enumerate("abacab"):
        shard.add(str(n), name)
        shard.finish()
    assert shard.loads == "abcb"


def test_others_pass_a_request_without_a_slot_but_cannot_starve_it():
    shard = Shard()
    shard.add("short", "a", 10)
    shard.add("long", "b", 60)
    shard.step()
    shard.add("waits", "c")
    for n in range(30):
        shard.add(f"a{n}", "a", 4)
        shard.add(f"other{n}", "b" * (n % 2), 1)
        shard.step()
    assert shard.ended.index("other0") < shard.ended.index("other1") < shard.ended.index("short")
    assert not any(each.startswith("a") for each in shard.ended[: shard.ended.index("waits")])


@pytest.mark.parametrize("seed", range(20))
def test_every_row_has_its_adapter_through_aborts_preemptions_and_resets(seed):
    rng, aborted = random.Random(seed), set()
    shard = Shard(rng.randint(1, 3), pages=8)
    for n in range(60):
        shard.add(str(n), rng.choice(["", *"abcde"]), rng.randint(1, 40), rng.randint(1, 50))
        if rng.random() < 0.2:
            aborted.add(victim := str(rng.randrange(n + 1)))
            shard.scheduler.abort(victim)
        if rng.random() < 0.05:
            shard.scheduler.start_over(bytes([n]))
        for _ in range(rng.randrange(4)):
            shard.step()
    shard.finish()
    assert {*shard.ended, *aborted} == set(map(str, range(60)))
    assert not shard.scheduler.adapters.in_use


def same_prompt(names, prompt, turn, **fields):
    return [
        SequenceRequest(f"{turn}{name}", prompt, 3, GREEDY, adapter=name, **fields)
        for name in names
    ]


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_next", marks=pytest.mark.slow)])
def test_an_adapter_hits_only_its_own_pages_in_either_tier(family, tmp_path, device_type):
    (model := tiny_model(family)).save_pretrained(tmp_path / "base")
    adapters, [prompt] = Adapters(model, tmp_path), random_prompts([66], 256)
    options = TIER | {"kv_cache_tokens": 160, "max_loras": 1, "enforce_eager": True}
    engine = tiny_engine(tmp_path / "base", device_type, **adapters.settings | options)
    wait_for_memory(engine.rank)
    for turn, expected in enumerate([0, 64]):
        requests = same_prompt(adapters.models, prompt, turn)
        adapters.check(requests, results := run_all(engine, requests))
        assert [each.cached_tokens for each in results] == [expected] * 4
    assert engine.stats().host_hit_tokens >= 128


def test_drafts_keep_the_adapters_tokens_and_come_from_no_others_replies(llama, monkeypatch):
    monkeypatch.setattr(PendingResult, "overlaps", False)
    drafts = {"speculative_tokens": 3, "speculative_method": "ngram", "adaptive_speculation": False}
    engine = tiny_engine(llama.root / "base", **llama.settings | drafts)
    [prompt], accepted = random_prompts([9], 256), []
    for turn, name in enumerate(["wide", "wide"]):
        requests = [
            SequenceRequest(f"{turn}", prompt, 16, GREEDY, adapter=name, cache_salt=b"one"),
            *llama.requests([7], 16, seed=turn, names=["odd"]),
        ]
        llama.check(requests, results := run_all(engine, requests))
        accepted.append(max(results[0].step_sizes))
    assert accepted[1] == 4 > accepted[0]
    salts = [
        engine.scheduler.sequence_for(request).reply_salt
        for salt in (b"one", b"")
        for request in same_prompt(llama.models, prompt, 0, cache_salt=salt)
    ]
    assert len(set(salts[:4])) == 4
    assert not any(salts[4:])
