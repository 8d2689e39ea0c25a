"""An adapter that we could not apply as PEFT does is refused, by its name and with the cause."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from moesaic.checkpoint.revision import pin_model
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.engine.engine import Engine
from tests.support.adapters import LIMITS, edit_config, save_adapter
from tests.support.engines import tiny_engine
from tests.support.family import tiny_families

WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def keys(**values):
    return lambda folder: edit_config(folder, **values)


def tensors(changes):
    def edit(folder):
        kept = load_file(folder / WEIGHTS) | changes
        save_file({name: x for name, x in kept.items() if x is not None}, folder / WEIGHTS)

    return edit


def factors(module, rank=3, inputs=64, outputs=64, value=1.0):
    a, b = torch.ones(rank, inputs), torch.full((outputs, rank), value)
    return tensors({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b})


def written(name, data):
    return lambda folder: (folder / name).write_bytes(data)


CASES = {
    "its rank is 64, and --max-lora-rank is 16": keys(r=64),
    "q_proj has rank 17, and --max-lora-rank": lambda x: (
        factors(QUERY, 17)(x),
        edit_config(x, rank_pattern={"0.self_attn.q_proj": 17}),
    ),
    "has rank 3, but its config says 4": keys(r=4),
    "it sets use_dora": keys(use_dora=True),
    "it sets alora_invocation_tokens": keys(alora_invocation_tokens=[1]),
    "peft_type is IA3": keys(peft_type="IA3"),
    "began by pissa_niter_4": keys(init_lora_weights="pissa_niter_4"),
    "lora_alpha in adapter_config.json": keys(lora_alpha="much"),
    "alpha_pattern in adapter_config.json": keys(alpha_pattern={"(": 1}),
    r"q_proj has the shape \(64, 32\), and the model's has \(64, 64\)": factors(QUERY, inputs=32),
    "layers.9.self_attn.q_proj, which the model lacks": factors(QUERY.replace(".0.", ".9.")),
    "not finite": factors(QUERY, value=float("nan")),
    "needs a lora_A and a lora_B": tensors({f"{QUERY}.lora_B.weight": None}),
    "holds the tensor .*norm.weight": tensors(
        {"base_model.model.model.norm.weight": torch.ones(64)}
    ),
    "not a whole safetensors file": written(WEIGHTS, b"\x10" * 99),
    "Git LFS pointer": written(WEIGHTS, b"version https://git-lfs.github.com/spec/v1"),
    "not a JSON object": written("adapter_config.json", b"[1]"),
    "a pickle": lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"),
    "cannot read .*adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
    "neither a folder nor a valid hub name": shutil.rmtree,
}


def start(llama, folder, **settings):
    options = {"enable_lora": True, "lora_modules": [f"sql={folder}"], "enforce_eager": True}
    return tiny_engine(llama.root / "base", **options | settings)


@pytest.mark.parametrize("message", CASES)
def test_what_does_not_fit_is_refused(message, llama, tmp_path):
    CASES[message](shutil.copytree(llama.root / "odd", tmp_path / "odd"))
    with pytest.raises(StartupError, match=f"^The adapter sql: .*{message}"):
        start(llama, tmp_path / "odd")


@pytest.mark.parametrize(
    ("family", "layer"),
    [
        ("llama", "lm_head"),
        ("llama", "embed_tokens"),
        ("deepseek_v3", "kv_b_proj"),
        pytest.param("glm5_next", "f_b_proj", marks=pytest.mark.slow),
        pytest.param("glm5_next", "g_b_proj", marks=pytest.mark.slow),
        pytest.param("deepseek_v4", "o_a_proj", marks=pytest.mark.slow),
        pytest.param("qwen3_vl", "qkv", marks=pytest.mark.slow),  # of the tower
    ],
)
def test_no_layer_is_left_out_in_silence(family, layer, tmp_path):
    kind = tiny_families()[family]
    kind.save(model := kind.model(), tmp_path / "base")
    save_adapter(model, tmp_path / "a", target_modules=[layer])
    with pytest.raises(StartupError, match=f"^The adapter a: .*{layer}.*merge_and_unload"):
        tiny_engine(tmp_path / "base", enable_lora=True, lora_modules=[f"a={tmp_path / 'a'}"])


def test_only_a_server_whose_adapters_can_change_starts_without_their_first_files(llama, tmp_path):
    modules = {"a": str(shutil.copytree(llama.root / "odd", tmp_path / "a"))}
    modules["b"] = str(llama.root / "few")
    options = {"enable_lora": True, "enforce_eager": True, "device": "cpu", "speculative_tokens": 0}
    settings = Settings(model=str(llama.root / "base"), lora_modules=modules, **options | LIMITS)
    fixed, changing = pin_model(settings), pin_model(settings, adapters_change=True)
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(StartupError, match=r"^The adapter a: "):
        Engine.load(fixed)
    assert Engine.load(changing).scheduler.adapters.digests.keys() == {"b"}
    with pytest.raises(StartupError, match=r"^The adapter b: .*leaves out"):
        Engine.load(changing.model_copy(update={"lora_target_modules": ("q_proj",)}))


def test_an_adapter_cannot_fill_the_hosts_memory(llama, monkeypatch):
    monkeypatch.setattr("moesaic.host.memory.MOST_USE", -1)
    with pytest.raises(StartupError, match=r"^The adapter sql: the host has no room"):
        start(llama, llama.root / "odd")


def test_target_modules_save_memory_and_refuse_the_rest(llama):
    with pytest.raises(StartupError, match="which --lora-target-modules leaves out"):
        start(llama, llama.root / "odd", lora_target_modules=["q_proj"])
    for targets in (["q_proj"], []):
        engine = start(llama, "", lora_modules=[], lora_target_modules=targets, max_loras=100)
        held = sum(bank._values.nbytes for bank in engine.rank.runner.adapters._banks)
        assert held <= engine.rank.memory.parts["adapters"] <= held + 2**23
        assert (held < 2**23) == bool(targets)


@pytest.mark.parametrize(
    "given",
    [
        ["a=x/y=z", '{"name": "b", "path": "/p", "base_model_name": "m"}'],
        [{"name": "a", "path": "x/y=z"}, "b=/p"],
        {"a": "x/y=z", "b": "/p"},
    ],
)
def test_the_forms_of_lora_modules(given):
    settings = Settings.parse({"model": "m", "enable_lora": True, "lora_modules": given})
    assert settings.lora_modules == (("a", "x/y=z"), ("b", "/p"))
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lora_modules": ["a=b"], "enable_lora": False}, "needs --enable-lora"),
        ({"lora_modules": ["folder"]}, "not NAME=PATH"),
        ({"lora_modules": ['{"name": "a"}']}, "not NAME=PATH"),
        ({"lora_modules": ["a=b", "a=c"]}, "names a twice"),
        ({"lora_modules": ["m=b"]}, "the model's name"),
    ],
)
def test_wrong_settings(values, message):
    with pytest.raises(StartupError, match=message):
        Settings.parse({"model": "m", "enable_lora": True} | values)
