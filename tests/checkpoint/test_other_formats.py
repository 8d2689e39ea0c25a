"""A folder that cannot serve is named for what it is, before anything starts."""

import json

import pytest

from moesaic.checkpoint.hub import locate_model
from moesaic.cluster.preflight import check_model
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from tests.support.checkpoints import SHARED

CONFIG = SHARED | {"architectures": ["LlamaForCausalLM"]}
MODEL = {"config.json": CONFIG, "model.safetensors": ""}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
ADAPTER = {
    "adapter_config.json": {"base_model_name_or_path": "toy/base"},
    "adapter_model.safetensors": "",
}


def check(folder, files, **settings):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    settings = Settings(**{"model": str(folder)} | settings)
    check_model(settings, locate_model(settings, with_weights=False))


def quantised(key="quantization_config", **values):
    return MODEL | {"config.json": CONFIG | {key: values}}


def index_of(name):
    return {"config.json": CONFIG, "model.safetensors.index.json": {"weight_map": {"a": name}}}


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (ADAPTER, "is an adapter for toy/base.*merge_and_unload"),
        (ADAPTER | {"config.json": CONFIG}, "is an adapter for toy/base"),
        ({"toy.Q4_K_M.GGUF": ""}, "is a GGUF model.*Serve the safetensors model"),
        ({"Q8_0/toy-00001-of-00002.gguf": ""}, "is a GGUF model"),
        ({"config.json": CONFIG, "toy.gguf": ""}, "is a GGUF model"),
        ({"config.json": CONFIG, "pytorch_model-00001-of-00002.bin": ""}, "pickles.*save_pretr"),
        ({"config.json": CONFIG, "model.onnx": ""}, "for another runtime"),
        ({"config.json": CONFIG, "flax_model.msgpack": ""}, "another framework"),
        ({"config.json": CONFIG, "__0_0.distcp": ""}, "a trainer's sharded checkpoint"),
        ({"params.json": {}, "consolidated.00.pth": ""}, "Meta's own format"),
        ({"config.json": CONFIG, "consolidated.safetensors": ""}, "Mistral's"),
        ({"checkpoint-500/config.json": CONFIG}, "its folder checkpoint-500 has one"),
        ({"snapshots/abc/config.json": CONFIG, "refs/main": "abc"}, "folder snapshots/abc has one"),
        ({"notes.txt": ""}, "has no config.json"),
        (MODEL | {"model.safetensors": POINTER}, "model.safetensors is a Git LFS.*git lfs pull"),
        (MODEL | {"tokenizer.json": POINTER}, "tokenizer.json is a Git LFS pointer"),
        (index_of("a/b.safetensors") | {"a/b.safetensors": POINTER}, "is a Git LFS pointer"),
        (index_of("/a.safetensors"), "outside the model's folder"),
        (index_of("a/../../b.safetensors"), "outside the model's folder"),
        (quantised(quant_method="awq", bits=8), "bits is 8.*quantised by awq.*--quantization fp8"),
        (quantised(quant_method="compressed-tensors"), "quantised by compressed-tensors"),
        (quantised(quant_method="bitsandbytes"), "quantised by bitsandbytes.*NVFP4"),
        (quantised("quantization", group_size=64, bits=4), "quantised by MLX"),
        (MODEL | {"hf_quant_config.json": {}}, "hf_quant_config.json: quant_algo is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_says_what_it_is_and_what_to_do(tmp_path, files, said):
    with pytest.raises(StartupError, match=said):
        check(tmp_path, files)


@pytest.mark.parametrize("name", ["toy.gguf", "toy/model-GGUF:Q4_K_M", "toy/model/toy.gguf"])
def test_a_gguf_file_is_known_by_its_name(tmp_path, name):
    with pytest.raises(StartupError, match="names a GGUF file"):
        check(tmp_path, {}, model=name)


def test_other_formats_beside_a_model_are_no_fault(tmp_path, caplog):
    check(tmp_path, MODEL | ADAPTER | {"toy.gguf": POINTER, "pytorch_model.bin": POINTER})
    assert "adapter" in caplog.text


def test_random_weights_need_only_the_config(tmp_path):
    check(tmp_path, files := MODEL | {"model.safetensors": POINTER}, load_format="dummy")
    with pytest.raises(StartupError):
        check(tmp_path, files)
