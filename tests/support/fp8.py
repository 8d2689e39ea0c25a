"""FP8 checkpoints in the published layout, quantised and dequantised by transformers' own code."""

import json
import re
import shutil
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support.checkpoints import save_tiny_checkpoint

# What DeepSeek and Qwen leave in 16 bits.
PLAIN = (
    r"embed_tokens|lm_head|visual|vision_model|connector|gate\.weight|router|in_proj_[ab]|conv1d|mtp\.fc"
    r"|eh_proj|weights_proj|shared_head|backbone\.embeddings|^(embed|head)\.|compressor\.(indexer\.)?(w|kv_|gate_)"
)
# Sizes with several blocks, most of them with a part of one at the end.
_COMMON = {"hidden_size": 256, "intermediate_size": 320, "num_hidden_layers": 2, "spread": 0.04}
WIDE = {
    "llama": _COMMON,
    "qwen3_moe": _COMMON | {"head_dim": 64, "moe_intermediate_size": 192},
    "deepseek_v32": _COMMON
    | {
        "q_lora_rank": 144,
        "kv_lora_rank": 136,
        "v_head_dim": 64,
        "moe_intermediate_size": 160,
        "index_topk": 68,
    },
    "qwen3_5_moe": _COMMON
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_value_head_dim": 64,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 256,
    },
    "nemotron_h_latent": _COMMON
    | {"mamba_head_dim": 64, "moe_intermediate_size": 192, "moe_latent_size": 128},
}


def save_fp8_checkpoint(family, root, sizes=(), **options):
    """Return the folder, and transformers' model of the same values in float32."""
    save_tiny_checkpoint(family, root / "fp8", **WIDE.get(family, {}) | dict(sizes))
    return quantize_checkpoint(root / "fp8", root / "twin", **options), load_twin(root / "twin")


def quantize_checkpoint(folder, twin, plain=PLAIN, scale_fmt="float", **config):
    """Rewrite `folder` in FP8, and save the values that it then stands for in `twin`."""
    shutil.copytree(folder, twin, dirs_exist_ok=True)
    settings = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=settings)
    exact, stored = load_file(folder / "model.safetensors"), {}
    for name, tensor in exact.items():
        if tensor.dim() < 2 or re.search(plain, name):
            stored[name] = tensor
            continue
        rows, columns = tensor.shape[-2:]
        padded = F.pad(tensor, (0, -columns % 128, 0, -rows % 128))  # it takes only whole blocks
        converted = Fp8Quantize(quantizer).convert({name: padded})
        values, scales = converted.values()
        stored |= converted | {name: values[..., :rows, :columns].contiguous()}
        restored = Fp8Dequantize(quantizer)._dequantize_one(values, scales, torch.float32)
        exact[name] = restored[..., :rows, :columns].contiguous()
    save_file(stored, folder / "model.safetensors")
    save_file(exact, twin / "model.safetensors")
    published = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    published |= {"weight_block_size": [128, 128]} | config
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | {"quantization_config": published}))
    return folder


def load_twin(twin):
    with_images = "vision_config" in (twin / "config.json").read_text()
    kind = "AutoModelForImageTextToText" if with_images else "AutoModelForCausalLM"
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return getattr(transformers, kind).from_pretrained(twin, **options).eval()


class QuantizedInputs(TorchFunctionMode):
    """Makes transformers round the inputs of a model's FP8 matrices, as FP8 kernels do."""

    def __init__(self, model):
        super().__init__()
        plain = rf"{PLAIN}|kv_b_proj|_hc\.|hc_head|{getattr(model, 'exact_weights', PLAIN)}"
        weights = (
            weight for name, weight in model.named_parameters() if not re.search(plain, name)
        )
        self._storages = {weight.untyped_storage().data_ptr() for weight in weights}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and args[1].untyped_storage().data_ptr() in self._storages:
            x, width = args[0], args[0].shape[-1]
            blocks = F.pad(x.float(), (0, -width % 128)).unflatten(-1, (-1, 128))
            scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 448
            rounded = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
            args = (rounded.flatten(-2)[..., :width].to(x.dtype), *args[1:])
        return func(*args, **kwargs or {})
