"""The families that have grouped-query attention alone, and transformers' own layout."""

from tests.support.family import Family, Published

_GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_KEYS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    # Only its first layer has a window, and only its second has experts.
    "qwen2_moe": {
        "num_hidden_layers": 4,
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 2,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "shared_expert_intermediate_size": 40,
    },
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
    "granite": _GRANITE,
    "granitemoe": _GRANITE | {"vocab_size": 515, "num_local_experts": 8, "num_experts_per_tok": 3},
    "mistral": {"sliding_window": 24},
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 2},
    # Its second layer has a window, and no rotary embedding.
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 24},
    "olmo2": {},
}
_PUBLISHED = {
    "llama": (Published("llama-3.1-8b", (0, 1)),),
    "qwen3_moe": (Published("qwen3-30b-a3b", ()), Published("qwen3-30b-a3b-fp8", (0, 1))),
}
# At tp4, two ranks share each KV head, which the norm over all heads must not count twice.
_QUICK = {"olmo2": ("tp4",)}
FAMILIES = [
    Family(name, keys, published=_PUBLISHED.get(name, ()), quick_layouts=_QUICK.get(name, ()))
    for name, keys in _KEYS.items()
]
