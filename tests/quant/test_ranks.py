"""Quantised checkpoints under every layout, with drafts, and with random weights."""

import pytest
import torch

from moesaic.bench import floors
from moesaic.bench.workload import Workload
from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.declaration import declare_model
from moesaic.checkpoint.loader import load_weights, randomize_weights
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.layout import Layout
from tests.parallel.test_deepseek_and_fp8 import check_group
from tests.support.engines import assert_matches, generate, random_prompts, tiny_engine
from tests.support.quantizers import compressed, int4, save_quantized
from tests.support.real_shapes import config_folder, dequantized

CPU, ONE_RANK = torch.device("cpu"), Layout()


def load(folder, part, dtype=torch.float32, device=CPU):
    spec, checkpoint = read_config(folder), Checkpoint(folder)
    model = declare_model(spec, part, checkpoint).allocate(device, dtype)
    load_weights(model, checkpoint)
    return model


@pytest.mark.parametrize(
    "recipe",
    [
        *("ct-fp8-channel", "ct-int4-channel", "ct-mixed", "deepseek-mxfp4", "modelopt-mixed"),
        *("awq", "gptq-asymmetric", "gptq-v2"),
    ],
)
def test_each_rank_holds_its_part_of_the_dequantised_weights(tmp_path, recipe, device_type):
    folder, _ = save_quantized("qwen3_moe", tmp_path, recipe, vocab_size=520)
    device = torch.empty(0, device=device_type).device
    spread = Layout(tp=2, dp=2, expert_parallel=True, redundant_experts=4)
    for layout, rank in ((Layout(tp=2), 1), (Layout(dp=3), 1), (spread, 3)):
        part = read_config(folder).part(layout, rank)
        held = dequantized(load(folder, part, device=device)).cpu()
        expected = load(tmp_path / "twin", part)
        torch.testing.assert_close(held.state_dict(), expected.state_dict(), atol=0, rtol=3e-7)


@pytest.mark.parametrize(("odd", "group"), [(int4(16), 16), (None, None)])
def test_all_ranks_hold_their_experts_alike_if_one_expert_differs(tmp_path, odd, group):
    recipe = compressed({r"experts\.3\.down": odd, "": int4(64)})
    folder, _ = save_quantized("qwen3_moe", tmp_path, recipe)
    for rank in range(2):
        part = read_config(folder).part(Layout(dp=2, expert_parallel=True), rank)
        model, expected = load(folder, part), load(tmp_path / "twin", part)
        scheme = next(model.each_moe()).experts.gate_up.format.scheme
        assert getattr(scheme, "group", None) == group
        torch.testing.assert_close(dequantized(model).state_dict(), expected.state_dict())


def test_float16_scales_keep_their_bits_in_a_bfloat16_model(tmp_path):
    folder, _ = save_quantized("llama", tmp_path, "awq")
    model = load(folder, read_config(folder).part(), torch.bfloat16)
    stored = Checkpoint(folder).read("model.layers.0.mlp.down_proj.scales", ())
    assert not torch.equal(stored.bfloat16().half(), stored)
    assert torch.equal([*model.stack][1].op.down.scales, stored)


def test_ranks_with_uneven_shares_of_each_group(tmp_path):
    check_group(*save_quantized("llama", tmp_path, "gptq-act-order"), "tp2", enforce_eager=True)


@pytest.mark.parametrize("recipe", ["modelopt-mixed", pytest.param("awq", marks=pytest.mark.slow)])
def test_experts_move_with_all_their_tensors(tmp_path, recipe):
    balancing = {"enable_eplb": True, "eplb_step_interval": 2, "num_redundant_experts": 4}
    stats = check_group(*save_quantized("deepseek_v32", tmp_path, recipe), "dp2+ep", **balancing)
    assert sum(each.expert_moves for each in stats) > 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp2", "dp2", "tp2xdp2+ep"])
@pytest.mark.parametrize("recipe", ["ct-mixed", "ct-int4-act-order", "modelopt-mixed"])
def test_more_layouts(tmp_path, recipe, layout):
    check_group(*save_quantized("qwen3_5_moe", tmp_path, recipe), layout, language_model_only=True)


@pytest.mark.parametrize("recipe", ["ct-int4", "modelopt-mixed"])
def test_drafts_of_a_quantised_head_and_of_a_plain_one(tmp_path, recipe):
    folder, twin = save_quantized("qwen3_5_moe", tmp_path, recipe)
    engine = tiny_engine(folder, speculative_tokens=2, max_num_seqs=2, max_num_batched_tokens=32)
    prompts = random_prompts([40, 3])
    assert_matches(twin, prompts, generate(engine, prompts, 8))
    experts = [*engine.rank.runner.model.each_moe()][-1].experts
    assert experts.down.format.scheme.quantized == (recipe == "ct-int4")


@pytest.mark.parametrize("recipe", ["ct-mixed", "modelopt-mixed", "deepseek-mxfp4", "gptq-rows"])
def test_random_weights_are_the_plain_ones_rounded(tmp_path, recipe):
    folder, _ = save_quantized("qwen3_moe", tmp_path, recipe)
    models = []
    for spec in map(read_config, (folder, tmp_path / "twin")):
        part = read_config(folder).part(Layout(tp=2), 1)
        models.append(declare_model(spec, part).allocate(CPU, torch.float32))
        randomize_weights(models[-1])
    assert models[0].weight_bytes(4) < models[1].weight_bytes(4) / 2
    for name, weight in dequantized(models[0]).named_parameters():
        exact = models[1].get_parameter(name)
        assert (weight - exact).norm() < 0.15 * exact.norm(), name


def test_the_floor_of_a_mixed_model_counts_the_bytes_that_it_holds():
    spec = read_config(config_folder("qwen3.6-35b-a3b-nvfp4"), language_model_only=True)
    model = declare_model(spec, spec.part())
    held = model.weight_bytes(2) - model.embedding.nbytes
    assert held == pytest.approx(20e9, rel=0.03)
    floor = floors.decode_bytes(spec, Workload(0, 1, 1), 2, spec.moe.routing.experts)
    # It leaves out NVFP4's tensor scales, which are held for each row.
    assert floor == pytest.approx(held, rel=0.01)
