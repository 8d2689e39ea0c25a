"""Real configs with random weights, and transformers on the very same tensors."""

import gc
import json
import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from moesaic.core.settings import Settings
from moesaic.engine.engine import Engine
from moesaic.weights.names import parameter_forms
from tests.support.toy_tokenizer import save_toy_tokenizer
from tests.support.vision import IMAGE, SPECIALS, TEMPLATE


def shared_file(name):
    default = Path(__file__).parents[3] / "shared" / "model-configs"
    path = Path(os.environ.get("MODEL_CONFIGS", default)) / name
    if not path.exists():
        pytest.skip(f"{path} is absent; MODEL_CONFIGS names the folder that holds {name}")
    return path


def config_folder(name):
    return shared_file(f"{name}/config.json").parent


@contextmanager
def loaded(folder, **settings):
    """pytest holds on to what a fixture yields, so the card is freed through a holder."""
    holder = SimpleNamespace(folder=folder)
    holder.engine = Engine.load(Settings(model=str(folder), load_format="dummy", **settings))
    try:
        yield holder
    finally:
        del holder.engine
        gc.collect()
        torch.cuda.empty_cache()


def vision_folder(name, folder):
    """Give a real config the toy tokenizer, and the image processor that the family publishes."""
    config = json.loads((config_folder(name) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"image_token_id": IMAGE}))
    settings = {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}
    if name.startswith("qwen3.5"):
        settings = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16}
        settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return save_toy_tokenizer(folder, SPECIALS, chat_template=TEMPLATE)


def vision_twin(folder, model):
    """A copy of a Qwen model with its tower."""
    config, like = transformers.AutoConfig.from_pretrained(folder), model.embedding
    with like.device:
        twin = transformers.AutoModelForImageTextToText.from_config(config, dtype=like.dtype)
    twin.load_state_dict(_weights_for(twin, model, "model.language_model"))
    return twin.eval()


def transformers_twin(folder, model):
    """Share the weights, so that a model that fills the card fits beside its reference."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config = config.get_text_config()
    with torch.device("meta"):
        twin = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    twin.load_state_dict(_weights_for(twin, model, "model"), assign=True)
    twin.model.rotary_emb = type(twin.model.rotary_emb)(config).to(model.embedding.device)
    return twin.eval()


def _weights_for(twin, model, root):
    forms = parameter_forms(model, root)
    stored = {name: each for first, *_ in forms for name, each in first.items()}
    stored.setdefault("lm_head.weight", stored[f"{root}.embed_tokens.weight"])
    return {name: _as_stored(stored[name], model.embedding.dtype) for name in twin.state_dict()}


def _as_stored(stored, dtype):
    [(_, first), *others] = stored.pieces
    if others:
        first = first.new_empty(stored.shape)
        for index, piece in stored.pieces:
            first[index] = piece
    return first - stored.offset if stored.offset else first.to(dtype)


@contextmanager
def in_float32(model):
    """Widen each module's weights only while it runs."""
    narrow = {}

    def widen(module, _args):
        for name, weight in module.named_parameters(recurse=False):
            narrow[module, name] = weight
            setattr(module, name, torch.nn.Parameter(weight.float()))

    def restore(module, _args, _output):
        for name, _ in module.named_parameters(recurse=False):
            setattr(module, name, narrow.pop((module, name)))

    hooks = [module.register_forward_pre_hook(widen) for module in model.modules()]
    hooks += [module.register_forward_hook(restore) for module in model.modules()]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
