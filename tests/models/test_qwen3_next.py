"""Qwen3-Next's fused projections, whose rows are stored by key head."""

import pytest
import torch

from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.loader import load_weights
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.layout import Layout
from moesaic.layers.decoder import Decoder
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import assert_matches, generate, random_prompts, tiny_engine
from tests.support.fp8 import save_fp8_checkpoint
from tests.support.quantizers import save_quantized


@pytest.mark.parametrize("tp", [2, 4])
def test_each_rank_holds_its_heads_even_if_it_shares_a_key_head(tmp_path, tp):
    spec = read_config(save_tiny_checkpoint("qwen3_next", tmp_path))
    theirs, identity = tiny_model("qwen3_next").model.layers[0].linear_attn, torch.eye(64)[None]
    projected = theirs.in_proj_qkvz(identity), theirs.in_proj_ba(identity)
    parts = theirs.fix_query_key_value_ordering(*projected)  # each is [1, inputs, heads, …]
    for rank in range(tp):
        model = Decoder(spec, spec.part(Layout(tp=tp), rank))
        load_weights(model.allocate(torch.device("cpu"), torch.float32), Checkpoint(tmp_path))
        shares = [x[0].chunk(tp, 1) for x in parts]
        expected = torch.cat([each[rank * len(each) // tp].flatten(1) for each in shares], 1).T
        assert torch.equal(next(iter(model.stack)).op.projection.weight, expected)


@pytest.mark.parametrize("head", [16, 128], ids=["within blocks", "as published"])
def test_an_fp8_checkpoint_gives_transformers_logits(tmp_path, head):
    sizes = {"linear_key_head_dim": head, "linear_value_head_dim": head, "hidden_size": 256}
    folder, twin = save_fp8_checkpoint("qwen3_next", tmp_path, sizes | {"spread": 0.04})
    engine = tiny_engine(folder, enforce_eager=True, speculative_tokens=2)
    delta_net = next(iter(engine.rank.runner.model.stack)).op
    assert (delta_net.projection.weight.itemsize, delta_net.gates.weight.itemsize) == (1, 4)
    prompts = random_prompts([40, 3])
    assert_matches(twin, prompts, generate(engine, prompts, 6))


@pytest.mark.parametrize("recipe", ["ct-int4", "ct-fp8-channel", "awq", "modelopt-nvfp4"])
def test_so_does_one_in_another_format(tmp_path, recipe):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "num_experts": 4}
    layers = {"layer_types": ["linear_attention", "full_attention"]}
    folder, twin = save_quantized("qwen3_next", tmp_path, recipe, **sizes, **layers)
    prompts = random_prompts([40, 3])
    assert_matches(twin, prompts, generate(tiny_engine(folder, enforce_eager=True), prompts, 3))
