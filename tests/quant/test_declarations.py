"""What configs declare, which modules they mean, and what is refused before any weight is read."""

import json
import re
from collections import Counter
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.declaration import declare_model
from moesaic.checkpoint.revision import pin_model
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.quantization import BLOCK_FP8, MXFP4, NVFP4, PLAIN, ROW_FP8, Quantization, int4
from moesaic.core.settings import Settings
from moesaic.layers.linear import Matrix
from moesaic.quant.config import read_quantization
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import assert_matches, generate, random_prompts, tiny_engine
from tests.support.quantizers import gptq_recipe, save_quantized
from tests.support.real_shapes import config_folder

LAYER = "model.layers.3"
ATTENTION, MLP = f"{LAYER}.self_attn.o_proj.weight", f"{LAYER}.mlp.down_proj.weight"
EXPERTS, SHARED = f"{LAYER}.mlp.experts.gate_up_proj", f"{LAYER}.mlp.shared_expert.up_proj.weight"
HEAD, DRAFT = "lm_head.weight", "mtp.layers.0.mlp.experts.*.down_proj.weight"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def declared(tmp_path, keys):
    return read_quantization({"quantization_config": keys}, tmp_path)


def groups(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | weights}
    keys = {"format": "pack-quantized", "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors"} | keys


@pytest.mark.parametrize(
    ("name", "schemes"),
    [
        ("deepseek-v4-flash", {ATTENTION: BLOCK_FP8, EXPERTS: MXFP4, SHARED: BLOCK_FP8}),
        ("gemma-4-31b-it-nvfp4", {ATTENTION: PLAIN, MLP: NVFP4, HEAD: PLAIN}),
        (
            "gpt-oss-20b",
            {ATTENTION: PLAIN, EXPERTS: MXFP4, f"{EXPERTS}_blocks": MXFP4, HEAD: PLAIN},
        ),
        (
            "kimi-k2.5",
            {
                ATTENTION: PLAIN,
                MLP: PLAIN,
                HEAD: PLAIN,
                f"{LAYER}.mlp.shared_experts.up_proj": PLAIN,
            }
            | {EXPERTS: int4(32, zero_points=False, scale_type="BF16")},
        ),
        ("llama-3.1-70b-modelopt-fp8", {ATTENTION: ROW_FP8, MLP: ROW_FP8, HEAD: PLAIN}),
        ("llama-4-scout-fp8-dynamic", {ATTENTION: PLAIN, MLP: ROW_FP8, HEAD: PLAIN}),
        ("minimax-m2.7", {ATTENTION: BLOCK_FP8, EXPERTS: BLOCK_FP8, HEAD: PLAIN}),
        ("nemotron-3-super-120b-fp8", {EXPERTS: ROW_FP8, HEAD: PLAIN}),
        (
            "qwen3.6-35b-a3b-nvfp4",
            {ATTENTION: ROW_FP8, EXPERTS: NVFP4, SHARED: NVFP4, HEAD: NVFP4, DRAFT: PLAIN},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_published_configs(name, schemes):
    values = json.loads(((folder := config_folder(name)) / "config.json").read_text())
    quantization = read_quantization(values | values.get("text_config", {}), folder)
    assert {weight: quantization.scheme_of(weight) for weight in schemes} == schemes


@pytest.mark.parametrize(
    ("pattern", "meant"),
    [
        ("self_attn", [ATTENTION]),
        ("model.language_model.layers.3.mlp.down_proj", [MLP]),
        ("language_model.model.layers.3.mlp", [MLP, EXPERTS, SHARED]),
        ("model.layers.0", []),  # which is not the MTP head's
        ("model.layers.3.", [ATTENTION, MLP, EXPERTS, SHARED]),
        ("gate", []),
        ("model.layers.*.mlp.experts", [EXPERTS]),
        ("mtp*", [DRAFT]),
        ("*shared_expert*", [SHARED]),
        (r"re:.*experts\.\d+\.(gate|down)_proj$", [EXPERTS, DRAFT]),
        (r"re:model\.language_model\.layers\.[0-3]\.self_attn", [ATTENTION]),
        ("re:self_attn", []),
    ],
)
def test_the_modules_that_a_pattern_means(pattern, meant):
    quantization = Quantization(scheme=NVFP4, left_out=(pattern,))
    names = ATTENTION, MLP, EXPERTS, SHARED, DRAFT
    assert [name for name in names if quantization.scheme_of(name) == PLAIN] == meant


def test_compressed_tensors_leaves_out_a_module_and_not_those_within_it(tmp_path):
    ignore = [f"{LAYER}.self_attn", f"{LAYER}.mlp.down_proj", f"{LAYER}.mlp.experts", "lm_head"]
    quantization = declared(tmp_path, groups() | {"ignore": ignore})
    names = ATTENTION, MLP, EXPERTS, SHARED, HEAD
    assert [name for name in names if quantization.scheme_of(name).quantized] == [ATTENTION, SHARED]


def test_gptq_overrides_its_keys_by_module(tmp_path):
    dynamic = {"-:.*attn.*": {}, r"+:.*\.mlp\.(down|shared)": {"group_size": 32, "sym": False}}
    quantization = declared(tmp_path, GPTQ | {"dynamic": dynamic, "lm_head": True})
    usual, fine = int4(128, zero_points=False), int4(32, zero_points=True)
    names = ATTENTION, MLP, EXPERTS, HEAD
    assert list(map(quantization.scheme_of, names)) == [PLAIN, fine, usual, usual]


def test_gptqs_head_is_quantised_only_by_its_own_key(tmp_path):
    """Qwen3.5's releases list it, and store it in 16 bits."""
    quantization = declared(tmp_path, GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}})
    assert quantization.scheme_of(HEAD) == PLAIN


def test_modelopt_with_a_draft_head_in_blocks_and_no_cache_format(tmp_path):
    layers = {"mtp.layers.0.mlp.experts": {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128}}
    keys = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "none"}
    assert declared(tmp_path, keys | {"quantized_layers": layers}).scheme_of(DRAFT) == BLOCK_FP8


def test_a_plan_knows_experts_by_their_published_names(tmp_path):
    keys = groups(group_size=32)
    keys["config_groups"]["group_0"]["targets"] = [r"re:.*block_sparse_moe\.experts\.\d+\.w[123]$"]
    spec = read_config(save_tiny_checkpoint("mixtral", tmp_path), {"quantization_config": keys})
    matrices = declare_model(spec, spec.part()).named_modules()
    quantized = [n for n, m in matrices if isinstance(m, Matrix) and m.format.scheme.quantized]
    assert [name.rpartition(".op.")[2] for name in quantized] == [
        "experts.gate_up",
        "experts.down",
    ] * 2


def test_a_declaration_within_the_text_config_counts(tmp_path):
    path = save_tiny_checkpoint("qwen3_5", tmp_path) / "config.json"
    values = json.loads(path.read_text())
    values["text_config"]["quantization_config"] = GPTQ
    path.write_text(json.dumps(values))
    assert read_config(tmp_path).quantization.schemes == (int4(128, zero_points=False),)


def test_a_quantisers_own_file_is_pinned(tmp_path):
    folder, _ = save_quantized("llama", tmp_path, "modelopt-fp8")
    assert "hf_quant_config.json" in pin_model(Settings(model=str(folder))).files


_ONLINE = {"config_groups": {"v": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised by bitsandbytes"),
        (GPTQ | {"bits": 8}, "bits is 8"),
        (GPTQ | {"group_size": 24}, "group_size is 24"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"dynamic": {"+:.*down": {"bits": 3}}}, r"dynamic \+:\.\*down: bits is 3"),
        (GPTQ | {"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        (groups(num_bits=8), "group_0 has weights of type int, num_bits 8"),
        (groups(type="float"), "type float, num_bits 4, group_size 128"),
        (groups() | {"format": "int-quantized"}, "format is 'int-quantized'"),
        (groups() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        (groups() | {"transform_config": _ONLINE}, "transform_config.*location is 'input'"),
        (groups() | {"kv_cache_scheme": {"type": "int", "num_bits": 8}}, "kv_cache_scheme.type"),
        (groups() | {"ignore": ["re:mlp("]}, r"'mlp\(' is no regular expression"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size is 32"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_scheme_is_refused_by_its_key(tmp_path, keys, said):
    with pytest.raises(StartupError, match=said):
        declared(tmp_path, keys)


@pytest.mark.parametrize(
    ("keys", "agreeing"),
    [
        (None, {"fp8"}),
        (GPTQ, {"gptq", "moe_wna16"}),
        (GPTQ | {"quant_method": "awq"}, {"awq", "moe_wna16"}),
        (groups(), {"compressed-tensors"}),
        (groups(type="float", group_size=32), {"compressed-tensors", "mxfp4"}),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, {"fp8"}),
        ({"quant_algo": "FP8"}, {"modelopt", "fp8"}),
        ({"quant_algo": "NVFP4"}, {"modelopt", "modelopt_fp4"}),
        ({"quant_method": "mxfp4"}, {"mxfp4"}),
    ],
)
def test_a_flag_agrees_with_the_checkpoint_or_is_refused(tmp_path, keys, agreeing):
    quantization = declared(tmp_path, keys)
    flags = "fp8 awq gptq moe_wna16 compressed-tensors modelopt modelopt_fp4 mxfp4"
    for flag in flags.split():
        if flag in agreeing:
            assert quantization.as_asked(flag).schemes == (quantization.schemes or (BLOCK_FP8,))
        else:
            with pytest.raises(StartupError, match=f"--quantization is {flag}, but the model's"):
                quantization.as_asked(flag)


def rewrite(folder, changes):
    """Apply a function to each named tensor. None removes it."""
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    for name, change in changes.items():
        old = tensors.pop(name, None)
        tensors |= {name: change(old).contiguous()} if change else {}
    save_file(tensors, folder / "model.safetensors")


def halved(x):
    return x[..., : x.shape[-1] // 2]


@pytest.mark.parametrize(
    ("recipe", "suffix", "change", "said"),
    [
        ("ct-int4", "weight_scale", None, "is missing"),
        ("ct-int4", "weight_scale", halved, r"\(320, 2\).*implies \(320, 4\)"),
        ("ct-int4", "weight_packed", halved, r"\(320, 8\).*implies \(320, 16\)"),
        ("ct-int4-asymmetric", "weight_zero_point", None, "is missing"),
        ("ct-nvfp4", "weight_global_scale", None, "is missing"),
        ("ct-nvfp4", "weight_scale", torch.Tensor.float, "the type F32"),
        ("ct-fp8-channel", "weight_scale", None, "is missing"),
        ("modelopt-nvfp4", "weight_scale_2", None, "is missing"),
        ("modelopt-nvfp4", "pre_quant_scale", lambda _: torch.ones(128), "does not use"),
        ("awq", "qzeros", None, "is missing"),
        ("awq", "qweight", lambda x: x.T, r"\(40, 128\).*implies \(128, 40\)"),
        ("gptq", "qzeros", torch.zeros_like, "not symmetric"),
        ("gptq", "qzeros", lambda x: x + 1, "not symmetric"),
        ("gptq", "g_idx", lambda x: x + 1, "other groups than the 4"),
        ("gptq", "bias", lambda _: torch.ones(320), "does not use"),
        ("ct-int4-act-order", "weight_g_idx", None, "is missing"),
        ("gptq-act-order", "g_idx", None, "is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_tensor_is_named_before_any_weight_is_read(tmp_path, recipe, suffix, change, said):
    folder, _ = save_quantized("llama", tmp_path, recipe, mlp_bias=False)
    rewrite(folder, {(name := f"model.layers.1.mlp.up_proj.{suffix}"): change})
    with (
        mock.patch.object(Checkpoint, "run_on") as reading,
        pytest.raises(StartupError, match=said) as error,
    ):
        tiny_engine(folder)
    assert name in str(error.value)
    reading.assert_not_called()


def test_autogptqs_biases_of_zeros_and_static_groups_do_no_harm(tmp_path):
    """With static groups the config says desc_act, and yet the columns are in order."""
    folder, twin = save_quantized("llama", tmp_path, "gptq", mlp_bias=False)
    rewrite(folder, {"model.layers.1.mlp.up_proj.bias": lambda _: torch.zeros(320)})
    keys = {"quantization_config": GPTQ | {"group_size": 32, "desc_act": True}}
    engine, prompts = (
        tiny_engine(folder, enforce_eager=True, hf_overrides=keys),
        random_prompts([9]),
    )
    assert_matches(twin, prompts, generate(engine, prompts, 2))
    names = Counter(name.rpartition(".")[2] for name in engine.rank.runner.model.state_dict())
    assert (names["scales"], names["order"]) == (8, 0)


@pytest.mark.parametrize(("version", "said"), [(2, "gptq"), (1, "gptq_v2")])
def test_symmetric_gptq_may_misstate_its_version(tmp_path, version, said):
    folder, twin = save_quantized("llama", tmp_path, gptq_recipe(version=version))
    keys = {"quantization_config": GPTQ | {"group_size": 32, "checkpoint_format": said}}
    engine = tiny_engine(folder, enforce_eager=True, hf_overrides=keys)
    assert_matches(twin, prompts := random_prompts([9]), generate(engine, prompts, 2))


@pytest.mark.parametrize("recipe", ["ct-int4-asymmetric", "ct-mxfp4", "ct-fp8-channel"])
def test_compressed_tensors_stacks_of_experts(tmp_path, recipe):
    """`experts.gate_up_proj_packed`, `experts.gate_up_proj_scale` and so on."""
    folder, twin = save_quantized("qwen3_moe", tmp_path, recipe)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if ".experts.0.down_proj.weight" in name]:
        root, _, suffix = name.partition("0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{root}{n}.{kind}_proj.weight{suffix}") for n in range(4)])
            for kind in ("gate", "up", "down")
        )
        tensors[f"{root}gate_up_proj{suffix}"] = torch.cat([gate, up], 1)
        tensors[f"{root}down_proj{suffix}"] = down
    save_file(tensors, folder / "model.safetensors")
    engine = tiny_engine(folder, enforce_eager=True)
    assert next(engine.rank.runner.model.each_moe()).experts.gate_up.format.scheme.quantized
    assert_matches(twin, prompts := random_prompts([9]), generate(engine, prompts, 2))


def test_gptq_with_no_zero_points_for_a_gate_of_one_row(tmp_path):
    recipe = gptq_recipe(plain=r"embed_tokens|lm_head|mlp\.gate\.")
    folder, twin = save_quantized(
        "qwen2_moe", tmp_path, recipe, shared_expert_intermediate_size=64, moe_intermediate_size=32
    )
    rewrite(folder, {"model.layers.1.mlp.shared_expert_gate.qzeros": lambda x: x[:, :0]})
    engine = tiny_engine(folder, enforce_eager=True)
    assert_matches(twin, prompts := random_prompts([9]), generate(engine, prompts, 2))


def test_packed_weights_that_nothing_declares_are_refused(tmp_path):
    folder, _ = save_quantized("llama", tmp_path, "awq")
    with pytest.raises(StartupError, match=r"is quantised, with .*\.scales"):
        tiny_engine(folder, hf_overrides={"quantization_config": None})


def test_experts_in_act_order_are_refused(tmp_path):
    folder, _ = save_quantized("qwen3_moe", tmp_path, gptq_recipe(desc_act=True))
    with pytest.raises(StartupError, match=r"experts.*gate_proj.weight is in act-order"):
        tiny_engine(folder)


@pytest.mark.parametrize(
    ("sizes", "left_out", "layout", "said"),
    [
        ({}, [], Layout(tp=2), None),
        ({}, [], Layout(tp=4), "the output of model.layers.0.self_attn at column 64"),
        (
            {},
            ["o_proj"],
            Layout(tp=4),
            "experts.down_proj at column 64.*Pass --enable-expert-par",
        ),
        ({}, ["o_proj"], Layout(tp=4, expert_parallel=True), None),
        (
            {"intermediate_size": 384},
            ["self_attn", "experts"],
            Layout(tp=4),
            "mlp.down_proj at.*320",
        ),
    ],
)
def test_a_layout_that_would_cut_a_group_is_refused(tmp_path, sizes, left_out, layout, said):
    sizes = {"head_dim": 64, "moe_intermediate_size": 256, "intermediate_size": 640} | sizes
    keys = {"quantization_config": GPTQ | {"modules_to_not_convert": left_out}}
    spec = read_config(save_tiny_checkpoint("qwen3_moe", tmp_path, **sizes), keys)
    if said is None:
        spec.check_layout(layout)
        return
    with pytest.raises(StartupError, match=said) as error:
        spec.check_layout(layout)
    assert re.search("groups of 128 INT4 weights", str(error.value))
