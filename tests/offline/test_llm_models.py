"""`LLM` and `run-batch` with engines in this process: embeddings, scores, images and commands."""

import json
import re

import numpy as np
import pytest

from moesaic import InputError, PoolingParams, SamplingParams
from moesaic.cli import run
from moesaic.engine.loop import EngineLoop
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import tiny_engine
from tests.support.llms import llm_of
from tests.support.offline import groups_of, read_lines, write_lines
from tests.support.pooling import (
    assert_close,
    one_by_one,
    save_classifier,
    save_embedder,
    save_reranker,
    texts,
)
from tests.support.toy_tokenizer import VOCAB_SIZE, save_toy_tokenizer
from tests.support.vision import IMAGE, greedy_after, picture, save_vision_checkpoint


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    reference = save_embedder(folder := tmp_path_factory.mktemp("embedder"))
    with llm_of(folder, runner="pooling", max_model_len=128) as llm:
        yield llm, reference


def embeddings(outputs):
    return [output.outputs.embedding for output in outputs]


def test_embeddings_match_sentence_transformers_in_order(embedder):
    llm, reference = embedder
    inputs = texts([3 + 37 * n % 90 for n in range(150)])
    outputs = llm.embed(inputs)
    assert_close(embeddings(outputs)[::7], one_by_one(reference, inputs[::7]))
    assert_close(embeddings(llm.embed(outputs[1].prompt_token_ids)), embeddings(outputs[1:2]))


def test_each_input_may_have_its_own_pooling_params(embedder):
    llm, reference = embedder
    short, whole = embeddings(
        llm.embed(["Hi"] * 2, pooling_params=[PoolingParams(dimensions=8), None])
    )
    assert_close(whole, one_by_one(reference, ["Hi"])[0])
    assert_close(short, whole[:8] / np.linalg.norm(whole[:8]))


def test_a_long_input_is_named_or_cut(embedder):
    llm, _ = embedder
    inputs = ["Hi", "x" * 200, "Ho"]
    with pytest.raises(InputError, match=r"^In input 1, input: ") as raised:
        llm.embed(inputs)
    assert raised.value.outputs == [None] * 3
    assert len(llm.embed(inputs, truncate_prompt_tokens=-1)[1].prompt_token_ids) == 128
    cut = {"truncate_prompt_tokens": 9}
    assert len(llm.embed(inputs, tokenization_kwargs=cut)[1].prompt_token_ids) == 9


def test_an_embedding_model_scores_by_cosine_and_does_not_generate(embedder):
    llm, reference = embedder
    query, *documents = inputs = texts([5, 9, 12])
    first, *rest = one_by_one(reference, inputs)
    assert_close([each.outputs.score for each in llm.score(query, documents)], np.dot(rest, first))
    with pytest.raises(ValueError, match="gives embeddings"):
        llm.generate("Hi")


@pytest.mark.slow
def test_a_reranker_matches_sentence_transformers(tmp_path):
    reference, queries, documents = save_reranker(tmp_path), texts([4, 6, 8]), texts([9, 20, 7], 1)
    with llm_of(tmp_path, runner="pooling") as llm:
        scores = [each.outputs.score for each in llm.score(queries, documents)]
        with pytest.raises(ValueError, match="has 3 entries for 2"):
            llm.score(queries, documents[:2])
    assert_close(
        scores, reference.predict(list(zip(queries, documents, strict=True)), batch_size=1)
    )


@pytest.mark.slow
def test_a_classifier_matches_transformers(tmp_path):
    import torch

    model = save_classifier(tmp_path, ["a", "b", "c"])
    with llm_of(tmp_path, runner="pooling") as llm:
        [output] = llm.classify("Hello")
    with torch.no_grad():
        expected = model(torch.tensor([output.prompt_token_ids])).logits.softmax(-1)[0]
    assert_close(output.outputs.probs, expected.numpy())


def test_a_batch_of_embeddings(tmp_path, monkeypatch):
    reference, inputs = save_embedder(folder := tmp_path / "model"), texts([5, 30])
    groups_of(EngineLoop(tiny_engine(folder, "cpu", runner="pooling")), monkeypatch)
    lines = [{"custom_id": x, "url": "/v1/embeddings", "body": {"input": x}} for x in inputs]
    source, output = write_lines(tmp_path / "in", map(json.dumps, lines)), tmp_path / "out"
    assert run(["run-batch", f"-i={source}", f"-o={output}", f"--model={folder}"]) == 0
    found = [each["response"]["body"]["data"][0]["embedding"] for each in read_lines(output)]
    assert_close(found, one_by_one(reference, inputs))


def test_resetting_the_prefix_cache(tmp_path):
    save_toy_tokenizer(save_tiny_checkpoint("llama", tmp_path, vocab_size=VOCAB_SIZE))
    with llm_of(tmp_path) as llm:

        def cached():
            return llm.generate("x" * 40, SamplingParams(max_tokens=1))[0].num_cached_tokens

        assert [cached(), cached(), llm.reset_prefix_cache(), cached()] == [0, 32, True, 0]
        with pytest.raises(ValueError, match="runner pooling"):
            llm.embed("Hi")


@pytest.mark.slow
def test_images_in_chats_and_beside_prompts_match_transformers(tmp_path):
    model, image = save_vision_checkpoint("qwen2_5_vl", tmp_path), picture(90, 60)
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logit_bias={IMAGE: -100})
    parts = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": "What is it?"}]
    with llm_of(tmp_path) as llm:
        [chat] = llm.chat([{"role": "user", "content": parts}], params)
        prompt = re.sub("(<image>)+", "<image>", chat.prompt)
        [raw] = llm.generate({"prompt": prompt, "multi_modal_data": {"image": image}}, params)
        with pytest.raises(ValueError, match="placed 0 of 1 images"):
            llm.generate({"prompt": "No marker", "multi_modal_data": {"image": [image]}})
    ids = chat.outputs[0].token_ids
    assert ids == greedy_after(model, tmp_path, [[image, "What is it?"]], ids, [IMAGE])
    assert (raw.prompt_token_ids, raw.outputs[0].token_ids) == (chat.prompt_token_ids, ids)


@pytest.mark.slow
def test_routed_experts_match_transformers(tmp_path):
    import torch

    model = tiny_model("qwen3_moe", vocab_size=VOCAB_SIZE)
    model.save_pretrained(tmp_path)
    params = SamplingParams(n=2, seed=0, max_tokens=5, routed_experts_prompt_start=2)
    with llm_of(save_toy_tokenizer(tmp_path), enable_return_routed_experts=True) as llm:
        [output] = llm.generate("Hello", params)
    for choice in output.outputs:
        ids = torch.tensor([output.prompt_token_ids + choice.token_ids[:-1]])
        logits = torch.stack(model(ids, output_router_logits=True).router_logits, 1)[2:]
        expected = logits.topk(model.config.num_experts_per_tok).indices.sort().values
        assert np.sort(choice.routed_experts).tolist() == expected.tolist()
