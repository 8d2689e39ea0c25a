"""DeepSeek-V4's tensor names: those that it is published under, and transformers' longer ones.

GLM-5.3-Flash names its streams' mixers in the same way.
"""

import re

_LAYER = re.compile(r"((?:layers|mtp)\.\d+\.)(.*)")
_OUTSIDE_LAYERS = {"embed": "embed_tokens", "head": "lm_head"}
_MIXER = re.compile(r"^hc_(attn|ffn|head)_(fn|base|scale)$")
_STACK = re.compile(r"(?<=\.)experts\.(?:\*\.)?(gate|up|down)(_up)?_proj.*")
# Within a layer. The longest comes first.
_MODULES = {
    "attn.indexer.compressor.": "self_attn.compressor.indexer.",
    "attn.indexer.weights_proj.": "self_attn.compressor.indexer.scorer.weights_proj.",
    "attn.indexer.wq_b.": "self_attn.compressor.indexer.q_b_proj.",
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


def published_name(name: str) -> str:
    """Return what a quantiser's config may call a matrix. A stack goes by its first expert."""
    if not (match := _LAYER.fullmatch(name.removeprefix("model."))):
        return name.replace("lm_head", "head")
    layer, name = match.groups()
    name = _STACK.sub(lambda stack: f"experts.0.{stack[1]}_proj.weight", name)
    shorts = {module: short for short, module in (_MODULES | _PARTS).items()}
    module = max((each for each in _MODULES.values() if name.startswith(each)), key=len, default="")
    parts = name.removeprefix(module).split(".")
    return f"model.{layer}" + shorts.get(module, "") + ".".join(shorts.get(x, x) for x in parts)


def _mixer(match: re.Match[str]) -> str:
    return f"hc_head.hc_{match[2]}" if match[1] == "head" else f"{match[1]}_hc.{match[2]}"
