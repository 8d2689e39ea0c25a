"""Up to 15 drafts, a different number for each sequence, change no token and no logprob."""

from dataclasses import replace
from unittest import mock

import pytest

from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.core.step import GraphMode
from moesaic.engine.engine import Engine
from tests.support.engines import GREEDY, generate, ragged_drafts, run_all, tiny_engine
from tests.support.family import tiny_families
from tests.support.guided import ENDS, guided
from tests.support.rank_jobs import plan_ahead, run_requests
from tests.support.ranks import start_ranks
from tests.support.toy_tokenizer import END, VOCAB_SIZE, save_toy_tokenizer

OPTIONS = {"max_num_seqs": 5, "max_num_batched_tokens": 64, "kv_cache_tokens": 128}
STEPS = 250
# The noise chooses among a few tokens, and a head samples with the same noise.
FEW = SamplingParams(temperature=12, top_k=3, logit_bias=tuple((n, 100) for n in b"ab1"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    family, folder = tiny_families()["qwen3_5_moe"], tmp_path_factory.mktemp("model")
    family.save(family.model(vocab_size=VOCAB_SIZE), folder)
    return save_toy_tokenizer(folder)


def traffic(seed):
    seeded = replace(FEW, seed=seed, logprobs=2)
    penalized = replace(seeded, frequency_penalty=1.5, repetition_penalty=1.1)
    ending = replace(seeded, top_k=4, logit_bias=(*FEW.logit_bias, (END, 100)))
    return [
        SequenceRequest("same", [5] * (30 + seed), 60, replace(GREEDY, logit_bias=((5, 100),))),
        SequenceRequest("penalized", [*b"ab1ab"], 30, penalized),
        guided("guided", [7, seed], ending),
        SequenceRequest("stopped", [9], 40, ending, 0, ENDS, min_tokens=11),
        SequenceRequest("greedy", [*range(seed, 20)], 16, GREEDY),
    ]


def run_ragged(rank, requests):
    """All shards step equally often, since each step is an exchange."""
    engine = Engine(rank)
    with (
        ragged_drafts(rank.topology.world.rank),
        mock.patch.object(engine, "step", wraps=engine.step) as step,
    ):
        results = run_all(engine, requests)
        assert step.call_count < STEPS
        while step.call_count < STEPS:
            engine.step()
    return results, engine.stats()


@pytest.mark.parametrize(
    ("layout", "method"),
    [
        ("tp2", "mtp"),
        ("dp2+ep", "mtp"),
        pytest.param("tp2", "ngram", marks=pytest.mark.slow),
        pytest.param("dp2+ep", "ngram", marks=pytest.mark.slow),
    ],
)
def test_with_grammars_penalties_logprobs_stops_and_preemption(folder, device_type, layout, method):
    scripts = [traffic(seed) for seed in range(1 + ("dp2" in layout))]
    drafting = {"speculative_tokens": 15, "speculative_method": method, "set_up": plan_ahead}
    with start_ranks(folder, layout, device_type, **OPTIONS, **drafting) as ranks:
        replies = ranks.on_leaders(run_ragged, scripts)
    plain = tiny_engine(folder, enforce_eager=True, enable_prefix_caching=False)
    for requests, (results, stats) in zip(scripts, replies, strict=True):
        for ours, theirs in zip(results, run_all(plain, requests), strict=True):
            assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
            sampled = [[each.sampled for each in result.logprobs] for result in (ours, theirs)]
            assert sampled[0] == pytest.approx(sampled[1], abs=1e-3)
        assert [each.finish_reason for each in results[2:4]] == ["stop", "stop"]
        assert stats.preemptions > 0
        assert stats.accepted[6] > 0


@pytest.mark.slow
def test_ranks_agree_on_the_default(folder, device_type):
    script = [traffic(0), *[[]] * STEPS]
    with start_ranks(
        folder, "tp2xdp2+ep", device_type, **OPTIONS, speculative_tokens=None
    ) as ranks:
        assert "Drafting up to 3 tokens from the MTP head." in ranks.logs
        (tokens, stats), _ = ranks.on_leaders(run_requests, [script, [[]] * len(script)])
    assert tokens == run_requests(tiny_engine(folder, enforce_eager=True).rank, script)[0]
    assert sum(stats.accepted) > 0


@pytest.mark.parametrize("sequences", [20, pytest.param(256, marks=pytest.mark.slow)])
def test_steps_with_more_rows_than_a_decode_graph(tmp_path, device_type, sequences):
    """They are sampled in blocks of rows, each under its own rows' settings."""
    tiny_families()["llama"].model(num_hidden_layers=1).save_pretrained(tmp_path)
    options = {"max_num_seqs": sequences, "max_num_batched_tokens": 32 * sequences}
    options |= {"kv_cache_tokens": 128 * sequences, "speculative_method": "ngram"}
    engine = tiny_engine(
        tmp_path, device_type, **options, speculative_tokens=15, adaptive_speculation=False
    )
    sampling = [replace(GREEDY, logit_bias=((n, 100),), logprobs=0) for n in range(sequences)]
    results = generate(engine, [[n] * 30 for n in range(sequences)], 34, sampling)
    assert [each.token_ids for each in results] == [[n] * 34 for n in range(sequences)]
    assert all(max(each.step_sizes) == 16 and len(each.logprobs) == 34 for each in results)
    assert engine.buckets.shape_for(16 * sequences, decode_only=True).mode is not GraphMode.DECODE
    assert engine.stats().decode_graph_steps <= 1
