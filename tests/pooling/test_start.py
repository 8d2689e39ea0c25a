"""The flags that are read, and the checkpoints that are refused."""

import json
import shlex
import shutil

import pytest

from moesaic.checkpoint.config import config_for
from moesaic.commands.launch.line import read_launch, settings_of
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from tests.support.pooling import edit_json


def add_module(folder, kind):
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": kind, "path": "3_X"}]))


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def pooling(**changes):
    return lambda folder: edit_json(folder / "1_Pooling/config.json", **changes)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (config(architectures=["BertModel"]), {}, "needs a causal decoder"),
        (config(is_causal=False), {}, "is_causal"),
        (config(use_bidirectional_attention=True), {}, "use_bidirectional_attention"),
        (pooling(pooling_mode=["mean", "max"]), {}, "joins mean and max"),
        (lambda folder: add_module(folder, "custom.Head"), {}, "custom.Head"),
        (lambda folder: shutil.rmtree(folder / "1_Pooling"), {}, "needs 1_Pooling/config.json"),
        (config(classifier_from_token=["n", "maybe"]), {}, "'maybe' is no token"),
        (config(), {"runner": "generate"}, "cannot generate"),
        (config(), {"pooler_config": {"pooling_type": "ALL"}}, "pooling_type"),
        (config(), {"pooler_config": {"dimensions": 65}}, "the model has 64"),
        (config(), {"speculative_method": "ngram"}, "drafts nothing"),
    ],
)
def test_what_would_give_other_results_is_refused(embedder, tmp_path, change, settings, message):
    change(shutil.copytree(embedder.folder, tmp_path, dirs_exist_ok=True))
    with pytest.raises(StartupError, match=message):
        config_for(Settings(model=str(tmp_path), **settings), tmp_path)


MEANS = {"pooling_type": "MEAN", "normalize": False}
MATRYOSHKA = {"is_matryoshka": True, "matryoshka_dimensions": [8]}
RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--runner pooling", {"mode": "lasttoken", "activates": True, "classifies": False}),
        ("--runner=pooling --convert embed", {"size": 64}),
        ("--task embed", {"size": 64}),
        ("--task=embedding", {"size": 64}),
        ("--task score", {"classifies": False}),
        (
            f"--task embed --override-pooler-config '{json.dumps(MEANS)}'",
            {"mode": "mean", "activates": False},
        ),
        ("--runner pooling --pooler-config.dimensions 8", {"dimensions": 8}),
        (
            f"--runner pooling --hf_overrides '{json.dumps(MATRYOSHKA)}'",
            {"allowed_dimensions": (8,)},
        ),
        (f"--hf_overrides '{json.dumps(RERANKER)}'", {"label_tokens": tuple(b"ny"), "size": 1}),
        (f"--task score --hf-overrides '{json.dumps(RERANKER)}'", {"classifies": True}),
    ],
)
def test_vllms_flags_as_people_type_them(embedder, flags, expected):
    folder = embedder.folder / "base"
    spec = config_for(settings_of(read_launch([str(folder), *shlex.split(flags)])), folder).pooling
    assert {name: getattr(spec, name) for name in expected} == expected
