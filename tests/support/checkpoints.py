"""Tiny random checkpoints, saved by transformers in each family's published layout."""

import torch
import transformers

_SHARED = {
    "vocab_size": 512,
    "max_position_embeddings": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_OWN = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {
        "head_dim": 32,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "vocab_size": 515,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
}
FAMILIES = tuple(_OWN)


def tiny_model(family, **overrides):
    config = transformers.AutoConfig.for_model(family, **_SHARED | _OWN[family] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    # transformers starts norms at one and biases at zero, which would hide a mix-up of either.
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_(1.0 if "norm" in name else 0.0, 0.2, generator=generator)
    return model


def save_tiny_checkpoint(family, folder, **overrides):
    tiny_model(family, **overrides).save_pretrained(folder)
    return folder
