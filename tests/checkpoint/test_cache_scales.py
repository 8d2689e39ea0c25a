from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from moesaic.checkpoint.cache_scales import with_cache_scales
from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.errors import StartupError
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import tiny_engine

SCALES = [(0.5, 3.0), (0.25, 7.0)]


def stored(keys="k_scale", values="v_scale"):
    return {
        f"model.layers.{n}.self_attn.{name}": torch.tensor(scale)
        for n, pair in enumerate(SCALES)
        for name, scale in zip((keys, values), pair, strict=True)
    }


def save(folder, scales):
    path = save_tiny_checkpoint("llama", folder) / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(path).items()} | scales, path)
    return folder


def scales_of(folder, *, declared=False, fp8_cache=True):
    spec = read_config(folder)
    quantization = replace(spec.quantization, cache_scales=declared)
    spec = replace(spec, fp8_cache=fp8_cache, quantization=quantization)
    return list(with_cache_scales(spec, Checkpoint(folder)).cache_scales[:2])


@pytest.mark.parametrize(
    "name", ["?_scale", "?_proj.?_scale", "attn.?_scale", "?_proj.output_scale"]
)
def test_every_spelling_gives_the_same_scales(tmp_path, name):
    scales = stored(name.replace("?", "k"), name.replace("?", "v"))
    assert scales_of(save(tmp_path, scales)) == SCALES
    assert scales_of(save(tmp_path, {n: x.bfloat16()[None] for n, x in scales.items()})) == SCALES


def test_one_scale_may_serve_keys_and_values(tmp_path):
    assert scales_of(save(tmp_path, stored("kv_scale", "kv_scale"))) == [(3, 3), (7, 7)]


def test_a_checkpoint_without_scales_is_refused_only_if_it_declares_them(tmp_path):
    assert scales_of(save(tmp_path, {})) == []
    assert scales_of(tmp_path, declared=True, fp8_cache=False) == []
    with pytest.raises(StartupError, match=r"lacks model\.layers\.0\.self_attn\.k_scale"):
        scales_of(tmp_path, declared=True)


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (None, "lacks"),
        (torch.ones(2, 1, 1), r"shape \(2, 1, 1\)"),
        (torch.tensor(0.0), "no scale"),
        (torch.tensor(torch.nan), "no scale"),
        (torch.tensor(1), "type I64"),
    ],
)
def test_a_bad_scale_is_refused_only_if_it_would_be_used(tmp_path, value, said):
    name = "model.layers.1.self_attn.v_scale"
    scales = {n: x for n, x in (stored() | {name: value}).items() if x is not None}
    assert scales_of(save(tmp_path, scales), fp8_cache=False) == []
    with pytest.raises(StartupError, match=said) as error:
        scales_of(tmp_path)
    assert name in str(error.value)


@pytest.mark.parametrize(("flag", "dtype"), [("auto", torch.float32), ("fp8", torch.float8_e4m3fn)])
def test_the_log_says_when_the_scales_are_unread(tmp_path, caplog, flag, dtype):
    with caplog.at_level("INFO", "moesaic"):
        engine = tiny_engine(save(tmp_path, stored()), kv_cache_dtype=flag, enforce_eager=True)
    assert {pages.dtype for pages in engine.rank.runner.caches.pages} == {dtype}
    assert ("k_scale" in caplog.text) == (flag == "auto")
