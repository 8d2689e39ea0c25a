import json

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from moesaic.core.errors import StartupError
from moesaic.layers.rotary import rotary_table
from moesaic.weights.config import read_config
from tests.support.real_shapes import config_folder

BASE = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 4096,
}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 512}


def read(folder, **values):
    (folder / "config.json").write_text(json.dumps(BASE | values))
    return read_config(folder)


def test_every_spelling_of_rope_gives_one_config(tmp_path):
    linear = {"rope_type": "linear", "factor": 2}
    spellings = [
        {"rope_theta": 1e6, "rope_scaling": linear},
        {"rope_theta": "1000000", "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": linear | {"rope_theta": 1_000_000}, "rope_scaling": None},
        {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": linear},
        {"text_config": {"rope_parameters": linear | {"rope_theta": 1e6}}},
    ]
    (config,) = {read(tmp_path, **spelling) for spelling in spellings}
    assert (config.rope_theta, config.rope_scaling.factor) == (1e6, 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    clean = read(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(BASE, indent=2), encoding, newline="\r\n")
    assert read_config(tmp_path) == clean


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "llama3", "factor": 8.0, **LLAMA3},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "mscale": 0.7,
            "mscale_all_dim": 1.0,
            "truncate": False,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_tables_match_transformers(tmp_path, rope):
    config = read(tmp_path, rope_parameters=rope | {"rope_theta": 5e4})
    theirs = LlamaRotaryEmbedding(transformers.LlamaConfig.from_pretrained(tmp_path))
    cos, sin = theirs(torch.zeros(1), torch.arange(2000)[None])
    expected = torch.cat([cos[0, :, :32], sin[0, :, :32]], dim=1)
    actual = rotary_table(config, 2000, torch.device("cpu"))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def test_a_window_that_no_layer_uses_is_no_obstacle(tmp_path):
    assert read(tmp_path, use_sliding_window=True, max_window_layers=2) == read(tmp_path)


def test_eos_ids_of_both_configs_count(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [9, 3]}')
    assert read(tmp_path, eos_token_id=2).eos_token_ids == (2, 3, 9)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*Supported: Llama"),
        ({"architectures": None}, "none named"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"architectures": ["GraniteMoeForCausalLM"]}, "num_experts is missing"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, values, named):
    with pytest.raises(StartupError, match=named):
        read(tmp_path, **values)


@pytest.mark.parametrize("text", ["", "[]", '{"a": '])
def test_a_broken_file_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(StartupError, match=r"config\.json"):
        read_config(tmp_path)


def test_a_published_config():
    config = read_config(config_folder("qwen3-30b-a3b"))
    assert (config.head_dim, config.rope_theta, config.qk_norm) == (128, 1e6, True)
    assert (config.experts.count, config.experts.top_k, len(config.experts.layers)) == (128, 8, 48)
