"""Drafts change the number of steps, and nothing else."""

import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import torch

from moesaic.core.errors import StartupError
from moesaic.core.sequence import SamplingParams
from moesaic.engine.engine import Engine
from moesaic.graphs.buckets import Buckets
from moesaic.runner import warmup
from tests.support.checkpoints import save_hybrid, tiny_model
from tests.support.engines import (
    GREEDY,
    assert_no_late_compiles,
    generate,
    random_prompts,
    reference_logits,
    tiny_engine,
)
from tests.support.plain_head import random_head
from tests.support.trained import VOCAB, save_trained, sentences, trained

LIMITS = {"max_num_batched_tokens": 64, "max_num_seqs": 12, "kv_cache_tokens": 400}
CASES = [
    ("qwen3_5_moe", "mtp", 3),
    ("qwen3_5", "mtp", 1),
    ("qwen3_5", "mtp", 4),
    ("qwen3_5", "ngram", 2),
    ("deepseek_v32", "mtp", 3),
]


class Pair:
    """One checkpoint, with drafts and without."""

    def __init__(self, family, method, drafts, device, folder):
        self.model, _ = trained(family)
        save_trained(family, folder)
        options = {"speculative_tokens": drafts, "speculative_method": method}
        self.drafts, self.rank = drafts, tiny_engine(folder, device, **LIMITS, **options).rank
        self._plain = tiny_engine(folder, device, **LIMITS, enforce_eager=True).rank

    def check(self, engine, prompts, max_tokens, sampling=GREEDY, **options):
        actual = generate(engine, prompts, max_tokens, sampling, **options)
        plain = Engine(self._plain, prefix_caching=False)
        expected = generate(plain, prompts, max_tokens, sampling, **options)
        for ours, theirs in zip(actual, expected, strict=True):
            assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)
            torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=0)
        return actual


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(map(str, case)))
def pair(request, device_type, tmp_path_factory):
    return Pair(*request.param, device_type, tmp_path_factory.mktemp("model"))


@pytest.fixture
def engine(pair):
    engine = Engine(pair.rank, adaptive_speculation=False)
    yield engine
    stats = engine.stats()
    assert (stats.used_pages, stats.used_states, stats.running, stats.waiting) == (0, 0, 0, 0)
    assert_no_late_compiles(engine)


def accepted_counts(results):
    return Counter(size - 1 for result in results for size in result.step_sizes[1:-1])


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])
def test_greedy_tokens_with_every_accepted_count(pair, engine, graphs):
    engine.buckets = engine.buckets if graphs else Buckets()
    prompts = sentences([1, 2, 3, 4, 5, 6, 65, 64 + pair.drafts + 1, 16, 15, 47, 130, 31, 33])
    results = pair.check(engine, prompts, 40)
    assert accepted_counts(results).keys() == set(range(pair.drafts + 1))
    assert engine.stats().preemptions > 0
    for prompt, result in zip(prompts, results, strict=True):
        expected = reference_logits(pair.model, prompt, result.token_ids)
        assert result.token_ids == expected.argmax(1).tolist()


def test_a_seeded_text_with_penalties_and_logprobs(pair, engine):
    options = [
        SamplingParams(temperature=0.8, top_p=0.95, logprobs=3),
        SamplingParams(top_k=5, frequency_penalty=0.6, presence_penalty=0.3, logprobs=0),
        SamplingParams(temperature=0.4, repetition_penalty=1.3, logit_bias=((3, 2),), logprobs=1),
    ]
    seeded = [replace(options[seed % 3], seed=seed) for seed in range(9)]
    prompts = sentences([1, 1 + pair.drafts, 40] * 3)
    results = pair.check(engine, prompts, 40, seeded)
    assert accepted_counts(results).keys() == set(range(pair.drafts + 1))
    for prompt, sampling, result in zip(prompts, seeded, results, strict=True):
        expected = reference_logits(pair.model, prompt, result.token_ids).log_softmax(1)
        for token, logprobs, row in zip(result.token_ids, result.logprobs, expected, strict=True):
            assert logprobs.sampled == pytest.approx(row[token].item(), abs=2e-3)
            assert [id_ for id_, _ in logprobs.top] == row.topk(sampling.logprobs).indices.tolist()


def test_the_length_of_drafts_may_change_at_every_step(pair, engine):
    rng = random.Random(0)
    with mock.patch.object(
        engine.policy, "vote", side_effect=lambda *_: rng.randint(0, pair.drafts)
    ):
        assert len(accepted_counts(pair.check(engine, sentences([9, 50, 4]), 60))) > 1


def test_a_stop_or_the_limit_inside_accepted_tokens(pair, engine):
    """The first token of a step that accepted a draft ends the text."""
    prompts, stops = sentences([30] * 8), 0
    for prompt, whole in zip(prompts, generate(engine, prompts, 20), strict=True):
        sizes, ids = whole.step_sizes, whole.token_ids
        for at in [sum(sizes[:step]) for step, size in enumerate(sizes) if size > 1][:1]:
            pair.check(engine, [prompt], at + 1)
            [stopped] = pair.check(engine, [prompt], 20, stop_token_ids=frozenset({ids[at]}))
            stops += len(stopped.token_ids) == at + 1
    assert stops > 0


def test_the_last_tokens_of_the_context(pair, engine):
    [text] = sentences([engine.info.max_model_len])
    for room in range(1, pair.drafts + 4):
        [result] = pair.check(engine, [text[:-room]], room)
        assert (len(result.token_ids), result.finish_reason) == (room, "length")


def test_a_next_turn_resumes_in_the_output_wherever_that_ended(pair, engine):
    sampling = SamplingParams(seed=5)  # so that drafts are rejected around the snapshots too
    for seed, length in enumerate([67, 76, 77, 78, 124, 125]):
        [prompt] = sentences([20], seed)
        [first] = generate(engine, [prompt], length, sampling)
        [second] = pair.check(engine, [[*prompt, *first.token_ids, 5, 6]], 8)
        if pair.rank.runner.caches.recurrent:
            assert second.cached_tokens == (20 + length - 1) // 48 * 48
        else:  # the last token has run if it was a draft
            assert second.cached_tokens in {(20 + length - n) // 16 * 16 for n in (0, 1)}


def test_acceptance_is_counted_by_position(pair, engine):
    [result] = generate(engine, sentences([30]), 60, SamplingParams(seed=1))
    stats, sizes = engine.stats(), result.step_sizes[1:]
    for position in range(pair.drafts):
        # The last step may be cut short, and one more may run after it.
        assert stats.drafted[position] <= len(sizes) + 1
        if pair.rank.runner.model.draft_head:  # text may have no guess
            assert stats.drafted[position] >= len(sizes)
        assert 0 <= stats.accepted[position] - sum(size > position + 1 for size in sizes) <= 2
    assert 0 < stats.accepted[-1] < stats.drafted[-1]


def test_no_python_of_the_model_runs_in_a_speculative_step(pair, engine):
    model = pair.rank.runner.model
    layers = [mock.patch.object(module, "forward", None) for module in model.modules()]
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer)
        assert max(accepted_counts(generate(engine, sentences([5, 70]), 30))) > 0


def test_sampling_is_unbiased(tmp_path):
    """The third token's frequencies, against the sum over all paths by transformers."""
    model, head = trained("qwen3_5")
    save_hybrid(model, head, tmp_path)
    options = {"speculative_tokens": 2, "adaptive_speculation": False, "enforce_eager": True}
    engine, draws, heat = tiny_engine(tmp_path, max_num_seqs=64, **options), 1000, 2.0
    seeded = [SamplingParams(temperature=heat, seed=seed) for seed in range(draws)]
    results = generate(engine, [[8]] * draws, 3, seeded)
    assert all(
        100 < count < draws - 100 for count in Counter(r.step_sizes[1] for r in results).values()
    )

    paths = torch.cartesian_prod(torch.tensor([8]), *[torch.arange(VOCAB)] * 2)
    with torch.no_grad():
        shares = torch.cat([model(part).logits for part in paths.split(64)]).div(heat).softmax(2)
    weights = shares[:, :2].gather(2, paths[:, 1:, None]).prod(1)
    expected = draws * (weights * shares[:, 2]).sum(0)
    counts = torch.tensor([result.token_ids[2] for result in results]).bincount(minlength=VOCAB)
    assert ((counts - expected) ** 2 / expected).sum() < (VOCAB - 1) + 4 * (2 * (VOCAB - 1)) ** 0.5


def test_rows_that_share_pages_in_one_step_draft_alike(tmp_path):
    """The second row's first entry in the head's cache needs a hidden state of the first row's."""
    options = {"speculative_tokens": 1, "adaptive_speculation": False, "enforce_eager": True}
    engine = tiny_engine(save_trained("deepseek_v3", tmp_path), **options)
    results = generate(engine, sentences([20]) * 2, 1)
    assert [result.cached_tokens for result in results] == [0, 16]
    shared, first, second = engine.rank.runner.caches.pages[-1][:3]
    torch.testing.assert_close(first[:4], second[:4], atol=1e-4, rtol=0)
    assert not torch.allclose(shared[:4], first[:4])


def test_the_heads_experts_load_stacked_too(tmp_path):
    model = tiny_model("qwen3_5_moe")
    head, prefix = random_head(model), "layers.0.mlp.experts"
    stacked = {name: tensor for name, tensor in head.items() if not name.startswith(prefix)}
    gate, up, down = (
        torch.stack([head[f"{prefix}.{n}.{name}_proj.weight"] for n in range(6)])
        for name in ("gate", "up", "down")
    )
    stacked |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    loaded = [
        tiny_engine(
            save_hybrid(model, each, tmp_path), speculative_tokens=1, enforce_eager=True
        ).rank.runner.model.state_dict()
        for each in (head, stacked)
    ]
    torch.testing.assert_close(*loaded, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "deepseek_v3"])
def test_a_checkpoint_without_a_head_is_told_of_ngrams(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)  # transformers drops the head, and keeps it in the config
    with pytest.raises(StartupError, match="--speculative-method ngram"):
        tiny_engine(tmp_path, speculative_tokens=2)
    options = {"speculative_tokens": 2, "speculative_method": "ngram", "max_num_seqs": 4}
    [prompt] = random_prompts([20])
    [result] = generate(tiny_engine(tmp_path, **options), [prompt], 20)
    assert result.token_ids == reference_logits(model, prompt, result.token_ids).argmax(1).tolist()


@pytest.mark.parametrize("limit", [{"max_num_batched_tokens": 16}, {"max_model_len": 2}], ids=str)
def test_a_gpus_warm_up_keeps_within_a_small_step(tmp_path, limit):
    options = {"speculative_tokens": 3, "max_num_seqs": 12, "enforce_eager": True}
    runner = tiny_engine(save_hybrid(*trained("qwen3_5"), tmp_path), **options, **limit).rank.runner
    with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
        warmup._build_kernels(runner)
    plans = [call.args[0] for call in launch.call_args_list]
    assert max(plan.num_tokens for plan in plans) == runner.capacity.max_step_tokens
    assert any(plan.drafts for plan in plans)
