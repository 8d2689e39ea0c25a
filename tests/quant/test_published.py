"""Checkpoints in each published format, against transformers on their dequantised weights."""

import copy
import re

import pytest
import torch
from safetensors.torch import load_file

from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.declaration import declare_model
from moesaic.checkpoint.names import stored_tensors
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.checkpoint.stored import Submatrix
from moesaic.layers.linear import Matrix
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import (
    assert_matches,
    assert_no_late_compiles,
    generate,
    random_prompts,
    reference_logits,
    tiny_engine,
)
from tests.support.family import tiny_families
from tests.support.fp8 import PLAIN, QuantizedInputs, load_twin
from tests.support.quantizers import RECIPES, compressed, int4, quantize_checkpoint, save_quantized
from tests.support.real_shapes import has_fp8_inputs
from tests.support.steps import relative_error

LIMITS = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "kv_cache_tokens": 800}
EAGER = LIMITS | {"enforce_eager": True}


def saved(family, root, recipe, device_type):
    """For bfloat16 a token takes every expert, or one near tie would outweigh all the rounding."""
    sizes = {}
    if device_type != "cpu" and family == "deepseek_v32":
        sizes = {"num_experts_per_tok": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
    elif device_type != "cpu" and family != "llama":
        sizes = {"num_experts_per_tok": 4}
    return save_quantized(family, root, recipe, **sizes)


def held_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def check(folder, twin, device_type, **settings):
    on_cpu = device_type == "cpu"
    engine = tiny_engine(folder, device_type, dtype="auto" if on_cpu else "bfloat16", **settings)
    prompts = random_prompts([70, 1, 5])
    results = generate(engine, prompts, 4)
    assert_no_late_compiles(engine)
    model = engine.rank.runner.model
    assert engine.rank.memory.parts["weights"] == held_bytes(model)
    if on_cpu:
        assert_matches(twin, prompts, results)
        return engine

    def logits(model):
        outputs = (result.token_ids for result in results)
        return torch.cat(
            [reference_logits(model, *text) for text in zip(prompts, outputs, strict=True)]
        )

    ours = torch.stack([row for result in results for row in result.logits]).cpu()
    exact, narrow = logits(twin), copy.deepcopy(twin).bfloat16()
    if has_fp8_inputs(model):
        with QuantizedInputs(narrow):
            theirs = logits(narrow)
    else:
        theirs = logits(narrow)
    assert relative_error(ours, exact) <= 2 * relative_error(theirs, exact) < 0.5
    return engine


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_with_dense_layers_and_experts(tmp_path, recipe, device_type):
    folder, twin = saved("qwen3_moe", tmp_path, recipe, device_type)
    model = check(folder, twin, device_type, **EAGER).rank.runner.model
    checkpoint = Checkpoint(folder)
    for name, stored in stored_tensors(model, checkpoint.names).items():
        for _, target in stored.pieces if checkpoint.dtype(name) != "F32" else ():
            assert isinstance(target, Submatrix)
            assert target.matrix.format.scheme.quantized, f"{name} was dequantised"
    # Before the weights are there, as for a plan, the config alone gives the same schemes.
    declared = declare_model(model.spec, model.part)
    for ours, by_config in zip(model.modules(), declared.modules(), strict=True):
        if isinstance(ours, Matrix):
            names = ({scheme.name for scheme in each.format.shares()} for each in (ours, by_config))
            assert next(names) == next(names)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("llama", "ct-mixed"),  # with biases
        ("llama", "gptq-act-order"),
        ("granitemoe", "ct-nvfp4"),  # stacks
        ("granitemoe", "gptq-v2"),
        ("mixtral", "awq"),
        ("deepseek_v32", "ct-mixed"),
        ("deepseek_v32", "gptq-act-order"),
        ("deepseek_v4", "deepseek-mxfp4"),
        ("qwen3_5_moe", "modelopt-mixed"),
        ("nemotron_h_latent", "modelopt-fp8"),
        ("nemotron_h_latent", "modelopt-mixed"),
    ],
)
def test_other_families_in_graphs(tmp_path, family, recipe, device_type):
    engine = check(*saved(family, tmp_path, recipe, device_type), device_type, **LIMITS)
    assert engine.stats().piecewise_steps > 0


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in tiny_families() if "mxfp4" not in name])
def test_every_family_in_four_bits(tmp_path, family):
    """At its usual sizes, so the matrices that groups of 16 do not fit stay as they are."""
    # transformers cannot tell whether a square stack is stored transposed.
    sizes = {"moe_intermediate_size": 48} if family == "qwen3_vl_moe" else {}
    folder = save_tiny_checkpoint(family, tmp_path / "quantized", spread=0.1, **sizes)
    stored = load_file(folder / "model.safetensors")
    odd = [re.escape(name) for name, x in stored.items() if x.dim() > 1 and x.shape[-1] % 16]
    moe = read_config(folder).moe  # the writer cannot split a stack that is stored transposed
    if moe and (moe.names.transposed or any("experts" in name for name in odd)):
        odd.append(r"experts\.")
    plain = "|".join([PLAIN, "embed|vision", *odd])
    quantize_checkpoint(folder, tmp_path / "twin", compressed({"": int4(16)}, plain))
    engine = check(folder, load_twin(tmp_path / "twin"), "cpu", language_model_only=True, **EAGER)
    assert any(weight.dtype == torch.int32 for weight in engine.rank.runner.model.parameters())
