"""Rule 3 without a card: the real compiler, on real head sizes."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.checkpoints import save_tiny_checkpoint

SHARED_MEMORY_BYTES = 227 << 10  # that one block may have on an H100
REAL_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
REAL_LATENTS = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
REAL_LATENTS |= {"num_attention_heads": 64, "num_key_value_heads": 64, "index_head_dim": 128}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "own_kernel"),
    [
        ("qwen3_5_moe", {"speculative_tokens": 3}, "_pair"),
        ("qwen3_5", {"speculative_tokens": 2, "speculative_method": "ngram"}, "_match"),
        ("qwen3_5", {"enforce_eager": True}, "_walk"),
        ("qwen3", {}, "_gated"),
        ("qwen3_moe", {}, "_attend_prompts"),
        ("qwen3_moe", {"quantization": "fp8", "kv_cache_dtype": "fp8"}, "_multiply"),
        ("deepseek_v32", {"quantization": "fp8"}, "_select_keys"),
    ],
)
def test_warm_up_compiles_every_variant_that_serving_needs(tmp_path, family, settings, own_kernel):
    sizes = REAL_LATENTS if "deepseek" in family else REAL_HEADS if "3_5" in family else {}
    save_tiny_checkpoint(family, tmp_path, **sizes)
    assert own_kernel in dict(compiled_variants(tmp_path, settings))


@pytest.mark.slow
def test_warm_up_compiles_the_walk_for_one_prompt_and_for_many(tmp_path):
    save_tiny_checkpoint("qwen3_5", tmp_path, **REAL_HEADS)
    variants = compiled_variants(tmp_path, {"enforce_eager": True}, processors=6)
    assert [name for name, _ in variants].count("_walk") == 2


@pytest.mark.slow
def test_warm_up_compiles_the_product_of_narrow_experts(tmp_path):
    save_tiny_checkpoint("qwen3_moe", tmp_path, hidden_size=1024, moe_intermediate_size=512)
    settings = {"quantization": "fp8", "enforce_eager": True, "max_num_batched_tokens": 400}
    assert "_project_down" in dict(compiled_variants(tmp_path, settings))


def compiled_variants(folder, settings, processors=1):
    """Return each one's name and shared memory, having checked what must hold for all."""
    usual = {"max_num_seqs": 6, "max_num_batched_tokens": 96, "adaptive_speculation": False}
    arguments = [folder, json.dumps(usual | settings), str(processors)]
    command = [sys.executable, "-m", "tests.support.without_a_card", *arguments]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    variants = json.loads(output.splitlines()[-1])
    assert variants["late"] == []
    assert variants["hasty"] == []
    assert max(shared for _, shared in variants["early"]) <= SHARED_MEMORY_BYTES
    return variants["early"]
