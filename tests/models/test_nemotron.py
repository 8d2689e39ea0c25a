"""Nemotron's configs as NVIDIA writes them. tests/families/ has its logits."""

import json
import math
from dataclasses import replace

import pytest

from moesaic.bench.floors import decode_flops
from moesaic.checkpoint.config import config_for, read_config
from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.quantization import Quantization
from moesaic.core.settings import Settings
from moesaic.models.spec import Mamba2Spec
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import assert_matches, generate, random_prompts, tiny_engine
from tests.support.family import text_model
from tests.support.real_shapes import config_folder

NANO, SUPER = "nemotron-3-nano-30b-a3b", "nemotron-3-super-120b-fp8"
SMALL = {
    "architectures": ["NemotronHForCausalLM"],
    "vocab_size": 512,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "max_position_embeddings": 512,
    "hybrid_override_pattern": "M*-E",
}


@pytest.fixture
def spec_with(tmp_path):
    def spec_with(**keys):
        (tmp_path / "config.json").write_text(json.dumps(SMALL | keys))
        return read_config(tmp_path)

    return spec_with


@pytest.mark.parametrize(
    ("other", "usual"),
    [
        ({"layers_block_type": ["mamba", "attention"]}, {"hybrid_override_pattern": "M*"}),
        ({"attention_head_dim": 32}, {"head_dim": 32}),
        ({"mamba_n_groups": 2, "n_groups": 4}, {"n_groups": 2}),
        ({"mamba_d_conv": 3, "mamba_conv_bias": False}, {"conv_kernel": 3, "use_conv_bias": False}),
        ({"rms_norm_eps": 0.5, "layer_norm_epsilon": 0.1}, {"layer_norm_epsilon": 0.1}),
        ({"time_step_limit": [0.0, math.inf], "num_hidden_layers": 4, "time_step_rank": 256}, {}),
        ({"time_step_limit": [0.0, 1e308]}, {}),
    ],
)
def test_older_spellings_give_the_same_model(spec_with, other, usual):
    assert spec_with(**other) == spec_with(**usual)
    assert (spec_with(**usual) != spec_with()) == bool(usual)
    assert spec_with(**other).unknown_keys == ()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hybrid_override_pattern", "M*G"),
        ("hybrid_override_pattern", "M-M-"),
        ("layers_block_type", ["attention", "conv"]),
        ("num_hidden_layers", 3),
        ("mlp_hidden_act", "silu"),
        ("mamba_hidden_act", "gelu"),
        ("time_step_limit", [0.001, math.inf]),
        ("time_step_limit", [0, 10]),
        ("ssm_state_size", 96),
        ("mamba_head_dim", 256),
        ("n_groups", 3),
        ("n_shared_experts", 2),
        ("sliding_window", 128),
        *((key, True) for key in ("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias")),
        ("residual_in_fp32", True),
    ],
)
def test_a_variant_that_we_lack_is_refused_by_its_key(spec_with, key, value):
    with pytest.raises(StartupError, match=key):
        spec_with(**{key: value})


def test_an_mtp_head_with_a_state_is_left_out(spec_with, tmp_path):
    assert spec_with(num_nextn_predict_layers=1).draft is not None
    spec_with(num_nextn_predict_layers=1, mtp_hybrid_override_pattern="M*E")
    with pytest.raises(StartupError, match="--speculative-method ngram"):
        config_for(Settings(model=str(tmp_path), speculative_tokens=2), tmp_path)


def test_a_context_may_pass_the_configs_as_the_model_cards_have_it(tmp_path, caplog):
    save_tiny_checkpoint("nemotron_h", tmp_path, max_position_embeddings=32)
    assert tiny_engine(tmp_path, enforce_eager=True).info.max_model_len == 32
    assert "was trained for it" not in caplog.text
    engine, prompts = tiny_engine(tmp_path, max_model_len=128), random_prompts([100])
    assert "over the 32 tokens in config.json" in caplog.text
    assert_matches(tiny_model("nemotron_h"), prompts, generate(engine, prompts, 4))


@pytest.mark.parametrize("name", [NANO, SUPER])
def test_the_floors_count_the_matrices_that_transformers_has(name):
    spec, twin = read_config(config_folder(name)), text_model(config_folder(name))
    weights = dict(twin.named_parameters())
    del weights["model.embeddings.weight"]
    matrices = [x.numel() for name, x in weights.items() if x.dim() > 1 and "conv1d" not in name]
    plain = replace(spec, quantization=Quantization())
    flops = decode_flops(plain, plain.part(), spec.moe.routing.experts)
    assert flops == pytest.approx(2 * sum(matrices), rel=1e-12)


@pytest.mark.parametrize(("tp", "heads", "groups", "sharing"), [(4, 32, 2, 1), (16, 8, 1, 2)])
def test_ranks_take_whole_groups_or_share_one(tp, heads, groups, sharing):
    spec, layout = read_config(config_folder(SUPER)), Layout(tp=tp)
    spec.check_layout(layout)
    own = spec.shard(spec.part(layout, rank=tp - 1)).sublayers[0].op
    assert isinstance(own, Mamba2Spec)
    assert (own.value_heads, own.key_heads, own.group_ranks) == (heads, groups, sharing)
