import torch

from tests.support.family import Family, Published, randomize

_SHARED = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "head_dim": 32,
    "sliding_window": 24,
    "final_logit_softcapping": 6.0,
    "tie_word_embeddings": False,  # tied and random, it would only ever repeat its last token
}
GEMMA3 = _SHARED | {
    "query_pre_attn_scalar": 20,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "rope_local_base_freq": 500.0,
}
GEMMA4 = _SHARED | {
    "global_head_dim": 48,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 48,
}
# Its last three layers read the keys of its second and third.
SMALL = {
    "num_hidden_layers": 6,
    "layer_types": _SHARED["layer_types"] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 600,
}
_E4B = {
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 2,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
}


class Gemma(Family):
    def randomize(self, model, spread):
        return randomize_gemma(model, spread)

    def twin(self, folder):
        """Its embedding's scale is a buffer that no checkpoint holds."""
        model = super().twin(folder)
        for module in model.modules():
            if hasattr(module, "embed_scale"):
                module.embed_scale = torch.tensor(module.scalar_embed_scale)
        return model


def randomize_gemma(model, spread=0.2):
    randomize(model, spread=spread)
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.state_dict().items():
        owner = model.get_submodule(name.rpartition(".")[0])
        if type(owner).__name__ == "Gemma3RMSNorm":  # stored less one
            weight -= 1
        elif name.endswith(("scale", "scalar")):
            weight.normal_(1, spread, generator=generator)
        elif name.endswith("k_norm.weight"):  # Gemma 4 has no other scale on its scores
            weight *= 0.3
        elif name.endswith("std_bias"):
            weight.normal_(0, 10, generator=generator)
        elif name.endswith(("_min", "_max")):
            weight.uniform_(1, 2, generator=generator).mul_(1 if name.endswith("max") else -1)
    return model


FAMILIES = [
    Gemma(
        "gemma3",
        GEMMA3,
        model_type="gemma3_text",
        published=(Published("gemma-3", (0, 1), {"sliding_window_pattern": 2}),),
        quick_layouts=(),
    ),
    Gemma(
        "gemma4",
        GEMMA4,
        model_type="gemma4_text",
        published=(
            Published("gemma-4-31b-it-nvfp4", (4, 5)),
            Published("gemma-4-31b-it-nvfp4", (4, 5), {"quantization_config": None}, "bf16"),
        ),
        quick_layouts=(),
    ),
    Gemma(
        "gemma4_small",
        GEMMA4 | SMALL,
        model_type="gemma4_text",
        published=(Published("gemma-4-26b-a4b", (4, 5, 10, 11), _E4B, "at-e4b-sizes"),),
        quick_layouts=(),
    ),
    Gemma(
        "gemma4_moe",
        GEMMA4 | EXPERTS,
        model_type="gemma4_text",
        published=(Published("gemma-4-26b-a4b", (3, 4, 5)),),
    ),
]
