"""How far an engine's logits lie from transformers' in float32, beside transformers' own."""

import json
from contextlib import nullcontext

import torch

from tests.support.engines import reference_logits
from tests.support.fp8 import QuantizedInputs
from tests.support.real_shapes import config_folder, in_float32
from tests.support.steps import relative_error


def write_whole(family, published, folder):
    if published.keys is None:
        return config_folder(published.name)
    family.config(dict(published.keys)).save_pretrained(folder)
    return folder


def write_cut(family, published, folder):
    """Write a real config with only some of its layers, and with its other changes."""
    config = json.loads((write_whole(family, published, folder) / "config.json").read_text())
    text = config.get("text_config", config)
    if published.layers:
        count = text["num_hidden_layers"]
        for key, value in text.items():
            if isinstance(value, list) and len(value) == count:
                text[key] = [value[n] for n in published.layers]
        text["num_hidden_layers"] = len(published.layers)
    for key, value in published.changes.items():
        for place in (config, text):
            place.pop(key, None)
        if value is not None:
            text[key] = value
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def errors_against_float32(twin, prompts, results, *, fp8_inputs):
    """Return ours, and that of transformers in bfloat16, whose inputs may be rounded to FP8."""

    def transformers_logits():
        pairs = zip(prompts, results, strict=True)
        return torch.cat([reference_logits(twin, ids, out.token_ids) for ids, out in pairs])

    with QuantizedInputs(twin) if fp8_inputs else nullcontext():
        theirs = transformers_logits()
    with in_float32(twin):
        exact = transformers_logits()
    ours = torch.stack([row for result in results for row in result.logits])
    return relative_error(ours, exact), relative_error(theirs, exact)
