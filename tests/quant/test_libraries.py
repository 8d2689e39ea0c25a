"""Checkpoints that the formats' own libraries write from start to end.

Only compressed-tensors is a test dependency. The others' tests skip unless they are installed.
"""

import copy

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file

from tests.support import quantizers
from tests.support.checkpoints import tiny_model
from tests.support.engines import assert_matches, generate, random_prompts, tiny_engine
from tests.support.fp8 import load_twin
from tests.support.toy_tokenizer import save_toy_tokenizer

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "spread": 0.05}
EXPERTS = {
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_hidden_layers": 2,
    "mlp_only_layers": [],
}


def check(folder, twin):
    engine, prompts = tiny_engine(folder, enforce_eager=True), random_prompts([30, 2])
    assert_matches(twin, prompts, generate(engine, prompts, 3))
    held = sum(weight.nbytes for weight in engine.rank.runner.model.stack.parameters())
    assert held < 0.3 * sum(weight.nbytes for weight in twin.model.layers.parameters())


def put(twin, module, values):
    """Give transformers' model a module's weight. It holds experts in stacks."""
    root, _, expert = module.partition(".experts.")
    if not expert:
        twin.get_submodule(module).weight.data.copy_(values)
        return
    number, projection = expert.split(".")
    experts = twin.get_submodule(f"{root}.experts")
    gate, up = experts.gate_up_proj.data[int(number)].chunk(2)
    down = experts.down_proj.data[int(number)]
    {"gate_proj": gate, "up_proj": up, "down_proj": down}[projection].copy_(values)


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16"])
def test_compressed_tensors(tmp_path, preset):
    model, writer = tiny_model("llama", **SIZES), quantizers.Compressed(preset)
    twin = copy.deepcopy(model)
    config = QuantizationConfig(config_groups={"group_0": writer.scheme()}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            found = writer.parameters(module.weight.data)
            for kind, value in zip(("scale", "zero_point", "global_scale"), found, strict=True):
                if hasattr(module, f"weight_{kind}"):
                    getattr(module, f"weight_{kind}").data = value
            put(twin, name, writer(name, module.weight.data)[1])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    check(tmp_path, twin)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    "recipe",
    [
        "FP8_DEFAULT_CFG",
        "FP8_PER_CHANNEL_PER_TOKEN_CFG",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
        "NVFP4_DEFAULT_CFG",
        "MXFP4_DEFAULT_CFG",
    ],
)
def test_modelopt(tmp_path, family, recipe):
    mtq = pytest.importorskip("modelopt.torch.quantization", reason="needs nvidia-modelopt")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    model = tiny_model(family, **SIZES | (EXPERTS if "moe" in family else {}))
    model.config.architectures = [type(model).__name__]
    twin, ids = copy.deepcopy(model), torch.tensor(random_prompts([64] * 4))
    export_hf_checkpoint(
        mtq.quantize(model, getattr(mtq, recipe), lambda m: m(ids)), export_dir=tmp_path
    )
    stored = load_file(tmp_path / "model.safetensors")
    for module in (
        name.removesuffix(".weight_scale") for name in stored if name.endswith("weight_scale")
    ):
        codes, scales = stored[f"{module}.weight"], stored[f"{module}.weight_scale"]
        shape = torch.Size((len(codes), 2 * codes.shape[1]))
        if "NVFP4" in recipe:
            second = {"double_scale": stored[f"{module}.weight_scale_2"], "block_sizes": {-1: 16}}
            values = NVFP4QTensor(shape, torch.float32, codes).dequantize(scale=scales, **second)
        elif "MXFP4" in recipe:
            packed = MXFP4QTensor(shape, torch.float32, codes)
            values = packed.dequantize(scale=scales.view(-1, 1), block_sizes={-1: 32})
        elif "BLOCK" in recipe:
            blocks = codes.float().view(len(codes) // 128, 128, -1, 128)
            values = (blocks * scales).view(codes.shape)
        else:
            values = codes.float() * scales.view(-1, 1)
        put(twin, module, values)
    check(tmp_path, twin)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"desc_act": True, "sym": False}),
        ("llama", {"desc_act": False, "sym": False, "format": "gptq_v2", "group_size": -1}),
        ("qwen3_moe", {"desc_act": False}),
    ],
)
def test_gptqmodel(tmp_path, monkeypatch, family, keys):
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # it fails with the 1 of a small machine
    gptqmodel = pytest.importorskip("gptqmodel", reason="needs gptqmodel")
    monkeypatch.chdir(tmp_path)  # it writes logs
    plain = tiny_model(family, **SIZES | (EXPERTS if "moe" in family else {}))
    plain.half().save_pretrained(tmp_path / "plain")
    twin = load_twin(tmp_path / "plain")
    save_toy_tokenizer(tmp_path / "plain")
    config = gptqmodel.QuantizeConfig(
        **{"group_size": 32} | keys, act_group_aware=False, device="cpu"
    )
    model = gptqmodel.GPTQModel.load(str(tmp_path / "plain"), config, dtype=torch.half)
    texts = [{"input_ids": ids, "attention_mask": [1] * 128} for ids in random_prompts([128] * 8)]
    model.quantize(texts, backend=gptqmodel.BACKEND.TORCH)
    model.save(folder := str(tmp_path / "quantized"))
    loaded = gptqmodel.GPTQModel.load(
        folder, device="cpu", backend=gptqmodel.BACKEND.TORCH, dtype=torch.half
    )
    for name, module in loaded.model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            put(twin, name, module.dequantize_weight().T)
    for path in (tmp_path / "quantized").glob("tokenizer*"):  # it has fewer tokens than the model
        path.unlink()
    check(folder, twin)


@pytest.mark.slow
def test_autoawq_packs_as_our_writer_does():
    gemm = pytest.importorskip("awq.modules.linear.gemm", reason="needs autoawq")
    linear = torch.nn.Linear(128, 64, bias=False).requires_grad_(False)
    tensors, values = quantizers.awq("", linear.weight)
    writer = quantizers.int4(32, symmetric=False, scale_type=torch.half)
    (_, scales, zeros), _ = writer.codes(linear.weight)
    linear.weight.copy_(values)
    theirs = gemm.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
    torch.testing.assert_close(dict(theirs.state_dict()), tensors, atol=0, rtol=0)
