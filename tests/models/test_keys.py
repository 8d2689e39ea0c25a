"""Each family against transformers: its keys, their defaults, and what only some layers have."""

import json
import logging
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import transformers

from moesaic import cli
from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.names import stored_tensors
from moesaic.core.errors import StartupError
from moesaic.layers.decoder import Decoder
from moesaic.models.family import families
from moesaic.models.llama import llama
from tests.support.bf16_error import write_whole
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import assert_matches, generate, random_prompts, tiny_engine
from tests.support.family import SHARED, Published, published_configs, randomize, tiny_families
from tests.support.real_shapes import transposed_in

LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 4}


def save_config(family, folder, **overrides):
    with torch.device("meta"):
        model = tiny_model(family, spread=None, **overrides)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", tiny_families())
def test_every_key_of_transformers_is_read_or_harmless(tmp_path, family):
    config = save_config(family, tmp_path).config
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    spec = read_config(tmp_path)
    assert spec.unknown_keys == ()
    assert " at 0x" not in repr(spec), "the model's fingerprint would differ from rank to rank"


@pytest.mark.parametrize("family", tiny_families())
def test_a_key_that_is_left_out_has_transformers_default(tmp_path, family):
    saved = save_config(family, tmp_path).config.to_dict()
    keys = families()[saved["architectures"][0]].keys.model_fields
    needed = {"architectures", "model_type", *SHARED, "num_experts_per_tok", "layers_block_type"}
    needed |= {name for name, key in keys.items() if key.is_required()}
    needed |= {"shared_expert_intermediate_size"} if family == "qwen3_5_moe" else set()

    def thinned(values):
        few = {key: values[key] for key in needed & values.keys()}
        few |= {"num_hidden_layers": 8} if "num_hidden_layers" in few else {}
        counts = [key for key in values if key.endswith("_experts") and "shared" not in key]
        return few | {key: 32 for key in counts if values[key]}

    text = saved.get("text_config")
    sparse = saved | {"text_config": thinned(text)} if text else thinned(saved)
    (tmp_path / "config.json").write_text(json.dumps(sparse))
    ours = read_config(tmp_path)
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert replace(read_config(tmp_path), draft=None) == replace(ours, draft=None)


@pytest.mark.parametrize("family", tiny_families())
def test_the_first_names_are_those_of_transformers_modules(tmp_path, family):
    save_config(family, tmp_path)
    spec = read_config(tmp_path, language_model_only=True)
    twin, stored = tiny_families()[family].twin(tmp_path), stored_tensors(Decoder(spec))
    turned = transposed_in(twin, stored)
    expected = {
        name: (x.mT if name in turned else x).shape for name, x in twin.state_dict().items()
    }
    if spec.tied_embeddings:
        del expected["lm_head.weight"]
    assert {name: each.shape for name, each in stored.items()} == expected


PUBLISHED = {each.name: (family, each) for family, each in published_configs()}
PUBLISHED["qwen2.5-vl-7b"] = None, Published("qwen2.5-vl-7b")


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_has_no_unknown_key_and_is_planned_for(name, tmp_path, capsys):
    folder = write_whole(*PUBLISHED[name], tmp_path)
    assert read_config(folder).unknown_keys == ()
    assert cli.run(["plan", str(folder), "--gpus=8", "--gpu=h200", "--json"]) == 0
    layouts = json.loads(capsys.readouterr().out)["layouts"]
    assert any(each["step_floor_ms"] for each in layouts)
    assert all(0 < each["weights_gib"] < each["memory_gib"] < 140 for each in layouts)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "granitemoe", "mistral"])
def test_a_bias_key_that_transformers_ignores_changes_nothing(tmp_path, family):
    save_config(family, tmp_path)
    key = "attention_bias" if family in ("qwen2", "mistral") else "mlp_bias"
    assert read_config(tmp_path, {key: True}) == read_config(tmp_path)


def test_an_unknown_key_is_named_at_start_up(tmp_path, caplog):
    overrides = {"swiglu_limit": 7, "rope_parameters": {"beta": 0.1}, "attention_dropout": 0.1}
    with caplog.at_level(logging.WARNING, "moesaic"):
        folder = save_tiny_checkpoint("llama", tmp_path)
        tiny_engine(folder, hf_overrides=overrides, enforce_eager=True)
    assert "ignored: rope_parameters.beta, swiglu_limit." in caplog.text


@pytest.mark.parametrize(
    ("family", "keys", "said"),
    [
        ("olmo2", {"clip_qkv": 8.0}, "clip_qkv is 8.0"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, "has no sliding_attention"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "no sliding_window is in use"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must have"),
        ("qwen3_5", {"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved must"),
    ],
)
def test_a_key_that_would_change_the_arithmetic_is_refused(tmp_path, family, keys, said):
    save_config(family, tmp_path)
    with pytest.raises(StartupError, match=said):
        read_config(tmp_path, keys)


@pytest.mark.parametrize(
    ("family", "keys", "windows"),
    [
        ("mistral", {"sliding_window": None}, [None, None]),
        ("mixtral", {"sliding_window": 9, "layer_types": ["full_attention"] * 2}, [9, 9]),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, [None, 24]),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 1, "layer_types": None}, [None] * 2),
    ],
)
def test_which_layers_slide(tmp_path, family, keys, windows):
    save_config(family, tmp_path)
    assert [each.op.window for each in read_config(tmp_path, keys).sublayers[::2]] == windows


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_moe"])
def test_qwens_windows_are_in_the_layers_where_transformers_has_them(tmp_path, family):
    keys = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
    engine = tiny_engine(save_tiny_checkpoint(family, tmp_path, **keys), enforce_eager=True)
    prompts = random_prompts([70])
    assert_matches(tiny_model(family, **keys), prompts, generate(engine, prompts, 3))


def test_layers_may_differ_in_heads_and_rotary_embedding(tmp_path, device_type, monkeypatch):
    """No family has this yet, so the reference is a Llama with another's second attention."""
    other = {"head_dim": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny_model("llama")
    donor = tiny_model("llama", **other, rope_parameters={"rope_type": "default", "rope_theta": 50})
    attention = model.model.layers[1].self_attn = deepcopy(donor.model.layers[1].self_attn)

    def with_own_angles(_module, args, kwargs):
        angles = donor.model.rotary_emb(kwargs["hidden_states"], kwargs["position_ids"])
        return args, kwargs | {"position_embeddings": angles}

    attention.register_forward_pre_hook(with_own_angles, with_kwargs=True)
    randomize(model).save_pretrained(tmp_path)

    def unlike(keys):
        rope = keys.rope_parameters.model_copy(update={"rope_theta": 50})
        first, second = (
            llama(keys),
            llama(keys.model_copy(update=other | {"rope_parameters": rope})),
        )
        return replace(first, sublayers=first.sublayers[:2] + second.sublayers[2:])

    name = "LlamaForCausalLM"
    monkeypatch.setitem(families(), name, replace(families()[name], spec=unlike))
    prompts = random_prompts([50, 1, 17])
    engine = tiny_engine(tmp_path, device_type, **LIMITS)
    assert_matches(model, prompts, generate(engine, prompts, 6))
    allocated = sum(pages.nbytes for pages in engine.rank.runner.caches.pages)
    assert engine.rank.memory.parts["KV cache"] == allocated == 8192 * 2 * (2 * 16 + 1 * 48) * 4
