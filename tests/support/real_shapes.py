"""Real configs with random weights, and transformers on the very same tensors."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers

from moesaic.weights.names import parameter_forms


def shared_file(name):
    default = Path(__file__).parents[3] / "shared" / "model-configs"
    path = Path(os.environ.get("MODEL_CONFIGS", default)) / name
    if not path.exists():
        pytest.skip(f"{path} is absent; MODEL_CONFIGS names the folder that holds {name}")
    return path


def config_folder(name):
    return shared_file(f"{name}/config.json").parent


def transformers_twin(folder, model):
    """Share the weights, so that a model that fills the card fits beside its reference."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config = config.get_text_config()
    with torch.device("meta"):
        twin = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    stored = {name: each for forms in parameter_forms(model) for name, each in forms[0].items()}
    weights = {name: _as_stored(each, model.embedding.dtype) for name, each in stored.items()}
    weights = {name: weight for name, weight in weights.items() if not name.startswith("mtp.")}
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    twin.load_state_dict(weights, assign=True)
    twin.model.rotary_emb = type(twin.model.rotary_emb)(config).to(model.embedding.device)
    return twin.eval()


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
