"""Sequences that read their common prefix together write what they would write apart."""

import random
from collections import defaultdict
from unittest import mock

import pytest

from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.core.step import GraphMode
from moesaic.engine.engine import Engine
from moesaic.scheduling import shared_prefixes
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.drafters import Design, Drafter
from tests.support.engines import (
    assert_matches,
    assert_no_late_compiles,
    generate,
    random_prompts,
    tiny_engine,
)
from tests.support.rank_jobs import greedy, run_turns
from tests.support.ranks import start_ranks

LIMITS = {"max_num_seqs": 6, "max_num_batched_tokens": 64}
DRAFTS = {"speculative_tokens": 3, "adaptive_speculation": False}


@pytest.fixture(autouse=True)
def _short_prefixes_count(monkeypatch):
    monkeypatch.setattr(shared_prefixes, "LEAST_SAVING", 1)
    monkeypatch.setattr(shared_prefixes, "_LEAST_PAGES", 1)


def questions(count):
    """On two documents after one system prompt. The last shares nothing."""
    system, *documents = random_prompts([35, 30, 47], 200)
    own = random_prompts([3 + 5 * n % 17 for n in range(count)], 200, seed=1)
    return [system + documents[n % 2] + own[n] for n in range(count - 1)] + own[-1:]


def watching(engine):
    runner = engine.rank.runner
    return mock.patch.object(runner, "launch", wraps=runner.launch)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {}),
        ("qwen3_5_moe", DRAFTS),
        ("gpt_oss", {}),  # windows and sinks
        ("deepseek_v3", {}),
        pytest.param("deepseek_v32", {}, marks=pytest.mark.slow),
        pytest.param("glm5_next", {}, marks=pytest.mark.slow),
        pytest.param("deepseek_v4", {}, marks=pytest.mark.slow),
        pytest.param("gemma4_small", {}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", {}, marks=pytest.mark.slow),
    ],
)
def test_nested_prefixes_in_graphs_match_transformers(tmp_path, device_type, family, settings):
    engine = tiny_engine(save_tiny_checkpoint(family, tmp_path), device_type, **LIMITS, **settings)
    prompts = questions(6)
    generate(engine, prompts[:2] + prompts[:2], 1)  # so that a hybrid has snapshots there
    with watching(engine) as launch:
        results = generate(engine, prompts, 12)
    assert_matches(tiny_model(family), prompts, results)
    assert_no_late_compiles(engine)
    steps = [call.args[:2] for call in launch.call_args_list]
    replayed = [plan for plan, shape in steps if shape.mode is GraphMode.DECODE]
    assert any(len(plan.prefixes) > 1 and plan.drafts >= len(settings) for plan in replayed)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # speculators'
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_separate_drafter_runs_beside_shared_prefixes(tmp_path, device_type, method):
    model, prompts = tiny_model("llama"), questions(6)
    folder = save_tiny_checkpoint("llama", tmp_path / "target")
    drafter = Drafter(Design(method), model).save(tmp_path / "drafter")
    engine = tiny_engine(folder, device_type, speculative_model=drafter, **LIMITS, **DRAFTS)
    with watching(engine) as launch:
        assert_matches(model, prompts, generate(engine, prompts, 12))
    assert_no_late_compiles(engine)
    shapes = [call.args[1].draft_shape for call in launch.call_args_list]
    assert any(shape and shape.shares and shape.mode is GraphMode.DECODE for shape in shapes)


@pytest.mark.parametrize("seed", range(2))
def test_texts_are_the_same_apart_under_preemption_and_cancels(tmp_path, device_type, seed):
    folder = save_tiny_checkpoint("qwen3_moe", tmp_path)
    settings = DRAFTS | {"speculative_method": "ngram"} if seed else {}
    rank = tiny_engine(folder, device_type, kv_cache_tokens=288, **LIMITS, **settings).rank
    sampling = SamplingParams(temperature=0.7, seed=seed)

    def texts(engine):
        rng, written, cancelled = random.Random(seed), defaultdict(list), set()
        waiting = [
            SequenceRequest(str(n), ids, 40, sampling) for n, ids in enumerate(questions(10))
        ]
        while waiting or engine.has_work:
            if waiting and rng.random() < 0.5:
                engine.add([waiting.pop()])
            for update in engine.step():
                written[update.id] += update.token_ids
                if update.id in "37" and len(written[update.id]) >= 9:
                    engine.abort([update.id])
                    cancelled.add(update.id)
        assert len(cancelled) == 2
        return {name: ids[:9] if name in cancelled else ids for name, ids in written.items()}

    engine = Engine(rank, adaptive_speculation=False)
    with watching(engine) as launch:
        together = texts(engine)
    plans = [call.args[0] for call in launch.call_args_list]
    assert engine.scheduler.preemptions > 0
    assert any(plan.prefixes and plan.prefills for plan in plans)
    with mock.patch.object(shared_prefixes, "LEAST_SAVING", 10**9), watching(engine) as launch:
        assert texts(Engine(rank, adaptive_speculation=False)) == together
    assert not any(call.args[1].tiled for call in launch.call_args_list if not seed)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp2", "dp2+ep"])
def test_ranks_follow_one_shards_prefixes(tmp_path, layout):
    """Long enough to be shared by default. A second shard has one sequence, and pads."""
    sizes = {"max_position_embeddings": 4096}
    folder, [document] = (
        save_tiny_checkpoint("qwen3_moe", tmp_path, **sizes),
        random_prompts([2100]),
    )
    prompts = [document + own for own in random_prompts([3, 4, 5, 6, 7], seed=1)]
    shards = [prompts, prompts[:1]][: 1 + layout.startswith("dp")]
    turns = [[[greedy(str(n), ids, 20) for n, ids in enumerate(each)]] for each in shards]
    with start_ranks(folder, layout, max_num_seqs=6) as ranks:
        results = ranks.on_leaders(run_turns, turns)
    for own, found in zip(shards, results, strict=True):
        assert_matches(tiny_model("qwen3_moe", **sizes), own, found)
