"""Adapters that PEFT writes, and PEFT's own logits for them."""

import json
import re
import warnings
from copy import deepcopy

import peft
import torch

from moesaic.core.sequence import SequenceRequest
from tests.support.engines import GREEDY, assert_matches, random_prompts, run_all

LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 6, "max_model_len": 128}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# We absorb the first into other products, and PEFT itself refuses Mamba's.
_LEFT_OUT = re.compile(r"(kv_b|o_a|g_b|f_b)_proj|lm_head|vis|projector|mixer\.out_proj")


def every_layer(model):
    """Return PEFT's targets for all linear layers, routers and experts of the text model."""
    modules = [
        name
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear and not _LEFT_OUT.search(name)
    ]
    parameters = [
        name
        for name, weight in model.named_parameters()
        if (weight.dim() == 3 and ".experts." in name)
        or (
            name.endswith((".gate.weight", ".router.weight"))
            and name.removesuffix(".weight") not in modules
        )
    ]
    return {"target_modules": modules, "target_parameters": parameters or None}


def save_adapter(model, folder, seed=0, spread=0.1, **config):
    """Return PEFT's model with a random adapter. `model` is left as it is, and shares weights."""
    shared = {id(weight): weight for weight in model.parameters()}
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(deepcopy(model, shared), peft.LoraConfig(**config)).eval()
        for name, weight in adapted.named_parameters():
            if ".lora_" in name:
                weight.data.normal_(0, spread)
        adapted.save_pretrained(folder)
    return adapted


def edit_config(folder, **keys):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys, indent=2))
    return path


class Adapters:
    """A base, and adapters that differ in rank and in their layers."""

    def __init__(self, model, root, spread=0.1, few=None):
        everywhere = every_layer(model)
        few = few or {"target_modules": everywhere["target_modules"][1::3]}
        configs = {
            "wide": everywhere | {"r": 16, "lora_alpha": 8},
            "odd": everywhere | {"r": 3, "lora_alpha": 2, "use_rslora": True},
            "few": few | {"r": 5, "lora_alpha": 12},
        }
        self.root, self.models = root, {"": model}
        for seed, (name, config) in enumerate(configs.items()):
            self.models[name] = save_adapter(model, root / name, seed, spread, **config)
        modules = [f"{name}={root / name}" for name in configs]
        self.settings = LIMITS | {"enable_lora": True, "lora_modules": modules}

    def requests(self, lengths=(5, 40, 9, 18, 3, 21), count=5, seed=0, names=None):
        """Each is for the next adapter in turn."""
        names = names or list(self.models)
        return [
            SequenceRequest(f"{seed}-{n}", prompt, count + n, GREEDY, adapter=names[n % len(names)])
            for n, prompt in enumerate(random_prompts(lengths, 256, seed))
        ]

    def check(self, requests, results):
        for request, result in zip(requests, results, strict=True):
            assert len(result.token_ids) == request.max_tokens
            assert_matches(self.models[request.adapter], [request.prompt_ids], [result])

    def run(self, engine, *args, **options):
        requests = self.requests(*args, **options)
        self.check(requests, results := run_all(engine, requests))
        return results
