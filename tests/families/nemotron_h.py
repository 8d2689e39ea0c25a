from tests.support import nemotron_head
from tests.support.family import Family, Published

_MAMBA = {
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 32,
    "chunk_size": 16,  # transformers' own
    "layer_norm_epsilon": 1e-3,
}
_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 0.6,
}


def _layers(pattern):
    return {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


# Nano 4B's Mamba-2, whose heads and groups are no powers of two.
_DENSE_4B = _layers("M-M*-") | {"mamba_num_heads": 96, "mamba_head_dim": 80}
FAMILIES = [
    Family(
        "nemotron_h",
        _MAMBA | _EXPERTS | _layers("ME*M-E") | {"n_group": 3, "topk_group": 2},
        published=(
            Published("nemotron-3-nano-30b-a3b", changes=_layers("MEM*E")),
            Published("nemotron-3-nano-30b-a3b", changes=_DENSE_4B, label="dense"),
        ),
        quick_layouts=(),
    ),
    Family(
        "nemotron_h_latent",
        _MAMBA
        | _EXPERTS
        | _layers("ME*EM")
        | {"moe_latent_size": 32, "num_nextn_predict_layers": 1},
        model_type="nemotron_h",
        head=nemotron_head,
        published=(Published("nemotron-3-super-120b-fp8", changes=_layers("MEM*E")),),
    ),
    # At tp2, the ranks share its one group.
    Family(
        "nemotron_h_dense",
        _MAMBA | _layers("*M-") | {"n_groups": 1, "mamba_head_dim": 24, "use_conv_bias": False},
        model_type="nemotron_h",
        quick_layouts=("tp2",),
    ),
]
