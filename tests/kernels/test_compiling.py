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
    settings = settings | {"max_num_seqs": 6, "max_num_batched_tokens": 96}
    settings |= {"adaptive_speculation": False}
    command = [sys.executable, "-m", "tests.support.without_a_card", tmp_path, json.dumps(settings)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    variants = json.loads(output.splitlines()[-1])
    assert variants["late"] == []
    assert variants["hasty"] == []
    assert own_kernel in dict(variants["early"])
    assert max(shared for _, shared in variants["early"]) <= SHARED_MEMORY_BYTES
