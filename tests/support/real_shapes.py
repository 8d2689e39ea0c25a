"""Real configs with random weights, and transformers on the very same tensors."""

import gc
import json
import os
import re
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.hub import locate_model
from moesaic.checkpoint.names import parameter_forms
from moesaic.checkpoint.stored import Submatrix
from moesaic.core.settings import Settings
from moesaic.engine.engine import Engine
from moesaic.kernels.reference.four_bit import from_four_bit
from moesaic.kernels.reference.fp8 import from_fp8
from moesaic.layers.decoder import Decoder
from moesaic.layers.linear import Matrix
from moesaic.quant.four_bit import FourBit
from moesaic.quant.mixed import Mixed
from tests.support import gemma_images
from tests.support.engines import drafts_only_if_named
from tests.support.family import text_model
from tests.support.toy_tokenizer import save_toy_tokenizer
from tests.support.vision import GEMMAS, IMAGE, SPECIALS, TEMPLATE

# A host with no network names a folder that holds the model's JSON files.
GRANITE = os.environ.get("GRANITE_FILES", "ibm-granite/granite-3.1-1b-a400m-instruct")
_FLOAT32 = r"(correction|position)_bias$|_hc\.|hc_head"


def shared_file(name):
    default = Path(__file__).parents[3] / "shared" / "model-configs"
    for folder in (
        os.environ.get("MODEL_CONFIGS", default),
        Path(__file__).parents[2] / ".tools/data",
    ):
        if (path := Path(folder, name)).exists():
            return path
    pytest.skip(f"{name} is neither in the folder that MODEL_CONFIGS names, nor from `make tools`")


def config_folder(name):
    return shared_file(f"{name}/config.json").parent


def cut_down(name, folder, **changes):
    """Write a real config with some keys changed, and without those that are None."""
    config = json.loads((config_folder(name) / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if changes.get(key, True) is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


@contextmanager
def loaded(folder, **settings):
    """pytest holds on to what a fixture yields, so the card is freed through a holder."""
    holder = SimpleNamespace(folder=folder)
    settings = {"kv_offloading_size": 0} | drafts_only_if_named(settings)
    holder.engine = Engine.load(Settings(model=str(folder), load_format="dummy", **settings))
    try:
        yield holder
    finally:
        del holder.engine
        gc.collect()
        torch.cuda.empty_cache()


def with_a_real_tokenizer(config, folder, whole_vocabulary=False):
    """Granite's. With `whole_vocabulary`, made-up words stand for the model's further tokens."""
    source = locate_model(Settings(model=GRANITE), with_weights=False)
    shutil.copyfile(config / "config.json", folder / "config.json")
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    if whole_vocabulary:
        words = tokenizer["model"]["vocab"]
        words |= {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
        words |= {f"word{n}": n for n in range(len(words), read_config(config).vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def vision_folder(name, folder):
    """Give a real config the toy tokenizer, and the image processor that the family publishes."""
    config = json.loads((config_folder(name) / "config.json").read_text())
    if (kind := config["model_type"]) in GEMMAS:
        return gemma_images.save_real_shape(kind, config, folder, TEMPLATE)
    if kind == "qwen3_vl_moe":  # three layers get the tower's features, and all would not fit twice
        config["text_config"]["num_hidden_layers"] = 4
    (folder / "config.json").write_text(json.dumps(config | {"image_token_id": IMAGE}))
    settings = {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}
    if name.startswith("qwen3"):
        settings = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16}
        settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return save_toy_tokenizer(folder, SPECIALS, chat_template=TEMPLATE)


def vision_twin(folder, model):
    """A copy of a model with its tower."""
    config, like = transformers.AutoConfig.from_pretrained(folder), model.embedding
    with like.device:
        twin = transformers.AutoModelForImageTextToText.from_config(config, dtype=like.dtype)
    twin.load_state_dict(_weights_for(twin, model, "model.language_model"))
    return twin.eval()


def transformers_twin(folder, model, empty_twin=text_model, *, packed_experts=False):
    """Share the weights, so that a model that fills the card fits beside its reference.

    With `packed_experts`, each routed expert is dequantised only while it runs.
    """
    twin = empty_twin(folder)
    theirs = [each for name, each in twin.named_modules() if name.endswith("mlp.experts")]
    for experts in theirs if packed_experts else ():
        del experts.gate_up_proj, experts.down_proj
    plain = dequantized(model, with_experts=not packed_experts)
    twin.load_state_dict(_weights_for(twin, plain, "model"), assign=True)
    for experts, moe in zip(theirs if packed_experts else (), model.each_moe(), strict=False):
        stacks = (
            _Packed(each, model.embedding.dtype) for each in (moe.experts.gate_up, moe.experts.down)
        )
        experts.gate_up_proj, experts.down_proj = stacks
    for owner in list(twin.model.modules()):
        if rotary := getattr(owner, "rotary_emb", None):
            owner.rotary_emb = type(rotary)(twin.config).to(model.embedding.device)
    return twin.eval()


@dataclass
class _Packed:
    """A stack of experts in its own format."""

    matrix: Matrix
    dtype: torch.dtype

    def __getitem__(self, index):
        params = {name: each[int(index)] for name, each in self.matrix.params.items()}
        out = index.new_empty(self.matrix.shape[1:], dtype=self.dtype)
        _dequantize(out, self.matrix.format, params)
        return out


def _weights_for(twin, model, root):
    forms = parameter_forms(model, root)
    stored = {name: each for group in forms for name, each in next(iter(group)).items()}
    stored.setdefault("lm_head.weight", stored[f"{root}.{model.spec.embedding_name}.weight"])
    types = dict.fromkeys(twin.state_dict(), model.embedding.dtype)
    types |= {name: torch.float32 for name in types if re.search(_FLOAT32, name)}
    types |= {name: torch.int64 for name in types if name.endswith("tid2eid")}
    weights = {name: _as_stored(stored[name], dtype) for name, dtype in types.items()}
    return weights | {name: weights[name].mT for name in transposed_in(twin, stored)}


def transposed_in(twin, stored):
    """Name the stacks that transformers holds as [expert, input, output], as some are published."""
    shapes = {name: each.shape for name, each in twin.state_dict().items()}
    stacks = [name for name, each in stored.items() if each.transposed]
    return stacks if any(shapes[name] != stored[name].shape for name in stacks) else []


def held_in(target):
    """Return the elements that a piece fills, without their scales."""
    return target.view(target.matrix.weight) if isinstance(target, Submatrix) else target


def _as_stored(stored, dtype):
    [(_, first), *others] = pieces = [(index, held_in(target)) for index, target in stored.pieces]
    if others:
        first = first.new_empty(stored.shape)
        for index, piece in pieces:
            first[index] = piece
    if stored.interleaved:
        first = first.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return first - stored.offset if stored.offset else first.to(dtype)


def has_fp8_inputs(model):
    return any(scheme.input_bits for scheme in model.spec.quantization.schemes)


def dequantized(model, *, with_experts=True):
    """Return the model with plain weights, in a copy if it is quantised."""
    if not model.spec.quantization.quantized:
        return model
    plain = Decoder(model.spec, model.part)
    for experts in () if with_experts else (moe.experts for moe in plain.each_moe()):
        del experts.gate_up.weight, experts.down.weight
    plain.allocate(model.embedding.device, model.embedding.dtype)
    for name, target in plain.named_parameters():
        owner, _, kind = name.rpartition(".")
        if isinstance(matrix := model.get_submodule(owner), Matrix) and kind == "weight":
            _dequantize(target, matrix.format, matrix.params)
        else:
            target.copy_(model.get_parameter(name))
    return plain


def _dequantize(out, format, params):
    if isinstance(format, Mixed):
        for rows, each, own in format.parts(params):
            _dequantize(out[rows], each, own)
    elif not format.scheme.quantized:
        out.copy_(params["weight"])
    elif out.dim() == 3:  # all of a stack in float32 would not fit
        for n, one in enumerate(out):
            _dequantize(one, format, {name: each[n] for name, each in params.items()})
    else:
        out.copy_(
            (from_four_bit if isinstance(format, FourBit) else from_fp8)(format.matrix(params))
        )


class _OneAtATime:
    """All of a layer's experts in float32 would not fit."""

    def __init__(self, experts):
        self._experts = experts

    def __getitem__(self, index):
        return self._experts[index].float()


@contextmanager
def in_float32(model):
    """Widen each module's weights only while it runs."""
    narrow = {}

    def widen(module, _args):
        narrow[module] = dict(module.named_parameters(recurse=False))
        for name, weight in narrow[module].items():
            stacked = name in ("gate_up_proj", "up_proj", "down_proj")
            module._parameters[name] = _OneAtATime(weight) if stacked else weight.float()

    def restore(module, _args, _output):
        module._parameters.update(narrow.pop(module))

    for name, module in model.named_modules():
        if name.endswith(
            "indexer.weights_proj"
        ):  # its caller rounds the input to this weight's type
            module.weight = torch.nn.Parameter(module.weight.float())
    # Nemotron rounds to these modules' type before it calls them, so they are wide throughout.
    always = [each for name, each in model.named_modules() if name.endswith((".norm", ".conv1d"))]
    others = [module for module in model.modules() if module not in always]
    for module in always:
        widen(module, ())
    packed = [x for module in others for x in vars(module).values() if isinstance(x, _Packed)]
    for each in packed:
        each.dtype, narrow_type = torch.float32, each.dtype
    hooks = [module.register_forward_pre_hook(widen) for module in others]
    hooks += [module.register_forward_hook(restore) for module in others]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for each in packed:
            each.dtype = narrow_type
        for module in always:
            restore(module, (), None)
