import argparse
import asyncio
import time

import pytest

from moesaic.bench.chat_targets import EngineTarget
from moesaic.bench.chats import Counts, Limits, Reply, run_chats
from moesaic.commands.arguments import any_work
from moesaic.core.errors import StartupError
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import tiny_engine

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
