"""Rule 3 and the compiler's known faults, without a card: the real compiler, on real head sizes."""

import json
import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest

import moesaic
from moesaic.kernels.disassembly import unwritten_descriptors
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.drafters import CLASSES, save_config
from tests.support.tools import ROOT, run

PACKAGE = Path(moesaic.__file__).parent
SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}  # of one block
REAL_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
REAL_MAMBA = {"mamba_num_heads": 16, "mamba_head_dim": 64, "ssm_state_size": 128}
REAL_LATENTS = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
REAL_LATENTS |= {"num_attention_heads": 64, "num_key_value_heads": 64, "index_head_dim": 128}
REAL_COMPRESSED = {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
REAL_KDA = {"linear_num_heads": 8, "linear_head_dim": 128, "index_head_dim": 128}
REAL_KDA |= {"kv_lora_rank": 512, "qk_nope_head_dim": 256, "v_head_dim": 256, "index_n_heads": 32}

NARROW_EXPERTS = {"hidden_size": 1024, "moe_intermediate_size": 512}
FP8, EAGER = {"quantization": "fp8"}, {"enforce_eager": True}
LORA = EAGER | {"enable_lora": True, "max_num_batched_tokens": 400}
INT4 = {
    "hf_overrides": {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}}
}
# By a kernel that it must launch: a family, its sizes and its settings.
ENGINES = {
    "_pair": ("qwen3_5_moe", REAL_HEADS, {"speculative_tokens": 15}),
    "_match": ("qwen3_5", REAL_HEADS, {"speculative_tokens": 2, "speculative_method": "ngram"}),
    "_attend_blocks": ("qwen3", {}, {"speculative_method": "dspark"}),
    "_carry": ("qwen3", {}, {"speculative_method": "eagle3"}),
    "_walk": ("qwen3_5", REAL_HEADS, EAGER),
    "_norm_group": ("nemotron_h_latent", REAL_MAMBA, {"speculative_tokens": 3}),
    "_gated": ("qwen3", {"intermediate_size": 128}, EAGER | {"max_num_batched_tokens": 2048}),
    "_attend_prompts": ("qwen3_moe", {}, {}),
    "_add_normed": ("gemma4_moe", {"head_dim": 256, "global_head_dim": 512}, {}),
    "_normalize": ("olmo2", {}, EAGER),
    "_rotate_and_cache": ("smollm3", {}, EAGER),  # one layer has a window, and no rotary embedding
    "_multiply": ("qwen3_moe", {}, FP8 | {"kv_cache_dtype": "fp8"}),
    "_stream": ("qwen3_moe", {}, FP8 | EAGER),
    "_select_keys": ("deepseek_v32", REAL_LATENTS, FP8),
    "_attend_compressed": ("deepseek_v4", REAL_COMPRESSED, FP8 | {"speculative_tokens": 3}),
    "solve_by_channel": ("glm5_next", REAL_KDA, FP8 | {"speculative_tokens": 3}),
    "grouped": ("qwen3_moe", NARROW_EXPERTS, INT4 | {"max_num_batched_tokens": 400}),
    "_project_down": ("qwen3_moe", NARROW_EXPERTS, FP8 | EAGER | {"max_num_batched_tokens": 400}),
    "_shrink": ("qwen3_5_moe", {}, LORA | {"max_lora_rank": 64}),
    "_mark": ("qwen3_moe", NARROW_EXPERTS, LORA | FP8),
    "_tile_pairs": ("qwen3_moe", NARROW_EXPERTS, LORA | INT4),
}


def compile_with(module, *arguments, fails=False, **variables):
    env = os.environ | {"TRITON_INTERPRET": "0"} | variables
    command = (sys.executable, "-m", f"tests.support.{module}", *arguments)
    said = run(*command, env=env, cwd=ROOT, fails=fails).splitlines()[-1]
    return said if fails else json.loads(said)


def assert_sound(variants, capability):
    for each in variants:
        assert each["unwritten"] == [], each
        assert "tcgen05" not in each["products"], each
        assert not each["hasty"], each
        assert each["shared"] <= SHARED_MEMORY_KIB[capability] << 10, each


@pytest.fixture(scope="module")
def warmed_up(tmp_path_factory):
    """Map an engine to the variants of its warm-up, having checked what must hold for all."""

    @cache
    def warmed_up(engine, processors=1, capability=90):
        (family, sizes, settings), folder = ENGINES[engine], tmp_path_factory.mktemp("model")
        save_tiny_checkpoint(family, folder, **sizes)
        if (method := settings.get("speculative_method")) in CLASSES:
            settings = settings | {"speculative_model": save_config(method, folder / "own", 128)}
        usual = {"max_num_seqs": 6, "max_num_batched_tokens": 96, "adaptive_speculation": False}
        arguments = (folder, json.dumps(usual | settings), processors, capability)
        variants = compile_with("without_a_card", *arguments)
        assert variants["late"] == []
        assert_sound(variants["early"], capability)
        return variants["early"]

    return warmed_up


@pytest.mark.slow
@pytest.mark.parametrize("own_kernel", ENGINES)
def test_warm_up_compiles_every_variant_that_serving_needs(warmed_up, own_kernel):
    assert own_kernel in {each["name"] for each in warmed_up(own_kernel)}


@pytest.mark.slow
def test_warm_up_compiles_the_walk_for_one_prompt_and_for_many(warmed_up):
    assert [each["name"] for each in warmed_up("_walk", processors=6)].count("_walk") == 2


@pytest.mark.slow
@pytest.mark.timeout(1800)  # run alone, it compiles them all
def test_those_engines_have_every_kernel_that_multiplies_matrices(warmed_up):
    sources = (PACKAGE / "kernels" / "triton").glob("*.py")
    multiplying = {
        path.stem for path in sources if re.search(r"tl\.dot\(|warpgroup_mma\(", path.read_text())
    } | {"four_bit", "tiled"}
    variants = [each for engine in ENGINES for each in warmed_up(engine)]
    assert {each["module"] for each in variants if each["products"]} == multiplying


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "capability"),
    [
        ("_pair", 80),
        ("_pair", 100),
        ("_pair", 120),
        ("_add_normed", 89),
        ("_multiply", 89),
        ("_stream", 80),
        ("_select_keys", 103),
        ("solve_by_channel", 80),
    ],
)
def test_other_cards_get_sound_kernels_too(warmed_up, engine, capability):
    variants = warmed_up(engine, capability=capability)
    assert {product for each in variants for product in each["products"]} == {"mma.sync"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "launches",
    [
        [f"delta:{keys}:{values}" for keys in (16, 64, 128) for values in (16, 32, 128)],
        ["kda:64:128:15", "kda:8:128:0", "kda:4:64:3", "kda:4:32:0", "kda:4:16:0"],
        ["mamba:128:64", "mamba:128:80", "mamba:256:64", "mamba:16:8", "mamba:64:32"],
        [f"prompts:{size}" for size in (16, 32, 64, 80, 96, 128, 256, 512)],
        [f"expanded:{sizes}" for sizes in ("192:256", "128:128", "16:24", "64:64")],
        [f"spans:{size}" for size in (16, 32, 48, 64, 72, 80, 96, 128)],
    ],
    ids=lambda launches: launches[0].partition(":")[0],
)
def test_every_head_size_is_built_rightly_for_hopper(launches):
    variants = compile_with("lone_launches", 90, *launches)
    assert sum("wgmma" in each["products"] for each in variants) >= len(launches)
    assert_sound(variants, 90)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_the_sampler_and_text_drafts_are_built_for_real_vocabularies(capability):
    variants = compile_with("lone_launches", capability, "picks:151669:15:0", "picks:262144:1:512")
    assert {each["name"] for each in variants} >= {"_score", "_pick", "_match", "_vote"}
    assert_sound(variants, capability)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "heads", "fp8"), [(90, 64, 0), (90, 64, 1), (90, 8, 0), (80, 64, 0)]
)
def test_deepseek_v4s_kernels_are_built_rightly_and_overlap(capability, heads, fp8):
    variants = compile_with(
        "lone_launches", capability, f"compressed:{heads}:{fp8}", "streams:7168"
    )
    assert_sound(variants, capability)
    attention = [each for each in variants if each["name"] == "_attend_compressed"]
    assert len(attention) == 3
    if (capability, heads) == (90, 64):
        assert all(4 * waits < products for waits, products in (x["waits"] for x in attention))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_a_drafters_blocks_are_built_for_real_heads(capability):
    launches = (f"blocks:{size}:{int(capability > 80)}" for size in (64, 128, 256))
    variants = compile_with("lone_launches", capability, *launches)
    assert {each["name"] for each in variants} == {"_attend_blocks", "_merge_splits"}
    assert_sound(variants, capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_the_host_tiers_copies_are_built(capability):
    variants = compile_with("lone_launches", capability, "moves:16384:18432:64")
    assert [each["name"] for each in variants] == ["_move"] * 2
    assert_sound(variants, capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, 80, 120])
def test_the_kernels_of_tiles_are_built_rightly(capability):
    launches = ["tiles:64:8:128", "tiles:128:7", "tiles:256:8", "tiles:512:8", "index_tiles:64:4"]
    launches += [f"latent_tiles:{16 if capability == 90 else 8}:{rotary}" for rotary in (64, 0)]
    launches += ["gather:128", "tiles:16:2", "tiles:32:4", "tiles:96:1"] * (capability == 90)
    variants = compile_with("lone_launches", capability, *launches)
    assert_sound(variants, capability)
    names = {each["name"] for each in variants if each["products"]}
    assert names == {"_attend_tiles", "_attend_latent_tiles", "_score_tiles"}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_with_15_drafts_plain_steps_still_stream_their_states(capability):
    variants = compile_with("lone_launches", capability, "verify:15")
    assert {each["name"] for each in variants} == {"_locate", "_advance", "_rescore", "_recur"}
    assert [each["warps"] for each in variants if each["name"] == "_recur"] == [1, 4]
    assert_sound(variants, capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, 80])
def test_experts_that_loop_over_their_tiles_are_built_rightly(capability):
    launches = (f"spread_experts:{bits}:32:256:4096" for bits in (4, 8, 16))
    variants = compile_with("lone_launches", capability, *launches)
    assert_sound(variants, capability)
    assert {"grouped", "_multiply", "_project"} <= {each["name"] for each in variants}
    for each in variants:
        waits, products = each["waits"]
        assert capability != 90 or each["name"] != "grouped" or waits < products, each


EVERY_TILE = "1:8:16:32:64:256:512"


@pytest.mark.parametrize(
    ("capability", "launch"),
    [
        (90, "3:2064:1"),
        *(
            pytest.param(capability, f"{scheme}:{depth}:{EVERY_TILE}", marks=pytest.mark.slow)
            for capability, scheme, depth in [
                *((90, 0, 4096), (90, 1, 2048), (90, 2, 2880), (90, 3, 2048)),
                *((80, 1, 2048), (120, 3, 2048)),
            ]
        ),
    ],
)
def test_four_bit_products_are_built_rightly_and_overlap(capability, launch):
    variants = compile_with("lone_launches", capability, f"four_bit:{launch}")
    assert_sound(variants, capability)
    own = [each for each in variants if each["module"] == "four_bit"]
    assert {each["name"] for each in own} >= {"linear", "paired"}
    for each in own:
        assert each["products"] == ["wgmma" if capability == 90 else "mma.sync"]
        waits, products = each["waits"]
        assert capability != 90 or waits < products, each


def test_the_solve_without_its_workaround_is_refused(tmp_path):
    kernel = shutil.copytree(PACKAGE, tmp_path / "moesaic") / "kernels/triton/delta_prefill.py"
    kernel.write_text(kernel.read_text().replace("max(DV, 64)", "DV"))
    launch = ("lone_launches", 90, "delta:64:32")
    said = compile_with(*launch, fails=True, PYTHONPATH=str(tmp_path))
    assert re.search("MiscompiledError: .* _solve wrongly .*HGMMA.64x32x16.*DISABLE_MMA_V3", said)


def test_on_blackwell_no_product_races():
    variants = {each["name"]: each for each in compile_with("lone_launches", 100, "delta:128:128")}
    assert variants["_walk"]["warps"] == 2
    assert variants["_walk"]["products"] == variants["_solve"]["products"] == ["mma.sync"]


@pytest.mark.parametrize(
    ("lines", "sound"),
    [
        ("UMOV UR6, 0x1; UMOV UR7, 0x2; HGMMA R24, R8, gdesc[UR4].tnspB, RZ", True),
        ("UMOV UR6, 0x1; HGMMA R24, R8, gdesc[UR4].tnspB, RZ", False),
        ("ULDC.64 UR6, c[0x0][0x8]; QGMMA R24, gdesc[UR4], RZ", False),  # its left operand's
        ("ULDC.64 UR6, c[0x0][0x8]; UIADD3.64 UR4, UR6, 0x2, URZ; QGMMA R24, gdesc[UR4], RZ", True),
        ("R2UR UR8, R0; UIADD3.64 UR6, UR8, 0x2, URZ; HGMMA R24, R8, gdesc[UR4], RZ", False),
        ("@P0 R2UR P1, UR6, R0; UMOV UR7, URZ; HGMMA R24, R8, gdesc[UR4], RZ", True),
        ("ULDC.64 UR6, c[0x0][0x8]; UMOV UR6, UR9; HGMMA R24, R8, gdesc[UR4], RZ", False),
        ("LEA R1, R2, UR6, 0x2; STS [UR7], R1; HGMMA R24, R8, gdesc[UR4], RZ", False),
    ],
)
def test_the_scan_follows_a_descriptor_back_to_what_wrote_it(lines, sound):
    listing = "".join(f"/*{n:04x}*/ {line} ;\n" for n, line in enumerate(lines.split("; ")))
    assert len(unwritten_descriptors(listing)) == (not sound)
