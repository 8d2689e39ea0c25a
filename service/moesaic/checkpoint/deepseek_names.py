"""transformers' names for the tensors of DeepSeek-V4, which is published under shorter ones.

GLM-5.3-Flash names its streams' mixers in the same way.
"""

import re

_LAYER = re.compile(r"((?:layers|mtp)\.\d+\.)(.*)")
_OUTSIDE_LAYERS = {"embed": "embed_tokens", "head": "lm_head"}
_MIXER = re.compile(r"^hc_(attn|ffn|head)_(fn|base|scale)$")
# Within a layer. The longest comes first.
_MODULES = {
    "attn.indexer.compressor.": "self_attn.compressor.indexer.",
    "attn.indexer.weights_proj.": "self_attn.compressor.indexer.scorer.weights_proj.",
    "attn.indexer.": "self_attn.compressor.indexer.",
    "attn.": "self_attn.",
    "attn_norm.": "input_layernorm.",
    "ffn.gate.bias": "mlp.gate.e_score_correction_bias",
    "ffn.": "mlp.",
    "ffn_norm.": "post_attention_layernorm.",
}
_PARTS = {
    "wq_a": "q_a_proj",
    "q_norm": "q_a_norm",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "norm": "kv_norm",
    "wgate": "gate_proj",
    "ape": "position_bias",
    "attn_sink": "sinks",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
}


def transformers_name(name: str) -> str:
    """Rename a tensor whose name has no outer prefix. Other families' names stay as they are."""
    if not (match := _LAYER.fullmatch(name)):
        module, dot, rest = name.partition(".")
        return _MIXER.sub(_mixer, _OUTSIDE_LAYERS.get(module, module) + dot + rest)
    layer, name = match.groups()
    for short, module in _MODULES.items():
        if name.startswith(short):
            parts = name.removeprefix(short).split(".")
            return layer + module + ".".join(_PARTS.get(part, part) for part in parts)
    return layer + _MIXER.sub(_mixer, name)


def _mixer(match: re.Match[str]) -> str:
    return f"hc_head.hc_{match[2]}" if match[1] == "head" else f"{match[1]}_hc.{match[2]}"
