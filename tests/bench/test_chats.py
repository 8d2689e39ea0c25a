import argparse
import asyncio
import json
import time

import pytest

from moesaic.bench.chat_targets import EngineTarget
from moesaic.bench.chats import Counts, Limits, Reply, run_chats
from moesaic.commands.arguments import any_work
from moesaic.core.errors import StartupError
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import tiny_engine
from tests.support.server import MOESAIC, serve
from tests.support.tools import run

AGENTS = "agents:6:200:500:system=64:turn=64:reply=4"


def figures(target, *works):
    return asyncio.run(run_chats(target, list(map(any_work, works)), rounds=2))["workloads"]


def engine_target(family, folder, **settings):
    save_tiny_checkpoint(family, folder, max_position_embeddings=1024)
    return EngineTarget(tiny_engine(folder, **settings))


class Recorder:
    limits = Limits(1000, 1024, 4096, 0)

    def __init__(self):
        self.turns = []

    async def counts(self):
        return Counts(0, 0, 0, 0, 0)

    async def generate(self, prompt, tokens):
        self.turns.append((time.perf_counter(), prompt, tokens))
        return Reply(0.25, [-1] * tokens)


def test_each_turn_continues_its_chat_after_a_pause():
    eager, pausing = Recorder(), Recorder()
    [row], _ = figures(eager, AGENTS), figures(pausing, f"{AGENTS}:pause=0.02")
    assert (row["turns"], row["first_token_ms_p50"]) == (len(eager.turns) - 1, 250)
    sizes = [sorted((len(ids), n) for _, ids, n in each.turns) for each in (eager, pausing)]
    assert sizes[0] == sizes[1]
    assert len({tuple(ids[:64]) for _, ids, _ in pausing.turns[1:]}) == 1
    last, gaps = {}, []
    for now, ids, tokens in pausing.turns[1:]:
        if earlier := last.get(chat := tuple(ids[:200])):
            assert ids[: len(earlier[1])] == earlier[1]
            gaps.append(now - earlier[0])
        last[chat] = now, ids + [-1] * tokens
    assert len(last) == 6
    assert all(500 - 102 < len(ids) <= 500 for _, ids in last.values())
    assert sum(gaps) / len(gaps) > 0.01


@pytest.mark.parametrize(("family", "recomputed"), [("qwen3_moe", 16), ("qwen3_5_moe", 64)])
def test_an_agents_turn_prefills_little_more_than_what_it_added(tmp_path, family, recomputed):
    [row] = figures(engine_target(family, tmp_path), "agents:2:64:1024:system=64:turn=64:reply=4")
    computed = row["prompt_tokens"] * (1 - row["device_hit_percent"] / 100) / row["turns"]
    assert 56 < computed < 72 + recomputed  # 64 are new on average, and the docs bound the rest


def test_chats_that_outgrow_the_device_hit_on_the_host(tmp_path):
    def run_with(gib):
        target = engine_target("qwen3_moe", tmp_path, kv_cache_tokens=1024, kv_offloading_size=gib)
        return figures(target, AGENTS, "evicted:400:16")

    (agents, evicted), (recomputing, cold) = run_with(0.05), run_with(0)
    assert agents["turns"] == recomputing["turns"]
    assert agents["host_hit_percent"] > 10
    assert evicted["host_hit_percent"] > 90
    assert (cold["turns"], cold["host_hit_percent"], cold["device_hit_percent"]) == (2, 0, 0)


def test_an_engines_failure_ends_the_benchmark(tmp_path, monkeypatch):
    engine = tiny_engine(save_tiny_checkpoint("qwen3_moe", tmp_path))
    monkeypatch.setattr(engine, "step", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        figures(EngineTarget(engine), "evicted:100:1")


@pytest.mark.parametrize(
    ("work", "message"),
    [
        ("agents:24", "is not like agents:"),
        ("evicted:1:2:3", "is not like agents:"),
        ("agents:2:100:9000", "start at system=2048"),
        ("agents:2:3000:3500", "end at 4728"),
        (f"{AGENTS}:paws=1", "is none of .*pause="),
        (f"{AGENTS}:pause=soon", "not a number"),
        ("2:64:8:shared=64", "less than the prompt"),
        ("2:64:8:hot", "is none of .*chat"),
    ],
)
def test_bad_work_is_named(work, message):
    with pytest.raises(argparse.ArgumentTypeError, match=message):
        any_work(work)


def test_chats_must_fit_the_context():
    with pytest.raises(StartupError, match="evicted:1000:24 needs --max-model-len 1025"):
        figures(Recorder(), "evicted:1000:24")


def bench(folder, *flags):
    output = run(*MOESAIC, "bench", folder, "--json", "--rounds=2", *flags)
    print(output)
    return json.loads(output.splitlines()[-1])["workloads"]


@pytest.mark.slow
def test_a_server_of_its_own(tmp_path):
    save_tiny_checkpoint("qwen3_moe", tmp_path)
    flags = "--device=cpu", "--kv-cache-tokens=1024", "--kv-offloading-size=0.05"
    agents, evicted = bench(tmp_path, f"--work={AGENTS}", "--work=evicted:400:16", *flags)
    assert agents["host_hit_percent"] > 10
    assert evicted["host_hit_percent"] > 90


@pytest.mark.slow
def test_two_routers_keep_each_chat_on_one_of_two_shards(tmp_path):
    save_tiny_checkpoint("qwen3_moe", tmp_path)
    flags = "--device=cpu", "--routers=2", "--groups=2", "--enforce-eager", "--kv-cache-tokens=640"
    with serve(tmp_path, *flags, "--kv-offloading-size=0.05") as server:
        [row] = bench(tmp_path, f"--work={AGENTS}:pause=0.1", "--url", server.url)
        assert server.metric("moesaic_routers") == 2
        assert all(server.metric("moesaic_admitted_tokens_total", group=n) > 1000 for n in "01")
    # Each chat's start, then 64 new tokens a turn and the rest of a page.
    hits = row["device_hit_percent"] + row["host_hit_percent"]
    computed = row["prompt_tokens"] * (1 - hits / 100)
    assert computed < 6 * 200 + row["turns"] * (72 + 16)
    assert row["host_hit_percent"] > 10
