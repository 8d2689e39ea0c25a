"""GLM, MiniMax-M2 and Kimi-K2.5: their rarer keys, and the forms in which they are published."""

import json
from dataclasses import replace
from math import prod

import pytest
import transformers

from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.names import stored_tensors
from moesaic.core.errors import StartupError
from moesaic.layers.decoder import Decoder
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import assert_matches, generate, random_prompts, tiny_engine
from tests.support.family import tiny_families
from tests.support.fp8 import load_twin, save_fp8_checkpoint
from tests.support.quantizers import compressed, int4, quantize_checkpoint, save_quantized
from tests.support.real_shapes import config_folder

EAGER = {"enforce_eager": True, "max_num_batched_tokens": 48, "kv_cache_tokens": 256}
DRAFTS = {"speculative_tokens": 2, "adaptive_speculation": False}


def check(folder, reference, **settings):
    engine, prompts = tiny_engine(folder, **EAGER, **settings), random_prompts([70, 2])
    assert_matches(reference, prompts, generate(engine, prompts, 4))
    return engine.rank


def formats_of(rank):
    """Name the scheme of each quantised matrix."""
    modules = rank.runner.model.named_modules()
    schemes = {name: each.format.scheme for name, each in modules if hasattr(each, "format")}
    return {name: scheme.name for name, scheme in schemes.items() if scheme.quantized}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"index_topk_freq": 2},
        {"index_topk_freq": 3, "index_skip_topk_offset": 1},
        {"index_topk_freq": 2, "index_topk_pattern": "FSSF"},
        {"index_topk_pattern": ["full", "full", "full", "shared"]},
        {"index_topk_pattern": "FSSF", "indexer_types": ["full", "shared", "full", "full"]},
    ],
    ids=str,
)
def test_the_layers_that_choose_keys_are_transformers(tmp_path, keys):
    sizes = tiny_families()["glm_moe_dsa"].keys | {"indexer_types": None}
    config = transformers.GlmMoeDsaConfig(**sizes | keys)
    values = config.to_dict() | {"architectures": ["GlmMoeDsaForCausalLM"], "indexer_types": None}
    (tmp_path / "config.json").write_text(json.dumps(values | keys))
    choosing = [bool(each.op.own_indexer) for each in read_config(tmp_path).sublayers[::2]]
    assert choosing == [kind == "full" for kind in config.indexer_types]


def test_layers_that_are_told_to_share_leave_their_indexers_unread_and_uncached(tmp_path):
    save_tiny_checkpoint("glm_moe_dsa", tmp_path, indexer_types=["full"] * 4)
    sharing = {"indexer_types": ["full", "shared", "shared", "full"]}
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **sharing)
    rank = check(tmp_path, reference, hf_overrides=sharing)
    allocated = sum(pages.nbytes for pages in rank.runner.caches.pages)
    assert rank.memory.parts["KV cache"] == allocated == 256 * (4 * (128 + 8) + 2 * 16) * 4


def test_an_indexer_that_rotates_halves_is_deepseeks(tmp_path):
    """Once their defaults agree, nothing else tells the two apart."""
    save_tiny_checkpoint("deepseek_v32", tmp_path)
    as_glm = {"architectures": ["GlmMoeDsaForCausalLM"], "indexer_rope_interleave": False}
    check(tmp_path, tiny_model("deepseek_v32"), hf_overrides=as_glm)


def test_glm_flash_has_its_published_number_of_weights(tmp_path):
    [published] = (family := tiny_families()["glm4_moe_lite"]).published
    family.config(dict(published.keys)).save_pretrained(tmp_path)
    spec = replace(read_config(tmp_path), runs_draft=True)
    copies = 2 * spec.vocab_size * spec.hidden_size  # in its MTP head
    read = sum(prod(each.shape) for each in stored_tensors(Decoder(spec)).values())
    assert read + copies == 31_221_488_576


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("glm_moe_dsa", {"q_lora_rank": 144, "moe_intermediate_size": 160, "index_topk": 68}),
        ("minimax_m2", {"intermediate_size": 192}),
    ],
)
def test_block_fp8(tmp_path, family, sizes):
    folder, twin = save_fp8_checkpoint(
        family, tmp_path, sizes | {"hidden_size": 256, "spread": 0.04}
    )
    rank = check(folder, twin, **DRAFTS if tiny_families()[family].head else {})
    assert any(name.endswith("experts.down") for name in formats_of(rank))


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite"])
def test_fp8_by_channel_with_the_mtp_head(tmp_path, family):
    rank = check(*save_quantized(family, tmp_path, "ct-fp8-channel"), **DRAFTS)
    assert "draft_head.stack.sublayers.1.op.experts.gate_up" in formats_of(rank)


def test_kimi_holds_only_its_routed_experts_in_4_bits(tmp_path):
    published = json.loads((config_folder("kimi-k2.5") / "config.json").read_text())
    folder = save_tiny_checkpoint("kimi_k25", tmp_path / "int4", moe_intermediate_size=64)
    recipe = compressed({r"\.experts\.": int4(32), "": None}, plain=r"^$")
    quantize_checkpoint(folder, tmp_path / "twin", recipe)
    config = json.loads((tmp_path / "twin" / "config.json").read_text())
    config["text_config"]["quantization_config"] = published["text_config"]["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    quantized = formats_of(check(folder, load_twin(tmp_path / "twin")))
    assert {name.partition(".op.")[2] for name in quantized} == {"experts.gate_up", "experts.down"}


@pytest.mark.parametrize("published_names", [True, False])
@pytest.mark.parametrize("family", ["kimi_k25", "minimax_m2"])
def test_a_checkpoint_that_transformers_has_saved_serves(tmp_path, family, published_names):
    model = tiny_model(family)
    model.save_pretrained(tmp_path, save_original_format=published_names)
    assert check(tmp_path, model).runner.model.vision is None


def test_minimaxs_published_config_rotates_half_of_each_head():
    [rope] = read_config(config_folder("minimax-m2.7")).ropes
    assert (rope.dim, rope.theta) == (64, 5e6)


@pytest.mark.parametrize(
    ("family", "keys", "said"),
    [
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("glm4_moe_lite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("glm4_moe_lite", {"attention_bias": True}, "attention_bias is True"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 4}, "by indexer_types, the first layer"),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, "indexer_types must have"),
        ("glm_moe_dsa", {"index_topk_pattern": "FSXF"}, "index_topk_pattern.2 is 'X'"),
        ("glm_moe_dsa", {"rope_interleave": False}, "rope_interleave is False"),
        ("glm_moe_dsa", {"moe_router_dtype": "bfloat16"}, "moe_router_dtype is 'bfloat16'"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list.1 is 0"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type is 'per_head'"),
        ("minimax_m2", {"use_routing_bias": False}, "use_routing_bias is False"),
        ("minimax_m2", {"shared_intermediate_size": 32}, "shared_intermediate_size is 32"),
        ("minimax_m2", {"sliding_window": 24}, "sliding_window is 24"),
        ("minimax_m2", {"layernorm_mlp_beta": 3.5}, "layernorm_mlp_beta is 3.5"),
        ("minimax_m2", {"rotary_dim": 64, "partial_rotary_factor": None}, "rotary_dim must"),
    ],
)
def test_a_variant_that_is_not_implemented_is_refused(tmp_path, family, keys, said):
    save_tiny_checkpoint(family, tmp_path)
    with pytest.raises(StartupError, match=said):
        read_config(tmp_path, keys)


def test_minimaxs_first_config_has_no_unknown_key(tmp_path):
    betas = ("full_attention", "linear_attention", "mlp")
    older = {f"layernorm_{name}_beta": 1.0 for name in betas} | {"sliding_window": None}
    older |= {"mlp_intermediate_size": 8192, "shared_moe_mode": "sigmoid"}
    assert read_config(save_tiny_checkpoint("minimax_m2", tmp_path), older).unknown_keys == ()
