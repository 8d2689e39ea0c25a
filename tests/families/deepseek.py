from tests.support import deepseek_head
from tests.support.family import Family, Published

LATENT = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 72,  # so that a row is expanded from 28 queries on
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 1.5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
    },
}
INDEXER = {"index_topk": 36, "index_n_heads": 24, "index_head_dim": 16}
_DENSE = {"first_k_dense_replace": 2}
FAMILIES = [
    Family(
        "deepseek_v2",
        LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
        published=(Published("deepseek-v2-lite", (0, 1, 2)),),
        quick_layouts=(),
    ),
    Family(
        "deepseek_v3",
        LATENT,
        head=deepseek_head,
        published=(Published("deepseek-v3", (0, 1, 3), _DENSE),),
        quick_layouts=(),
    ),
    Family(
        "deepseek_v32",
        LATENT | INDEXER,
        head=deepseek_head,
        published=(
            Published("deepseek-v3.2", (0, 1, 3), _DENSE),
            Published("deepseek-v3.2", (0, 1, 3), _DENSE | {"quantization_config": None}, "bf16"),
        ),
    ),
]
