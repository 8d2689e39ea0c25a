"""Real configs with random weights, and transformers on the very same tensors."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers

from moesaic.weights.names import parameter_forms


def config_folder(name):
    default = Path(__file__).parents[3] / "shared" / "model-configs"
    folder = Path(os.environ.get("MODEL_CONFIGS", default)) / name
    if not (folder / "config.json").exists():
        pytest.skip(f"{folder} has no config.json; MODEL_CONFIGS names the folder above it")
    return folder


def transformers_twin(folder, model):
    """Share the weights, so that a model that fills the card fits beside its reference."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        twin = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    stored = {name: each for forms in parameter_forms(model) for name, each in forms[0].items()}
    weights = {name: view for name, (_, [(_, view)]) in stored.items()}
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    twin.load_state_dict(weights, assign=True)
    twin.model.rotary_emb = type(twin.model.rotary_emb)(config).to(model.embedding.device)
    return twin.eval()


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
