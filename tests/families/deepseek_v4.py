import torch

from tests.support import v4_head
from tests.support.family import Family, Published, randomize

SLIDING, SPARSE = "sliding_attention", "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"
KEYS = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, HEAVY, SPARSE, HEAVY],
    "mlp_layer_types": ["hash_moe", "moe", "moe", "hash_moe"],
    "compress_rates": {SPARSE: 4, HEAVY: 32},  # so that short prompts have several such entries
    "sliding_window": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 40,
    "o_groups": 2,
    "o_lora_rank": 24,
    "index_n_heads": 24,  # so many that no two entries tie at a score of zero
    "index_head_dim": 16,
    "index_topk": 12,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 0.01,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "swiglu_limit": 1.5,
    "routed_scaling_factor": 1.25,
    "compress_rope_theta": 500.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 128,
    },
}

_CUT = {"compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 2}
# Where Pro differs from Flash, but for its 384 experts.
_PRO = {
    "compress_ratios": [128, 128, 4, 0],
    "num_hash_layers": 1,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "index_topk": 1024,
    "moe_intermediate_size": 3072,
    "n_routed_experts": 48,
    "routed_scaling_factor": 2.5,
}


class V4(Family):
    def config(self, keys):
        del keys["intermediate_size"]  # another name for the experts' width
        return super().config(keys)

    def randomize(self, model, spread):
        generator, experts = torch.Generator().manual_seed(0), model.config.n_routed_experts
        for name, table in model.named_buffers():
            if name.endswith("tid2eid"):
                draws = torch.rand(len(table), experts, generator=generator)
                table.copy_(draws.topk(table.shape[1]).indices)
        return randomize(model, spread=spread)

    def states_for_head(self, model, token_ids):
        return v4_head.streams_of(model.model, token_ids)

    def head_hidden(self, head, states):
        return head.body.norm(head.body.hc_head(states))


FAMILIES = [
    V4(
        "deepseek_v4",
        KEYS,
        head=v4_head,
        quick_layouts=("tp2",),
        packed_experts=True,
        published=(
            Published("deepseek-v4-flash", (1, 2, 3, 4), _CUT),
            Published("deepseek-v4-flash", (0, 1, 2), _PRO, "pro"),
        ),
    )
]
