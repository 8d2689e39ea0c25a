"""Nemotron 3's MTP head, of transformers' own layers, and saved as NVIDIA publishes it."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.family import randomize


def random_head(model):
    config, hidden = deepcopy(model.config), model.config.hidden_size
    config.layers_block_type = config.mtp_layers_block_type
    head = type(model.model)(config)
    first = head.layers[0]
    first.enorm, first.hnorm = deepcopy(first.norm), deepcopy(first.norm)
    first.eh_proj = torch.nn.Linear(2 * hidden, hidden, bias=False)
    return randomize(head.eval())


def run_head(model, head, hidden, next_ids):
    first, embedded = head.layers[0], F.embedding(next_ids, model.model.embeddings.weight)
    joined = first.eh_proj(torch.cat([first.enorm(embedded), first.hnorm(hidden)], -1))
    return head(inputs_embeds=joined, use_cache=False).last_hidden_state


def save_with_head(model, head, folder):
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in head.state_dict().items():
        name = "mtp." + name.replace("norm_f", "layers.1.final_layernorm")
        if ".experts." in name:
            stem, _, kind = name.rpartition(".")
            tensors |= {f"{stem}.{n}.{kind}.weight": x.clone() for n, x in enumerate(tensor)}
        elif "embeddings" not in name:
            tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    return folder
