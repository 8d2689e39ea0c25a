from tests.support.family import Family

KEYS = {
    "num_hidden_layers": 3,
    "head_dim": 24,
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
FAMILIES = [Family("gpt_oss", KEYS | {"intermediate_size": 64}, quick_layouts=())]
