import json
import subprocess
import sys

import pytest

from tests.cli.fake_hub import COMMIT, fake_hub
from tests.support.checkpoints import tiny_model
from tests.support.engines import generate, tiny_engine

LOCATE = """
import json, sys
from moesaic.core.settings import Settings
from moesaic.checkpoint.hub import locate_model
for with_weights in (False, True):
    settings = Settings(model="toy/model", **json.loads(sys.argv[1]))
    folder = locate_model(settings, with_weights=with_weights)
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    print(*sorted(str(path.relative_to(folder)) for path in files))
"""
INDEX = "model.safetensors.index.json"
SNAPSHOT = f"models--toy--model/snapshots/{COMMIT}"


def locate(env, **settings):
    command = [sys.executable, "-c", LOCATE, json.dumps(settings)]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def index_of(*names):
    return {INDEX: json.dumps({"weight_map": dict(enumerate(names))}).encode()}


def repository(*names):
    return dict.fromkeys(names, b"{}")


def test_only_a_real_download_shows_progress(tmp_path):
    files = {"config.json": b"{}", "model.safetensors": b"weights", "code.py": b"pass"}
    files["tiktoken.model"] = b"ranks"
    whole = "config.json model.safetensors tiktoken.model\n"
    with fake_hub(files, tmp_path) as hub:
        first = locate(hub.env)
        assert first.stdout == "config.json tiktoken.model\n" + whole
        assert "Fetching" in first.stderr

        hub.paths.clear()
        for env in (hub.env, hub.env | {"HF_HUB_OFFLINE": "1"}):
            again = locate(env)
            assert (again.stdout, again.stderr) == (whole * 2, "")
        assert sum(path.endswith("/main") for path in hub.paths) == 1


def test_a_quantisers_own_files_come_before_the_weights(tmp_path):
    small = ("config.json", "hf_quant_config.json", "quant_config.json", "quantize_config.json")
    with fake_hub(repository(*small, "model.safetensors"), tmp_path) as hub:
        assert locate(hub.env).stdout.splitlines()[0] == " ".join(small)


def test_the_files_that_the_index_names_serve_from_the_download_dir(tmp_path):
    tiny_model("llama").save_pretrained(saved := tmp_path / "saved", max_shard_size="200KB")
    files = {path.name: path.read_bytes() for path in saved.iterdir()}
    shards = sorted(name for name in files if name.endswith(".safetensors"))
    names = ["layers-0.safetensors", "outside.safetensors", "more/part [3].safetensors"]
    for old, new in zip(shards, names, strict=True):
        files[new] = files.pop(old)
        files[INDEX] = files[INDEX].replace(old.encode(), new.encode())
    files["additional_chat_templates/tool_use.jinja"] = b"Hi"
    others = repository("consolidated.safetensors", "model-old.safetensors", "pytorch_model.bin")
    others |= repository("own.py", "checkpoint-5/config.json", "checkpoint-5/model.safetensors")

    with fake_hub(files | others, tmp_path / "home") as hub:
        for env in (hub.env, hub.env, hub.env | {"HF_HUB_OFFLINE": "1"}):
            done = locate(env, download_dir=str(tmp_path / "kept"))
            assert done.stdout.splitlines()[-1] == " ".join(sorted(files)), done.stderr
    assert not list((tmp_path / "home").rglob("models--*"))
    ours, expected = (
        generate(tiny_engine(folder, enforce_eager=True), [[1, 2, 3]], 8)[0].token_ids
        for folder in (tmp_path / "kept" / SNAPSHOT, saved)
    )
    assert ours == expected


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        (repository("model.safetensors", "a.safetensors") | index_of("a.safetensors"), "model"),
        (repository("tuned.safetensors", "consolidated.safetensors", "a/b.safetensors"), "tuned"),
        (repository("model.safetensors", "adapter_model.safetensors"), "model"),
    ],
    ids=["whole and sharded", "no index", "merged beside its adapter"],
)
def test_one_copy_of_the_weights_is_downloaded(tmp_path, files, wanted):
    with fake_hub(repository("config.json") | files, tmp_path) as hub:
        fetched = locate(hub.env).stdout.split()
    assert [name for name in fetched if name.endswith("tensors")] == [f"{wanted}.safetensors"]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (repository("toy-Q4_K_M.gguf", "README.md"), "toy-Q4_K_M.gguf, is a GGUF model"),
        (repository("config.json", "pytorch_model.bin"), "has its weights in pickles"),
        (repository("adapter_config.json", "adapter_model.safetensors"), "is an adapter"),
        (repository("config.json", "a.bin") | index_of("a.bin"), "not a .safetensors file"),
        (repository("config.json") | index_of("../a.safetensors"), "outside the model's folder"),
        (
            repository("config.json", "a.safetensors") | index_of("a.safetensors", "b.safetensors"),
            "on the hub lacks b.safetensors",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_repository_that_cannot_serve_is_refused_before_its_weights_are_fetched(
    tmp_path, files, said
):
    with fake_hub(files, tmp_path) as hub:
        assert said in locate(hub.env).stderr.splitlines()[-1]
    assert [path for path in hub.paths if path.endswith((".gguf", ".bin", ".safetensors"))] == []
