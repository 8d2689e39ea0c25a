"""Each kind of checkpoint, in mixed batches, against sentence-transformers or transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

from tests.support.checkpoints import tiny_model
from tests.support.engines import assert_no_late_compiles, never_waiting, random_prompts
from tests.support.family import tiny_families
from tests.support.pooling import (
    NO,
    PAIR_TEMPLATE,
    YES,
    PoolingStack,
    assert_close,
    edit_json,
    one_by_one,
    save_classifier,
    save_embedder,
    save_reranker,
    save_tokenizer,
    texts,
)
from tests.support.vision import (
    five_turns,
    openai_messages,
    save_vision_checkpoint,
    transformers_inputs,
)

LENGTHS = [1, 150, 3, 62, 14, 63, 200, 2, 30, 31, 5, 5, 90]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("lasttoken", {}),
        ("mean", {"after": "Dense Normalize"}),
        ("weightedmean", {"after": "", "include_prompt": False}),
        ("max", {"include_prompt": False}),
    ],
)
def test_embeddings_match_in_mixed_batches(tmp_path, device_type, mode, options):
    reference, inputs = save_embedder(tmp_path, "qwen3", mode, **options), texts(LENGTHS)
    with PoolingStack(tmp_path, device_type) as stack:
        for name in (None, "query", "query"):  # the last finds its pages cached
            expected = one_by_one(reference, inputs, prompt_name=name)
            assert_close(stack.embed(inputs, prompt_name=name), expected)
        assert stack.engine.stats().piecewise_steps
        assert not stack.engine.stats().used_pages
        assert_no_late_compiles(stack.engine)


@slow
@pytest.mark.parametrize("mode", ["mean", "mean_sqrt_len_tokens", "cls"])
def test_the_rarer_modes_match(tmp_path, mode):
    options = {"after": "Dense", "include_prompt": False}
    test_embeddings_match_in_mixed_batches(tmp_path, "cpu", mode, options)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["lasttoken", "weightedmean", "max"])
def test_pooling_never_waits_for_the_gpu(tmp_path, mode):
    save_embedder(tmp_path, "qwen3", mode)
    with PoolingStack(tmp_path, "cuda") as stack, never_waiting(stack.engine) as plans:
        stack.embed(texts(LENGTHS))
    assert len(plans) > 10


QUICK = ("qwen3_moe", "qwen3_5_text")


@pytest.mark.parametrize("pooling_type", ["LAST", pytest.param("MEAN", marks=slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else slow) for name in tiny_families()]
)
def test_every_family_pools(tmp_path, name, pooling_type):
    family = tiny_families()[name]
    family.save(model := family.model(), tmp_path)
    prompts = random_prompts([1, 100, 7, 40], 256)
    with torch.no_grad():
        states = [model.get_decoder()(torch.tensor([ids]), use_cache=False) for ids in prompts]
    first = -1 if pooling_type == "LAST" else 0
    pooled = torch.stack([each.last_hidden_state[0, first:].mean(0) for each in states])
    settings = {"pooler_config": {"pooling_type": "MEAN"}} if pooling_type == "MEAN" else {}
    with PoolingStack(tmp_path, runner="pooling", language_model_only=True, **settings) as stack:
        for _ in ("new", "cached"):
            assert_close(stack.embed(prompts), torch.nn.functional.normalize(pooled))


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_a_step_beyond_the_graphs_matches(tmp_path, device_type, mode):
    """There the last layer may finish only each input's last token."""
    reference, inputs = save_embedder(tmp_path, "qwen3", mode), texts([400, 9, 500, 450, 480, 470])
    settings = {"max_num_batched_tokens": 4096, "enforce_eager": True}
    with PoolingStack(tmp_path, device_type, **settings) as stack:
        assert_close(stack.embed(inputs), one_by_one(reference, inputs))
        assert stack.engine.stats().eager_steps == 1


def test_inputs_wait_for_room_in_a_small_cache(embedder):
    inputs = texts([120, 100, 126, 30, 110, 90] * 3)
    with PoolingStack(embedder.folder, kv_cache_tokens=160, max_model_len=128) as stack:
        assert_close(stack.embed(inputs), one_by_one(embedder.reference, inputs))


@slow
def test_inputs_come_back_from_the_host_tier(embedder):
    inputs, settings = texts([120] * 6), {"kv_cache_tokens": 320, "kv_offloading_size": 0.01}
    with PoolingStack(embedder.folder, max_model_len=128, **settings) as stack:
        for _ in range(3):
            assert_close(stack.embed(inputs), one_by_one(embedder.reference, inputs))
        assert stack.engine.stats().host_hit_tokens


@slow
def test_a_chat_with_images_is_embedded(tmp_path):
    save_vision_checkpoint("qwen3_vl", tmp_path)
    chat, model = five_turns()[-1], AutoModel.from_pretrained(tmp_path)
    inputs = transformers_inputs(tmp_path, chat)
    kinds = (inputs["input_ids"] == model.config.image_token_id).int()
    expected = model(**inputs, mm_token_type_ids=kinds).last_hidden_state[:, -1].detach()
    options = {"messages": openai_messages(chat), "add_generation_prompt": True}
    with PoolingStack(tmp_path, runner="pooling") as stack:
        assert_close(stack.embed(None, normalize=False, **options), expected, atol=5e-4)


def test_the_files_of_qwen3_embedding(embedder, tmp_path):
    """Older names, a causal model's architecture, and neither its head nor its tensors' prefix."""
    shutil.copytree(embedder.folder / "base", tmp_path, dirs_exist_ok=True)
    tensors = load_file(embedder.folder / "model.safetensors")
    assert "norm.weight" in tensors
    assert "lm_head.weight" not in tensors
    save_file(tensors, tmp_path / "model.safetensors")
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(paths.items())
    ]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1_Pooling").mkdir()
    modes = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(modes), "utf-8-sig")
    with PoolingStack(tmp_path) as stack:
        assert_close(stack.embed(texts([9, 70])), one_by_one(embedder.reference, texts([9, 70])))


@pytest.mark.parametrize(("family", "tied"), [("qwen3", True), ("granite", False)])
def test_a_reranker_matches_in_mixed_batches(tmp_path, device_type, family, tied):
    reference = save_reranker(tmp_path, family, tie_word_embeddings=tied)
    queries, documents = texts(LENGTHS[::-1], 1), texts(LENGTHS)
    pairs = list(zip(queries, documents, strict=True))
    with PoolingStack(tmp_path, device_type, runner="pooling") as stack:
        assert_close(stack.score(queries, documents), reference.predict(pairs))
        logits = reference.predict(pairs, prompt="Be fair.", activation_fn=torch.nn.Identity())
        options = {"instruction": "Be fair.", "use_activation": False}
        assert_close(stack.score(queries, documents, **options), logits, atol=5e-4)


@pytest.mark.parametrize("templated", [False, True])
def test_vllms_overrides_make_a_reranker_of_a_language_model(tmp_path, templated):
    (model := tiny_model("qwen3")).save_pretrained(tmp_path)
    save_tokenizer(tmp_path, wraps=False, template="a chat's, which is not for pairs")
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "is_original_qwen3_reranker": True,
    }
    # Without a template, clients write it around their texts.
    parts = (
        ("Why?", "So.")
        if templated
        else ("<start>query: Why?<end>", "<start>document: So.<end><start>")
    )
    whole = "<start>query: Why?<end><start>document: So.<end><start>"
    ids = AutoTokenizer.from_pretrained(tmp_path)(whole, return_tensors="pt").input_ids
    expected = model(ids).logits[0, -1, [NO, YES]].softmax(0)[1].item()
    template = PAIR_TEMPLATE if templated else None
    with PoolingStack(tmp_path, hf_overrides=overrides, chat_template=template) as stack:
        assert_close(stack.score(*parts), [expected])


def test_a_classifier_of_one_label_scores_pairs(tmp_path):
    from sentence_transformers import CrossEncoder

    save_classifier(tmp_path, ["relevant"])
    documents = texts(LENGTHS)
    expected = CrossEncoder(str(tmp_path)).predict([("Why?", each) for each in documents])
    with PoolingStack(tmp_path) as stack:
        assert_close(stack.score("Why?", documents), expected)
        assert "gives scores" in stack.refusal("/v1/embeddings", input="a")


@pytest.mark.parametrize("problem", [None, pytest.param("multi_label_classification", marks=slow)])
def test_a_classifier_names_its_best_label(tmp_path, problem):
    model, inputs = save_classifier(tmp_path, labels := ["sad", "calm", "glad"]), texts([4, 80, 9])
    edit_json(tmp_path / "config.json", problem_type=problem)
    batch = AutoTokenizer.from_pretrained(tmp_path)(inputs, padding=True, return_tensors="pt")
    logits = model(batch.input_ids, batch.attention_mask).logits.detach()
    with PoolingStack(tmp_path) as stack:
        data = stack.post("/classify", input=inputs)["data"]
        expected = logits.sigmoid() if problem else logits.softmax(1)
        assert_close([each["probs"] for each in data], expected)
        assert [each["label"] for each in data] == [labels[n] for n in logits.argmax(1)]
        assert "has 3 labels" in stack.refusal("/v1/score", queries="a", documents="b")
