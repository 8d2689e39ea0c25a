"""The engine against transformers in float32, with each kind of cache."""

from dataclasses import replace

import pytest
import torch

from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.engine.engine import Engine
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import (
    GREEDY,
    assert_matches,
    assert_no_late_compiles,
    generate,
    random_prompts,
    reference_logits,
    tiny_engine,
)


@pytest.fixture(scope="module", params=["granitemoe", "smollm3", "qwen3_5", "deepseek_v32"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def reference(family):
    return tiny_model(family)


@pytest.fixture(scope="module")
def rank(family, device_type, tmp_path_factory):
    folder = save_tiny_checkpoint(family, tmp_path_factory.mktemp(family))
    limits = {"max_num_batched_tokens": 48, "max_num_seqs": 12, "kv_cache_tokens": 400}
    return tiny_engine(folder, device_type, **limits).rank


@pytest.fixture
def engine(rank):
    engine = Engine(rank)
    yield engine
    stats = engine.stats()
    assert (stats.used_pages, stats.used_states, stats.running, stats.waiting) == (0, 0, 0, 0)
    assert_no_late_compiles(engine)


def test_prompts_that_arrive_together_share_one_prefill(engine, reference):
    prompts = random_prompts([51]) * 3
    results = generate(engine, prompts, 4)
    assert [result.cached_tokens for result in results] == [0, 48, 48]
    assert_matches(reference, prompts, results)


def test_the_last_position_of_the_context_is_served(engine, reference):
    prompts = random_prompts([engine.info.max_model_len - 20])
    (result,) = results = generate(engine, prompts, 20)
    assert (len(result.token_ids), result.finish_reason) == (20, "length")
    assert_matches(reference, prompts, results)


def test_a_stop_token_ends_a_sequence_though_its_next_step_is_running(engine):
    prompts = random_prompts([9])
    tokens = generate(engine, prompts, 8)[0].token_ids
    (result,) = generate(engine, prompts, 8, stop_token_ids=frozenset({tokens[3]}))
    assert result.token_ids == tokens[: tokens.index(tokens[3]) + 1]
    assert result.finish_reason == "stop"


def test_repetition_penalty_gives_transformers_tokens(engine, reference):
    (prompt,) = random_prompts([60])
    options = {"max_new_tokens": 30, "do_sample": False, "repetition_penalty": 1.8}
    expected = reference.generate(torch.tensor([prompt]), **options)[0, 60:].tolist()
    penalized = replace(GREEDY, repetition_penalty=1.8)
    results = generate(engine, [prompt, prompt], 30, [penalized, GREEDY])
    assert results[0].token_ids == expected != results[1].token_ids


def test_a_seeded_text_survives_batching_and_preemption(engine):
    prompts = random_prompts([20] * 10)
    params = SamplingParams(top_k=40, top_p=0.9, frequency_penalty=0.8, logit_bias=((3, 2),))
    seeded = [replace(params, seed=seed) for seed in range(10)]
    together = generate(engine, prompts, 60, seeded)
    assert engine.stats().preemptions > 0
    for prompt, sampling, result in list(zip(prompts, seeded, together, strict=True))[-4:]:
        assert generate(engine, [prompt], 60, sampling)[0].token_ids == result.token_ids


def test_logprobs_are_the_models_own(engine, reference):
    prompts = random_prompts([70, 4, 4])
    asking = SamplingParams(temperature=1.5, top_p=0.2, logprobs=5)
    top_five, silent, sampled_only = generate(
        engine, prompts, 6, [asking, GREEDY, replace(asking, logprobs=0)]
    )
    expected = reference_logits(reference, prompts[0], top_five.token_ids).log_softmax(1)
    for token, logprobs, row in zip(top_five.token_ids, top_five.logprobs, expected, strict=True):
        assert logprobs.sampled == pytest.approx(row[token].item(), abs=1e-3)
        values, ids = (part.tolist() for part in row.topk(5))
        assert [id_ for id_, _ in logprobs.top] == ids
        assert [value for _, value in logprobs.top] == pytest.approx(values, abs=1e-3)
    assert silent.logprobs == []
    assert [logprobs.top for logprobs in sampled_only.logprobs] == [()] * 6


@pytest.mark.parametrize("steps", [0, 1, 5], ids=["queued", "mid-prefill", "mid-decode"])
def test_an_abort_frees_its_pages_at_once_and_spoils_nothing(engine, reference, steps):
    prompts = random_prompts([100])
    engine.add([SequenceRequest("gone", prompts[0], 200, GREEDY)])
    for _ in range(steps):
        engine.step()
    assert bool(engine.stats().used_pages) == bool(steps)
    engine.abort(["gone", "gone", "never seen"])
    assert engine.stats().used_pages == 0
    assert_matches(reference, prompts, generate(engine, prompts, 5))


@pytest.mark.gpu
def test_states_are_streamed_as_the_batch_grows_and_shrinks(tmp_path, monkeypatch):
    """A tiny hybrid never fills a card, so it streams its matrices only if told to."""
    streamed = []

    def from_three_sequences(heads, _device):
        streamed.append(heads >= 12)
        return streamed[-1]

    monkeypatch.setattr(
        "moesaic.kernels.triton.delta_decode.streams_matrices", from_three_sequences
    )
    limits = {"max_num_batched_tokens": 48, "max_num_seqs": 12}
    engine = tiny_engine(save_tiny_checkpoint("qwen3_5", tmp_path), "cuda", **limits)
    reference, prompts = tiny_model("qwen3_5"), random_prompts([40, 41, 2, 130, 47, 17, 3, 97])
    streamed.clear()
    first = generate(engine, prompts, 70)
    turns = [[*prompt, *each.token_ids, 5] for prompt, each in zip(prompts, first, strict=True)]
    second = generate(engine, turns, 8)

    assert set(streamed) == {False, True}
    for prompt, result in zip(prompts, second, strict=True):
        assert result.cached_tokens > len(prompt), "no snapshot was taken in the output"
    assert_matches(reference, prompts + turns, first + second)
