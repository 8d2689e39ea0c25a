import torch
import transformers

from tests.support import plain_head
from tests.support.family import Family, Published, randomize

_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 40,
}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}


class Hybrid(Family):
    def config(self, keys):
        tower = keys.pop("tower", _TOWER) | {"out_hidden_size": keys["hidden_size"]}
        outer = {"tie_word_embeddings": keys.get("tie_word_embeddings", False)}
        return super().config(outer | {"text_config": keys, "vision_config": tower})

    def build(self, config):
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)

    def randomize(self, model, spread):
        return randomize(model, True, spread)


FAMILIES = [
    Hybrid(
        "qwen3_5",
        _HYBRID | {"tie_word_embeddings": True},
        head=plain_head,
        published=(Published("qwen3.5-0.8b", (0, 1, 2, 3)),),
        quick_layouts=(),
    ),
    Hybrid(
        "qwen3_5_moe",
        _HYBRID | _EXPERTS,
        head=plain_head,
        published=(Published("qwen3.5-35b-a3b", (2, 3)), Published("qwen3.5-397b-a17b", ())),
        quick_layouts=(),
    ),
]
