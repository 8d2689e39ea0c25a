"""Drafters' configs and files: what is read, what is refused, and what they take in memory."""

import json
import logging
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from moesaic import cli
from moesaic.bench.floors import drafter_bytes
from moesaic.bench.workload import Workload
from moesaic.checkpoint.config import config_for
from moesaic.checkpoint.revision import pin_model
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.engine import startup
from moesaic.engine.engine import Engine
from moesaic.runner.footprint import GIB
from tests.support.checkpoints import tiny_model
from tests.support.drafters import Design, Drafter
from tests.support.engines import generate, tiny_engine
from tests.support.real_shapes import config_folder

EAGLE = Design("eagle3", "specforge", (1, 2), {"draft_vocab_size": 100})
DFLASH, DSPARK = Design("dflash", "specforge", (1, 2)), Design("dspark")
SMALL = {"enforce_eager": True, "kv_cache_tokens": 512}


@pytest.fixture
def target(tmp_path):
    (model := tiny_model("llama")).save_pretrained(tmp_path / "target")
    return model, tmp_path / "target"


def saved(design, target, **keys):
    folder = Path(Drafter(design, target[0]).save(target[1].with_name("drafter")))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


def start(target, drafter, **settings):
    return tiny_engine(target[1], speculative_model=str(drafter), **SMALL | settings)


def refused(target, drafter, reason, **settings):
    with (
        mock.patch.object(startup, "_load_model", side_effect=AssertionError),
        pytest.raises(StartupError, match=f"The drafter {drafter}: .*{reason}"),
    ):
        start(target, drafter, **settings)


@pytest.mark.parametrize(
    ("design", "keys", "reason"),
    [
        (EAGLE, {"hidden_size": 128}, "hidden_size is 128, but the model's is 64"),
        (EAGLE, {"vocab_size": 600}, "vocab_size is 600, but the model's is 512"),
        (EAGLE, {"eagle_config": None}, r"states after \[2, 1, -1\] layers"),
        (EAGLE, {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}, "fc.weight has the shape"),
        (EAGLE, {"num_hidden_layers": 2}, "num_hidden_layers is 2"),
        (EAGLE, {"fc_norm": True}, "lacks the tensors fc_norm.0.weight"),
        (EAGLE, {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        (EAGLE, {"final_logit_softcapping": 30}, "final_logit_softcapping is 30"),
        (EAGLE, {"quantization_config": {"quant_method": "fp8"}}, "quantization_config is"),
        (EAGLE, {"architectures": ["Qwen3ForCausalLM"]}, "Qwen3ForCausalLM is none of EAGLE-3"),
        (DFLASH, {"num_target_layers": 36}, "num_target_layers is 36, but the model's is 2"),
        (DFLASH, {"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel is none of"),
        (DFLASH, {"dflash_config": {"mask_token_id": 1}}, "target_layer_ids is missing"),
        (DFLASH, {"projector_type": "domino"}, "projector_type is 'domino'"),
        (DSPARK, {"aux_hidden_state_layer_ids": [0, 1, 3]}, "but the model has 2"),
        (DSPARK, {"mask_token_id": 512}, "mask_token_id is 512"),
        (DSPARK, {"markov_rank": 0}, "holds the tensors markov_head.markov_w1.weight"),
        (DSPARK, {"speculators_model_type": "peagle"}, "peagle is none of"),
    ],
)
def test_one_that_does_not_fit_is_refused_before_weights_are_read(target, design, keys, reason):
    refused(target, saved(design, target, **keys), reason)


def test_other_faults_are_named(target, tmp_path):
    refused(target, folder := saved(EAGLE, target), "is eagle3", speculative_method="dflash")
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"d2t": tensors["d2t"] + 500}, folder / "model.safetensors")
    refused(target, folder, "d2t leads to token ids outside")
    refused(target, tmp_path / "none", "neither a folder nor a valid hub name")
    with pytest.raises(StartupError, match="eagle3 needs --speculative-model"):
        tiny_engine(target[1], speculative_method="eagle3")
    narrow = saved(EAGLE, target, num_attention_heads=2)
    spec = config_for(Settings(model="m", speculative_model=str(narrow)), target[1])
    with pytest.raises(StartupError, match="the drafter's 2 attention heads"):
        spec.check_layout(Settings(model="m", tensor_parallel_size=4).layout)


def test_an_unknown_key_is_logged(target, caplog):
    with caplog.at_level(logging.WARNING):
        start(target, saved(DFLASH, target, draft_trick=True))
    assert "drafter's config.json has keys" in caplog.text
    assert "draft_trick" in caplog.text


def test_the_number_of_drafts_is_its_own_and_within_its_block(target):
    def drafts(design, **settings):
        settings = Settings(model="m", speculative_model=str(saved(design, target)), **settings)
        return config_for(settings, target[1]).drafter.drafts

    assert [drafts(each) for each in (EAGLE, DFLASH, DSPARK)] == [3, 3, 4]
    assert [drafts(each, speculative_tokens=9) for each in (EAGLE, DFLASH, DSPARK)] == [9, 3, 4]


def test_tables_are_the_targets_unless_others_are_stored(target):
    def own_tables(folder):
        model = start(target, folder).rank.runner.drafter.model
        return len(model.embedding) > 0, model.own_head is not None

    folder = saved(Design("eagle3"), target)  # with a copy of the embedding
    assert own_tables(folder) == (False, True)
    tensors = load_file(folder / "model.safetensors")
    tensors["embed_tokens.weight"] = tensors["embed_tokens.weight"] + 1
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert own_tables(folder) == (True, False)


def test_its_files_are_pinned(target):
    folder = saved(EAGLE, target)
    named = Settings(model=str(target[1]), speculative_model=str(folder), device="cpu", **SMALL)
    Engine.load(settings := pin_model(named))
    tensors = load_file(folder / "model.safetensors")
    save_file({name: each.flip(0) for name, each in tensors.items()}, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"The drafter .* differs in model\.safetensors"):
        Engine.load(settings)
    saved(EAGLE, target, rope_theta=7)
    with pytest.raises(StartupError, match=r"The drafter .* differs in config\.json"):
        Engine.load(settings)


def test_a_speculators_checkpoint_stands_for_its_target(target):
    verifier = {"verifier": {"name_or_path": str(target[1])}}
    folder = saved(DSPARK, target, speculators_config=verifier)
    engine = tiny_engine(folder, speculative_tokens=2, **SMALL)
    assert engine.rank.runner.model.spec.drafter.drafts == 2
    [result], [plain] = (
        generate(e, [[1, 2]], 9) for e in (engine, tiny_engine(target[1], **SMALL))
    )
    assert result.token_ids == plain.token_ids
    with pytest.raises(StartupError, match=r"is a drafter\. Name its target"):
        tiny_engine(saved(DSPARK, target))


@pytest.mark.parametrize("design", [EAGLE, DSPARK], ids=["eagle3", "dspark"])
def test_random_weights_and_the_memory_plan(target, design):
    folder = saved(design, target)
    (folder / "model.safetensors").unlink()
    engine = start(target, folder, load_format="dummy", adaptive_speculation=False)
    runner, parts = engine.rank.runner, engine.rank.memory.parts
    assert len(generate(engine, [[1, 2]], 9)[0].token_ids) == 9
    assert min(engine.stats().drafted) > 0
    weights = [*runner.model.parameters(), *runner.drafter.model.parameters()]
    assert all(each.isfinite().all() for each in weights)
    assert parts["weights"] == sum(each.nbytes for each in weights)
    assert parts["KV cache"] == sum(each.nbytes for each in runner.caches.pages_of(0))
    own = [each for each in vars(runner.drafter).values() if isinstance(each, torch.Tensor)]
    assert parts["drafter"] > sum(each.nbytes for each in own if each.is_contiguous())


@pytest.mark.parametrize(
    ("drafter", "model", "changes", "taps", "drafts", "weights"),
    [
        ("eagle3-qwen3-30b-a3b", "qwen3-30b-a3b", {}, (2, 24, 45), 3, 0.18e9),
        ("dflash-qwen3.5-35b-a3b", "qwen3.5-35b-a3b", {}, (2, 11, 20, 29, 38), 15, 0.47e9),
        (
            "dflash-qwen3-8b",
            "qwen3-30b-a3b",
            {"hidden_size": 4096, "num_hidden_layers": 36},
            (2, 10, 18, 26, 34),
            15,
            1.05e9,
        ),
        (
            "dspark-qwen3.6-27b",
            "qwen3-30b-a3b",
            {"hidden_size": 5120, "num_hidden_layers": 64, "vocab_size": 248320},
            (3, 18, 33, 48, 63),
            15,
            1.86e9,
        ),
    ],
)
def test_published_configs(capsys, drafter, model, changes, taps, drafts, weights):
    """Two of the targets' configs are not at hand, so another takes their sizes."""
    drafter, model = config_folder(drafter), config_folder(model)
    settings = Settings(model="m", speculative_model=str(drafter), hf_overrides=changes)
    spec = config_for(settings, model).drafter
    assert (spec.taps, spec.drafts, spec.model.unknown_keys) == (taps, drafts, ())
    sizes = []
    for flags in (["--speculative-model", str(drafter)], ["--speculative-tokens", "0"]):
        line = ["plan", str(model), "--gpus", "1", "--gpu-memory", "300", "--json", *flags]
        assert cli.run([*line, "--hf-overrides", json.dumps(changes)]) == 0
        sizes.append(json.loads(capsys.readouterr().out)["layouts"][0]["weights_gib"])
    assert (sizes[0] - sizes[1]) * GIB / 2 == pytest.approx(weights, rel=0.02)


@pytest.mark.parametrize("design", [EAGLE, DSPARK], ids=["eagle3", "dspark"])
def test_the_floor_of_one_draft_is_the_drafters_matrices(target, design):
    settings = Settings(model="m", speculative_model=str(saved(design, target)))
    spec = config_for(settings, target[1])
    tensors = Drafter(design, target[0]).model.state_dict()
    unread = ("embed_tokens", "verifier", "markov_w1", "confidence")
    read = [x for name, x in tensors.items() if x.dim() == 2 and not any(n in name for n in unread)]
    assert drafter_bytes(spec, Workload(0, 0, 0), 4, 1) == sum(each.nbytes for each in read)
