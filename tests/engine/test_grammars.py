"""Masks, min_tokens and prompt logprobs, beside transformers."""

import json
from dataclasses import replace

import jsonschema
import pytest
import regex
import torch

from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.text.grammar.lark import Lark
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import (
    GREEDY,
    assert_no_late_compiles,
    random_prompts,
    reference_logits,
    run_all,
    tiny_engine,
)
from tests.support.guided import ENDS, PATTERN, guided, text_of
from tests.support.toy_tokenizer import ABAB, END, START, VOCAB_SIZE, save_toy_tokenizer

TIGHT = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "kv_cache_tokens": 128}


@pytest.fixture(scope="module", params=["qwen3_moe", "qwen3_5"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_toy_tokenizer(save_tiny_checkpoint(family, folder, vocab_size=VOCAB_SIZE))


@pytest.fixture(scope="module")
def reference(family):
    return tiny_model(family, vocab_size=VOCAB_SIZE)


@pytest.fixture(scope="module")
def engine(folder, device_type):
    return tiny_engine(folder, device_type, language_model_only=True, **TIGHT)


def allowed_after(text):
    tokens = [
        id_ for id_ in range(START) if regex.fullmatch(PATTERN, text + text_of([id_]), partial=True)
    ]
    return tokens + [END] * bool(regex.fullmatch(PATTERN, text))


def test_each_token_is_the_likeliest_that_the_pattern_allows(engine, reference):
    prompts = random_prompts([3, 40, 17, 25, 30], 256)
    requests = [guided(str(n), prompt) for n, prompt in enumerate(prompts)]
    free = SequenceRequest("free", prompts[0], 30, GREEDY)
    before = engine.stats()
    *results, unguided = run_all(engine, [*requests, free])
    for prompt, result in zip(prompts, results, strict=True):
        logits = reference_logits(reference, prompt, result.token_ids)
        for position, token in enumerate(result.token_ids):
            assert token == max(
                allowed_after(text_of(result.token_ids[:position])),
                key=logits[position].__getitem__,
            )
        assert result.finish_reason == "stop"
    assert unguided.token_ids == run_all(engine, [free])[0].token_ids
    stats = engine.stats()
    assert stats.preemptions > before.preemptions
    assert stats.decode_graph_steps > before.decode_graph_steps
    assert stats.used_pages == 0
    assert_no_late_compiles(engine)


def test_drafts_change_no_guided_token(engine, folder, family, device_type):
    options = {"speculative_tokens": 3, "adaptive_speculation": False, "language_model_only": True}
    method = "mtp" if family == "qwen3_5" else "ngram"
    drafting = tiny_engine(folder, device_type, speculative_method=method, **TIGHT | options)
    # Biased towards what the pattern allows, and hot, so that some drafts are right.
    bias = tuple((id_, 100.0) for id_ in b"ab1")
    requests = [
        guided(
            str(n), prompt, SamplingParams(temperature=6, seed=n, logit_bias=bias), min_tokens=n * 9
        )
        for n, prompt in enumerate(random_prompts([3, 40, 17, 9], 256))
    ]
    expected = [result.token_ids for result in run_all(engine, requests)]
    assert [result.token_ids for result in run_all(drafting, requests)] == expected
    stats = drafting.stats()
    assert 0 < stats.accepted[1] < stats.drafted[1]
    assert all(regex.fullmatch(PATTERN, text_of(ids[:-1])) for ids in expected)


def test_random_weights_write_what_a_schema_demands(engine):
    item = {"anyOf": [{"type": "boolean"}, {"enum": ["é", 5, None]}]}
    properties = {
        "a": {"type": "string", "maxLength": 5},
        "b": {"type": "array", "items": item, "maxItems": 3},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["a", "b"],
        "additionalProperties": False,
    }
    lark = Lark({})
    grammar = lark.grammar(lark.json(schema, strict=True))
    requests = [
        SequenceRequest(
            str(n), [1], 100, SamplingParams(seed=n), stop_token_ids=ENDS, grammar=grammar
        )
        for n in range(4)
    ]
    for result in run_all(engine, requests):
        jsonschema.validate(json.loads(text_of(result.token_ids[:-1])), schema)


def test_a_grammar_that_fails_ends_only_its_own_sequence(engine):
    engine.add([replace(guided("bad", [1]), grammar="start: /(/"), guided("good", [1])])
    updates = []
    while engine.has_work:
        updates += engine.step()
    [bad] = [update for update in updates if update.id == "bad"]
    assert ("regex" in bad.grammar_error, updates[-1].finish_reason) == (True, "stop")


@pytest.mark.parametrize("least", [0, 1, 7])
def test_min_tokens_is_as_in_transformers(engine, reference, least):
    eager = SamplingParams(temperature=0, logit_bias=((END, 100.0),))
    request = SequenceRequest("a", [5, 6], 20, eager, stop_token_ids=ENDS, min_tokens=least)
    options = {"min_new_tokens": least, "max_new_tokens": 20, "sequence_bias": [[[END], 100.0]]}
    expected = reference.generate(torch.tensor([[5, 6]]), eos_token_id=END, **options)[0, 2:]
    assert run_all(engine, [request])[0].token_ids == expected.tolist()
    assert len(expected) == least + 1


def test_min_tokens_holds_a_grammar_open_for_as_long_as_it_can_go_on(engine):
    eager = SamplingParams(temperature=0, logit_bias=((END, 100.0),))
    requests = [guided(str(least), [1], eager, min_tokens=least) for least in (0, 30, 80)]
    texts = [text_of(result.token_ids[:-1]) for result in run_all(engine, requests)]
    assert [len(regex.sub("[a-f]", "", text)) for text in texts[::2]] == [2, 40]
    assert all(regex.fullmatch(PATTERN, text) for text in texts)


def test_prompt_logprobs_are_transformers_in_chunks_and_despite_the_cache(engine, reference):
    prompts = random_prompts([70, 1, 2, 33], 256, seed=5)
    run_all(engine, [SequenceRequest("fills the cache", prompts[0], 1)])
    requests = [
        SequenceRequest(str(n), ids, 40, GREEDY, prompt_logprobs=3) for n, ids in enumerate(prompts)
    ]
    for prompt, result in zip(prompts, run_all(engine, requests), strict=True):
        expected = reference_logits(reference, prompt[:1], [*prompt[1:], 0]).log_softmax(1)[:-1]
        assert len(result.prompt_logprobs) == len(prompt) - 1
        for token, scored, row in zip(prompt[1:], result.prompt_logprobs, expected, strict=True):
            assert scored.sampled == pytest.approx(row[token].item(), abs=1e-3)
            assert [id_ for id_, _ in scored.top] == row.topk(3).indices.tolist()


def test_a_draft_of_an_id_that_has_no_token_is_just_wrong(tmp_path):
    folder = save_toy_tokenizer(save_tiny_checkpoint("llama", tmp_path))
    options = {
        "speculative_tokens": 2,
        "speculative_method": "ngram",
        "adaptive_speculation": False,
    }
    prompt = [id_ for letter in b"abcdef" for id_ in (letter, 300)] + [ABAB, 300]
    [result] = run_all(tiny_engine(folder, enforce_eager=True, **options), [guided("a", prompt)])
    assert result.finish_reason == "stop"


def test_a_tokenizer_may_have_tokens_that_the_model_lacks(tmp_path):
    save_tiny_checkpoint("gemma3", tmp_path, vocab_size=VOCAB_SIZE)
    save_toy_tokenizer(tmp_path, ("<start>", "<end>", "<image_soft_token>"))
    [result] = run_all(tiny_engine(tmp_path, enforce_eager=True), [guided("a", [1, 2])])
    assert regex.fullmatch(PATTERN, text_of(result.token_ids[:-1]))
