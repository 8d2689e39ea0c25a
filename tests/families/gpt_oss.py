import json

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.family import Family, Published

KEYS = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "sliding_window": 24,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,  # which a third of the projections pass
    "swiglu_alpha": 1.4,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1500.0,
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "truncate": False,
    },
}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def random_blocks(model):
    """Yield each stack of experts by name, with codes and scales for it as OpenAI stores them."""
    generator = torch.Generator().manual_seed(0)
    for name, stack in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = stack.shape
            groups, options = (experts, outputs, inputs // 32), {"generator": generator}
            blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, **options)
            yield name, blocks, torch.randint(121, 125, groups, dtype=torch.uint8, **options)


class InMxfp4(Family):
    """Its experts are random 4-bit codes. transformers gets them through its own decoder."""

    def randomize(self, model, spread):
        model = super().randomize(model, spread)
        for name, blocks, scales in random_blocks(model):
            floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            model.get_parameter(name).data.copy_(floats)
        return model

    def save(self, model, folder):
        model.save_pretrained(folder)
        weights, config = folder / "model.safetensors", folder / "config.json"
        tensors = load_file(weights)
        for name, blocks, scales in random_blocks(model):
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        save_file(tensors, weights)
        keys = json.loads(config.read_text()) | {"quantization_config": MXFP4}
        config.write_text(json.dumps(keys))


FAMILIES = [
    # Like the real ones, its second stack is square, so a missed transposition keeps its shape.
    Family(
        "gpt_oss",
        KEYS | {"intermediate_size": 64},
        published=(Published("gpt-oss-20b", (0, 1, 2), {"quantization_config": None}, "bf16"),),
        quick_layouts=(),
    ),
    # Three groups of 32 columns: two ranks get unequal parts, as four do of the real 90.
    InMxfp4(
        "gpt_oss_mxfp4",
        KEYS,
        model_type="gpt_oss",
        published=(Published("gpt-oss-20b", (0, 1, 2, 3)), Published("gpt-oss-120b", (0, 1))),
    ),
]
