"""DeepSeek-V4's MTP head, from its published design, and the whole model under DeepSeek's names.

transformers has no such head. It lends the block, which is a layer with only a window.
"""

import re
from copy import deepcopy

import torch
from safetensors.torch import save_file
from torch import nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

from tests.support.family import randomize

# From transformers' names to the published ones, in this order.
_RENAMED = {
    r"^embed_tokens": "embed",
    r"^lm_head": "head",
    r"hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"compressor\.indexer\.(q_b_proj|scorer)": r"indexer.\1",
    r"compressor\.indexer": "indexer.compressor",
    r"scorer\.": "",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    r"\b(q|o)_(a|b)_proj": r"w\1_\2",
    "kv_proj": "wkv",
    "q_a_norm": "q_norm",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "self_attn": "attn",
    "mlp": "ffn",
    "e_score_correction_bias": "bias",
    r"experts\.gate_proj": "experts.w1",
    r"experts\.down_proj\.weight": "experts.w2.weight",
    r"experts\.up_proj": "experts.w3",
}


class Head(nn.Module):
    def __init__(self, config):
        super().__init__()
        config = deepcopy(config)
        config.num_hidden_layers, size = 1, config.hidden_size
        config.layer_types, config.mlp_layer_types = ["sliding_attention"], ["moe"]
        self.body = v4.DeepseekV4Model(config)
        self.enorm, self.hnorm = (nn.RMSNorm(size, config.rms_norm_eps) for _ in range(2))
        self.e_proj, self.h_proj = (nn.Linear(size, size, bias=False) for _ in range(2))


def random_head(model, spread=0.2):
    return randomize(Head(model.config).eval(), spread=spread)


def streams_of(body, token_ids, start=None):
    """Return the streams after the last layer. `start` replaces those before the first."""
    kept, layers = [], body.layers
    with (
        layers[0].register_forward_pre_hook(lambda _, args: args if start is None else (start,)),
        layers[-1].register_forward_hook(lambda _, __, streams: kept.append(streams)),
    ):
        body(token_ids, use_cache=False)
    return kept[0]


def run_head(model, head, streams, next_ids):
    """Map [batch, pairs, 4, hidden] and each one's next token to the head's own streams."""
    token = head.e_proj(head.enorm(model.model.embed_tokens(next_ids)))
    return streams_of(head.body, next_ids, head.h_proj(head.hnorm(streams)) + token[:, :, None])


def published_tensors(model, head):
    tensors = {name.removeprefix("model."): x for name, x in model.state_dict().items()}
    for name, tensor in head.state_dict().items():
        if "embed_tokens" not in name:
            tensors["mtp.0." + name.removeprefix("body.").removeprefix("layers.0.")] = tensor
    published = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        experts, _, stack = name.rpartition(".")
        if stack in ("gate_up_proj", "down_proj"):
            kinds = ("w2",) if stack == "down_proj" else ("w1", "w3")
            for kind, each in zip(kinds, tensor.chunk(len(kinds), 1), strict=True):
                published |= {f"{experts}.{n}.{kind}.weight": x for n, x in enumerate(each)}
        else:
            published[name] = tensor
    return {name: x.clone(memory_format=torch.contiguous_format) for name, x in published.items()}


def save_with_head(model, head, folder):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_file(published_tensors(model, head), folder / "model.safetensors")
    return folder
