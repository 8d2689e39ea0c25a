"""Rewrites a checkpoint in each published format, and saves the values that it then stands for.

compressed-tensors does all the rounding, and packs its own formats. AWQ's and GPTQ's words are
packed here, and tests/quant/test_libraries.py compares that with their own libraries.
"""

import json
import re
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.fp8 import PLAIN, load_twin

# Several groups a row, which two ranks cannot always share evenly.
_SIZES = {"hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 2, "spread": 0.05}
_OWN_SIZES = {
    "qwen3_moe": {"head_dim": 64, "moe_intermediate_size": 192, "num_experts": 4},
    "granitemoe": {"intermediate_size": 128, "num_local_experts": 4},
    "mixtral": {"intermediate_size": 128, "num_local_experts": 4},
    "deepseek_v32": {
        "q_lora_rank": 128,
        "kv_lora_rank": 64,
        "v_head_dim": 32,
        "moe_intermediate_size": 128,
        "index_topk": 96,
    },
    "deepseek_v4": {
        "num_hidden_layers": 4,
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "moe_intermediate_size": 128,
        "n_routed_experts": 4,
        "index_topk": 32,
    },
    "qwen3_5_moe": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 4,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 128,
    },
    "nemotron_h_latent": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 96,
        "moe_shared_expert_intermediate_size": 128,
        "moe_latent_size": 64,
    },
}


@dataclass(frozen=True)
class Compressed:
    """One of compressed-tensors' presets. Called, it returns the tensors and their values."""

    preset: str
    changes: tuple = ()  # of the weights' keys
    scale_type: torch.dtype = torch.bfloat16  # of INT4
    act_order: bool = False

    def scheme(self, targets=("Linear",)):
        scheme = preset_name_to_scheme(self.preset, list(targets))
        scheme.weights = scheme.weights.model_copy(update=dict(self.changes))
        scheme.format = infer_module_format(torch.nn.Linear, scheme)
        return scheme

    def parameters(self, weight):
        """Return the scales, the zero points and the global scale, by each group's range."""
        args, (rows, columns) = self.scheme().weights, weight.shape
        if args.strategy == "block":
            padded = F.pad(weight, (0, -columns % 128, 0, -rows % 128))
            groups = (
                padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
            )
        elif args.strategy == "tensor":
            groups = weight.view(1, -1)
        else:
            groups = weight.view(rows, -1, args.group_size or columns)
        whole = generate_gparam(weight.min(), weight.max()) if "NVFP4" in self.preset else None
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), args, whole)
        return scales.to(self.scale_type).float() if args.type == "int" else scales, zeros, whole

    def __call__(self, module, weight):
        if self.act_order:
            (codes, scales, zeros), values, groups = in_act_order(self.codes, module, weight)
            tensors = {"weight_packed": words(codes), "weight_zero_point": words(zeros.T).T}
            return tensors | {"weight_scale": scales, "weight_g_idx": groups}, values
        scheme, (scales, zeros, whole) = self.scheme(), self.parameters(weight)
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        if whole is not None:
            state |= {"weight_global_scale": whole}
        if (inputs := scheme.input_activations) and inputs.dynamic is not True:
            state |= {
                "input_scale" if whole is None else "input_global_scale": torch.tensor([0.05])
            }
        tensors = BaseCompressor.get_value_from_registry(scheme.format.value).compress(
            state, scheme
        )
        if scheme.weights.type == "int":
            tensors["weight_scale"] = scales.to(self.scale_type)
        return tensors, fake_quantize(weight, scales, zeros, scheme.weights, global_scale=whole)

    def codes(self, weight):
        """Return INT4's unsigned codes, scales and unsigned zero points; and their values."""
        args, (scales, zeros, _) = self.scheme().weights, self.parameters(weight)
        codes = quantize(weight, scales, zeros, args, dtype=torch.int8).int() + 8
        parts = codes, scales.to(self.scale_type), zeros.int() + 8
        return parts, fake_quantize(weight, scales, zeros, args)


def int4(group, *, symmetric=True, **options):
    strategy = "group" if group else "channel"
    changes = {"group_size": group, "strategy": strategy, "symmetric": symmetric}
    return Compressed("W4A16", tuple(changes.items()), **options)


def words(codes, order=range(8)):
    """Pack each eight codes of a row into an int32. `order` has the code for each nibble."""
    eights = F.pad(codes, (0, -codes.shape[1] % 8)).unflatten(1, (-1, 8)).long()
    return sum(eights[..., code] << 4 * nibble for nibble, code in enumerate(order)).int()


def in_act_order(quantizer, module, weight):
    """Group the columns in an order that the projections of one input share."""
    seed = zlib.crc32(module.rpartition(".")[0].encode()) + ("o_proj" in module)
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
    (codes, scales, zeros), values = quantizer(weight[:, order])
    back = order.argsort()
    groups = back.int() // (weight.shape[1] // scales.shape[1])
    return (codes[:, back], scales, zeros), values[:, back], groups


def awq(module, weight, group=32):
    (codes, scales, zeros), values = int4(group, symmetric=False, scale_type=torch.half).codes(
        weight
    )
    pack = partial(words, order=(0, 2, 4, 6, 1, 3, 5, 7))
    return {"qweight": pack(codes.T), "scales": scales.T, "qzeros": pack(zeros.T)}, values


def gptq(module, weight, group=32, sym=True, version=1, desc_act=False):
    quantizer = int4(group, symmetric=sym, scale_type=torch.half).codes
    if desc_act:
        (codes, scales, zeros), values, groups = in_act_order(quantizer, module, weight)
    else:
        columns = weight.shape[1]  # its last group may be short
        (codes, scales, zeros), values = quantizer(F.pad(weight, (0, -columns % (group or 1))))
        codes, values = codes[:, :columns], values[:, :columns]
        groups = torch.arange(columns, dtype=torch.int32) // (group or columns)
    zeros = words(zeros.T) - 0x11111111 * (version == 1)
    return {"qweight": words(codes).T, "scales": scales.T, "qzeros": zeros, "g_idx": groups}, values


def one_scale_fp8(module, weight):
    tensors, values = Compressed("FP8")(module, weight)
    return {name: x.squeeze(0) if "scale" in name else x for name, x in tensors.items()}, values


def modelopt_nvfp4(module, weight):
    tensors, values = Compressed("NVFP4A16")(module, weight)
    return {
        "weight": tensors["weight_packed"],
        "weight_scale": tensors["weight_scale"],
        "weight_scale_2": 1 / tensors["weight_global_scale"].squeeze(),
        "input_scale": torch.tensor(0.05),
    }, values


def deepseek_v4(module, weight):
    if ".experts." not in module:
        tensors, values = Compressed("FP8_BLOCK")(module, weight)
        return {"weight": tensors["weight"], "scale": tensors["weight_scale"]}, values
    tensors, values = Compressed("MXFP4A16")(module, weight)
    scales = tensors["weight_scale"].view(torch.float8_e8m0fnu)
    return {"weight": tensors["weight_packed"].view(torch.int8), "scale": scales}, values


@dataclass(frozen=True)
class Recipe:
    """How to write a checkpoint. `declare` takes each module's writer, and returns JSON by file."""

    writers: dict  # by a pattern for modules. The first that matches counts; None leaves them be.
    declare: Callable
    keys: dict = field(default_factory=dict)  # more for config.json


def modules_by(written, wanted):
    return [module for module, writer in written.items() if writer == wanted]


def compressed(writers, plain=PLAIN):
    """The last writer is for `Linear`, and the others' modules are listed."""
    *others, usual = dict.fromkeys(each for each in writers.values() if each)

    def declare(written):
        schemes = [each.scheme(modules_by(written, each)) for each in others] + [usual.scheme()]
        formats = {scheme.format.value for scheme in schemes}
        config = QuantizationConfig(
            config_groups={f"group_{n}": scheme for n, scheme in enumerate(schemes)},
            format=formats.pop() if len(formats) == 1 else "mixed-precision",
            ignore=modules_by(written, None),
            quantization_status="compressed",
        ).model_dump(mode="json")
        if usual.act_order:  # which its later releases no longer write
            config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        return {"config.json": {"quantization_config": config}}

    return Recipe({plain: None} | writers, declare)


def by_method(method, writer, file="config.json", plain=PLAIN, **keys):
    def declare(written):
        if file != "config.json":
            return {file: keys}
        stated = {"quant_method": method, "modules_to_not_convert": modules_by(written, None)}
        return {file: {"quantization_config": stated | keys}}

    return Recipe({plain: None, "": writer}, declare)


def modelopt(writers):
    algorithms = {one_scale_fp8: "FP8", modelopt_nvfp4: "NVFP4"}

    def declare(written):
        # It lists a layer's experts as one module.
        used = {re.sub(r"(?<=experts)\..*", "", m): algorithms[w] for m, w in written.items() if w}
        keys = {"quant_algo": min(used.values()), "kv_cache_quant_algo": None}
        keys["exclude_modules"] = modules_by(written, None)
        if len(set(used.values())) > 1:
            layers = {module: {"quant_algo": each} for module, each in used.items()}
            keys |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": keys}}

    return Recipe(writers, declare)


def awq_recipe(group=32):
    keys = {"bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return by_method("awq", partial(awq, group=group), **keys)


def gptq_recipe(group=32, sym=True, version=1, desc_act=False, **options):
    keys = {"bits": 4, "group_size": group or -1, "sym": sym, "desc_act": desc_act}
    keys |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    writer = partial(gptq, group=group, sym=sym, version=version, desc_act=desc_act)
    return by_method("gptq", writer, **options, **keys)


_NO_EXPERTS = rf"{PLAIN}|\.experts\."
_DEEPSEEK = by_method("fp8", deepseek_v4, weight_block_size=[128, 128])
RECIPES = {
    "ct-fp8-channel": compressed({"": Compressed("FP8_DYNAMIC")}),
    "ct-fp8-tensor": compressed({"": Compressed("FP8")}),
    "ct-fp8-block": compressed({"": Compressed("FP8_BLOCK")}),
    "ct-int4": compressed({"": int4(32)}),
    "ct-int4-asymmetric": compressed({"": int4(64, symmetric=False, scale_type=torch.float32)}),
    "ct-int4-channel": compressed({"": int4(None)}),
    "ct-int4-act-order": compressed({"": int4(32, symmetric=False, act_order=True)}, _NO_EXPERTS),
    "ct-mxfp4": compressed({"": Compressed("MXFP4")}),
    "ct-nvfp4": compressed({"": Compressed("NVFP4")}),
    # The parts of fused matrices differ, and so do the two products of an expert.
    "ct-mixed": compressed(
        {
            r"k_proj|kv_a_proj|in_proj_z": None,
            r"v_proj|(mlp|expert)\.up_proj": Compressed("FP8_BLOCK"),
            r"q_proj|q_a_proj": Compressed("NVFP4A16"),
            r"down_proj": int4(16, symmetric=False),
            "": int4(64),
        }
    ),
    "fp8-tensor": by_method("fp8", one_scale_fp8, activation_scheme="static"),
    "deepseek-mxfp4": Recipe(_DEEPSEEK.writers, _DEEPSEEK.declare, {"expert_dtype": "fp4"}),
    "modelopt-fp8": modelopt({PLAIN: None, "": one_scale_fp8}),
    "modelopt-nvfp4": modelopt({PLAIN: None, "": modelopt_nvfp4}),
    "modelopt-mixed": modelopt(
        {
            "lm_head": modelopt_nvfp4,
            f"{PLAIN}|mtp": None,
            r"attn|mixer\.in_proj": one_scale_fp8,
            "": modelopt_nvfp4,
        }
    ),
    "awq": awq_recipe(),
    "awq-own-file": by_method("awq", awq, "quant_config.json", w_bit=4, q_group_size=32),
    "gptq": gptq_recipe(),
    "gptq-asymmetric": gptq_recipe(sym=False, file="quantize_config.json"),
    "gptq-v2": gptq_recipe(128, sym=False, version=2),
    "gptq-rows": gptq_recipe(None),
    "gptq-act-order": gptq_recipe(desc_act=True, plain=_NO_EXPERTS),
}


def quantize_checkpoint(folder, twin, recipe):
    """Rewrite `folder` by a recipe, and save the values that it then stands for in `twin`."""
    recipe = RECIPES[recipe] if isinstance(recipe, str) else recipe
    if twin:
        shutil.copytree(folder, twin, dirs_exist_ok=True)
    exact, stored, written = load_file(folder / "model.safetensors"), {}, {}

    def writer_of(name):
        return next(each for pattern, each in recipe.writers.items() if re.search(pattern, name))

    def write(name, weight):
        module = name.removesuffix(".weight")
        written[module] = writer = writer_of(name)
        if writer is None:
            stored[name] = weight
            return weight
        # A stack that is a module's weight stays one.
        each = [writer(module, matrix.float()) for matrix in weight.view(-1, *weight.shape[-2:])]
        join = torch.stack if weight.dim() == 3 else lambda parts: parts[0]
        for suffix in each[0][0]:
            stored[f"{module}.{suffix}"] = join([tensors[suffix] for tensors, _ in each])
        return join([values for _, values in each])

    for name, tensor in exact.items():
        root, _, kind = name.rpartition(".")
        if kind in ("gate_up_proj", "down_proj") and writer_of(name):  # tools split these up
            parts = kind.split("_")[:-1]
            for n, expert in enumerate(tensor := tensor.clone()):
                for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                    weight.copy_(write(f"{root}.{n}.{part}_proj.weight", weight.clone()))
            exact[name] = tensor
        elif tensor.dim() >= 2 and kind == "weight":
            values = write(name, tensor)
            exact[name] = values if twin else tensor
        else:
            stored[name] = tensor
    if twin:
        save_file({name: x.contiguous() for name, x in exact.items()}, twin / "model.safetensors")
    save_file({n: x.contiguous() for n, x in stored.items()}, folder / "new.safetensors")
    (folder / "new.safetensors").replace(folder / "model.safetensors")
    files = recipe.declare(written)
    config = json.loads((folder / "config.json").read_text())
    files["config.json"] = config | recipe.keys | files.get("config.json", {})
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return folder


def save_quantized(family, root, recipe, **sizes):
    """Return a tiny checkpoint's folder, and transformers' model of the same values in float32."""
    save_tiny_checkpoint(family, root / "quantized", **_SIZES | _OWN_SIZES.get(family, {}) | sizes)
    return quantize_checkpoint(root / "quantized", root / "twin", recipe), load_twin(root / "twin")
