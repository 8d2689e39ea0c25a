from tests.families.deepseek import INDEXER, LATENT
from tests.support import deepseek_head
from tests.support.family import Family, Published

_GROUPED = {
    "num_hidden_layers": 3,
    "hidden_size": 96,
    "num_attention_heads": 6,
    "head_dim": 32,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 2.5,
}
# As published, a value is as wide as a whole key, and the experts are one group.
_LATENT = LATENT | {"n_group": 1, "topk_group": 1, "qk_nope_head_dim": 24, "v_head_dim": 32}
_LATENT |= {"kv_lora_rank": 128}  # so that a row is expanded from 36 queries on
_SHARING = {
    "num_hidden_layers": 4,
    "index_topk": 52,
    "indexer_types": ["full", "shared", "full", "shared"],
    "index_share_for_mtp_iteration": True,
}
_REAL = {"rope_theta": 1e6, "num_nextn_predict_layers": 1, "dtype": "bfloat16"}
_AIR = _REAL | {"architectures": ["Glm4MoeForCausalLM"], "attention_bias": True, "head_dim": 128}
_FLASH = _REAL | {"architectures": ["Glm4MoeLiteForCausalLM"], "partial_rotary_factor": 1.0}
_FLASH |= {"first_k_dense_replace": 1, "topk_method": "noaux_tc"}


class SharingDrafts(Family):
    def indexer_of(self, head):
        return head[0].mtp_block.self_attn.indexer

    def run_head(self, model, head, hidden, next_ids, drafted):
        """The pairs that drafts have added see the keys that the pair before them chose."""

        def repeat_the_choice(_indexer, _inputs, chosen):
            first = chosen.shape[1] - 1 - drafted
            chosen[:, first:] = chosen[:, first, None].clone()

        with self.indexer_of(head).register_forward_hook(repeat_the_choice):
            return super().run_head(model, head, hidden, next_ids, drafted)


FAMILIES = [
    Family(
        "glm4_moe",
        _GROUPED,
        head=deepseek_head,
        published=(Published("glm-4.5-air", (0, 1), keys=_AIR),),
        quick_layouts=("tp2",),
    ),
    Family(
        "glm4_moe_lite",
        _LATENT,
        head=deepseek_head,
        published=(Published("glm-4.7-flash", (0, 1, 2), keys=_FLASH),),
        quick_layouts=(),
    ),
    SharingDrafts(
        "glm_moe_dsa",
        _LATENT | INDEXER | _SHARING,
        head=deepseek_head,
        published=(Published("glm-5.3-fp8", (0, 2, 3)),),
    ),
]
