"""Every family of tests/families/ against transformers, from a tiny checkpoint in float32."""

import random
import re
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch

from moesaic.checkpoint.config import read_config
from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.engine.engine import Engine
from moesaic.graphs.buckets import Buckets
from moesaic.runner.results import PendingResult
from tests.support.engines import (
    GREEDY,
    assert_matches,
    assert_no_late_compiles,
    generate,
    ragged_drafts,
    random_prompts,
    reference_logits,
    run_all,
    tiny_engine,
)
from tests.support.family import tiny_families
from tests.support.guided import PATTERN, guided, text_of
from tests.support.rank_jobs import run_turns
from tests.support.ranks import start_ranks
from tests.support.toy_tokenizer import VOCAB_SIZE, save_toy_tokenizer

LIMITS = {"max_num_batched_tokens": 48, "max_num_seqs": 8, "kv_cache_tokens": 240}
DRAFTS = 3
# Two tokens, at a heat that leaves the choice to the noise. Random weights then draft some right.
COIN = SamplingParams(temperature=8, top_k=2, logit_bias=((ord("a"), 100), (ord("1"), 100)))


def each_family(wanted=lambda _: True):
    names = [name for name, family in tiny_families().items() if wanted(family)]
    return pytest.mark.parametrize("tiny", names, indirect=True, scope="module")


def prompts_of(lengths, seed=0):
    return random_prompts(lengths, 256, seed)


def tossed(prompts, max_tokens, heat=COIN.temperature):
    return [
        SequenceRequest(str(n), prompt, max_tokens, replace(COIN, seed=n, temperature=heat))
        for n, prompt in enumerate(prompts)
    ]


class Tiny:
    """A family's checkpoint, transformers' model of it, and the ranks that its tests share."""

    def __init__(self, family, folder):
        self.family, self.folder = family, folder
        self.model = family.model(vocab_size=VOCAB_SIZE)
        family.save(self.model, folder)
        save_toy_tokenizer(folder)
        self.rank = cache(self._start)

    def settings(self, drafts):
        method = "mtp" if self.family.head else "ngram"
        drafting = {"speculative_tokens": DRAFTS, "speculative_method": method} if drafts else {}
        return LIMITS | drafting | {"language_model_only": True}

    def _start(self, device, drafts):
        return tiny_engine(self.folder, device, **self.settings(drafts)).rank

    def assert_logits(self, requests, results):
        for request, result in zip(requests, results, strict=True):
            expected = reference_logits(self.model, request.prompt_ids, result.token_ids)
            actual = torch.stack(result.logits).cpu()
            torch.testing.assert_close(actual, expected, atol=5e-4, rtol=0)


@pytest.fixture(scope="module")
def tiny(request, tmp_path_factory):
    tiny = Tiny(tiny_families()[request.param], tmp_path_factory.mktemp(request.param))
    yield tiny
    tiny.rank.cache_clear()


def lend_engine(rank, monkeypatch):
    monkeypatch.setattr(PendingResult, "overlaps", True)  # plan ahead, as on a GPU
    engine = Engine(rank, adaptive_speculation=False)
    yield engine
    stats = engine.stats()
    assert (stats.used_pages, stats.used_states, stats.running, stats.waiting) == (0, 0, 0, 0)
    assert_no_late_compiles(engine)


@pytest.fixture
def engine(tiny, device_type, monkeypatch):
    yield from lend_engine(tiny.rank(device_type, False), monkeypatch)


@pytest.fixture
def drafting(tiny, device_type, monkeypatch):
    yield from lend_engine(tiny.rank(device_type, True), monkeypatch)


@each_family()
def test_a_whole_prompt(tiny, engine):
    prompts = prompts_of([48])
    assert_matches(tiny.model, prompts, generate(engine, prompts, 3))
    assert engine.stats().piecewise_steps == 1


@each_family()
@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])
def test_chunks_beside_decodes_with_preemption(tiny, engine, graphs):
    engine.buckets = engine.buckets if graphs else Buckets()
    prompts = prompts_of([1, 49, 47, 16, 17, 2, 130, 31, 64])
    assert_matches(tiny.model, prompts, generate(engine, prompts, 36))
    stats = engine.stats()
    assert stats.preemptions > 0
    assert bool(stats.decode_graph_steps) == bool(stats.piecewise_steps) == graphs


@each_family()
def test_a_next_turn_reuses_the_prompt_and_the_output(tiny, engine):
    (prompt,) = prompts_of([40])
    (first,) = generate(engine, [prompt], 30)
    prompts = [[*prompt, *first.token_ids, 5, 6], prompt[:32], [prompt[0] ^ 1, *prompt[1:]]]
    results = generate(engine, prompts, 8)
    assert [result.cached_tokens for result in results] == (
        [48, 0, 0] if engine.rank.runner.caches.recurrent else [64, 16, 0]
    )
    assert_matches(tiny.model, prompts, results)


@each_family()
def test_drafts_that_are_accepted_and_rejected(tiny, drafting):
    requests = tossed(prompts_of([3, 9, 1, 2, 5, 7, 12, 70]), 36)
    results = run_all(drafting, requests)
    tiny.assert_logits(requests, results)
    sizes = {size for result in results for size in result.step_sizes[1:-1]}
    assert {1, 2, DRAFTS + 1} <= sizes
    assert drafting.stats().preemptions > 0


def every_family():
    """Those with a head run by default, and of those without, one with windows."""
    for name, family in tiny_families().items():
        quick = family.head or name == "gemma3"
        yield pytest.param(name, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize("tiny", list(every_family()), indirect=True, scope="module")
def test_up_to_15_drafts_with_a_length_for_each_sequence(tiny, device_type, monkeypatch):
    """One text is a single token over and over, so that its longest drafts are accepted."""
    monkeypatch.setattr(PendingResult, "overlaps", True)
    many = {"speculative_tokens": 15, "max_num_batched_tokens": 96, "max_num_seqs": 3}
    many |= {"enforce_eager": device_type == "cpu"}
    engine = tiny_engine(tiny.folder, device_type, **tiny.settings(drafts=True) | many)
    monotone = replace(GREEDY, logit_bias=((5, 100),))
    requests = [*tossed(prompts_of([3, 21]), 20), SequenceRequest("one", [5] * 40, 90, monotone)]
    with ragged_drafts():
        results = run_all(engine, requests)
    tiny.assert_logits(requests, results)
    assert max(results[-1].step_sizes) == 16
    assert_no_late_compiles(engine)


@each_family()
def test_drafts_under_a_grammar(tiny, drafting):
    bias = (*COIN.logit_bias, (VOCAB_SIZE - 1, 100))
    requests = [
        guided(str(n), prompt, replace(COIN, seed=n, logit_bias=bias))
        for n, prompt in enumerate(prompts_of([50, 4]))
    ]
    results = run_all(drafting, requests)
    tiny.assert_logits(requests, results)
    for result in results:
        assert re.fullmatch(PATTERN, text_of(result.token_ids[:-1]))
        assert max(result.step_sizes) > 1


@torch.no_grad()
def head_logits(tiny, head, text, drafts):
    """Return the logits behind each of these drafts after `text`."""
    model, ids = tiny.model, torch.tensor([[*text, *drafts]])
    hidden = tiny.family.states_for_head(model, ids[:, : len(text) - 1])
    for drafted in range(len(drafts)):
        own = tiny.family.run_head(model, head, hidden, ids[:, 1 : hidden.shape[1] + 1], drafted)
        hidden = torch.cat([hidden, own[:, -1:]], 1)
    return model.lm_head(tiny.family.head_hidden(head, hidden[:, -len(drafts) :])[0])


@each_family(lambda family: family.head)
def test_the_mtp_head_matches_a_plain_reference(tiny, drafting):
    """After a chunked prompt, a prefix hit, accepted and rejected drafts, and steps with none."""
    runner, rng, passes = drafting.rank.runner, random.Random(0), []
    run, head = runner._run, tiny.family.head.random_head(tiny.model)

    def keep_drafts(work, inputs, *rest):
        length = int(inputs.seq_lens[0])
        run(work, inputs, *rest)
        if work == runner.drafter.propose:
            logits = runner._logits[0, :VOCAB_SIZE].to("cpu", copy=True)
            passes.append((length, int(runner._sampled[0]), logits))

    prompt, votes = [], rng.choices([0, DRAFTS, DRAFTS], k=100)
    for more, max_tokens in ((1, 10), (79, 24), (3, 10)):
        prompt = [*prompt, *prompts_of([more], more)[0]]
        passes.clear()
        with (
            mock.patch.object(runner, "_run", keep_drafts),
            mock.patch.object(drafting.policy, "vote", side_effect=votes),
        ):
            [result] = run_all(drafting, tossed([prompt], max_tokens, heat=2))
        prompt += result.token_ids
        steps = [passes[at : at + DRAFTS] for at in range(0, len(passes), DRAFTS)]
        steps = [step for step in steps if step[-1][0] <= len(prompt)]  # others are padding
        assert steps
        for step in steps:
            (length, *_), drafts, logits = zip(*step, strict=True)
            expected = head_logits(tiny, head, prompt[:length], drafts)
            torch.testing.assert_close(torch.stack(logits), expected, atol=1e-3, rtol=0)
    assert result.cached_tokens >= 80
    assert 0 < drafting.stats().accepted[0] < drafting.stats().drafted[0]


def layout_cases():
    for name, family in tiny_families().items():
        for layout in dict.fromkeys(("tp2", "dp2+ep", *family.quick_layouts)):
            marks = () if layout in family.quick_layouts else pytest.mark.slow
            yield pytest.param(name, layout, marks=marks)


@pytest.mark.parametrize(("name", "layout"), list(layout_cases()))
def test_ranks_with_drafts_and_a_prefix_hit(tmp_path, name, layout):
    tiny = Tiny(tiny_families()[name], tmp_path)
    if not read_config(tmp_path).moe:
        layout = layout.removesuffix("+ep")
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 32}
    with start_ranks(tmp_path, layout, **tiny.settings(drafts=True) | limits) as ranks:
        scripts = []
        for seed in range(ranks.layout.dp):
            long, short = prompts_of([70 + seed, 3], seed)
            again = SequenceRequest("again", [*long, 5], 4, GREEDY)
            scripts.append([tossed([long, short], 14), [again]])
        replies = ranks.on_leaders(run_turns, scripts)
    for (first, second), results in zip(scripts, replies, strict=True):
        tiny.assert_logits(first + second, results)
        assert max(results[0].step_sizes + results[1].step_sizes) > 1
        assert results[-1].cached_tokens == 64
