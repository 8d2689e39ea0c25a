from tests.support.family import Family, Published

_KEYS = {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2}
# At tp4, two ranks share each KV head, which the norm over all heads must not count twice.
FAMILIES = [
    Family(
        "minimax_m2", _KEYS, published=(Published("minimax-m2.7", (0, 1)),), quick_layouts=("tp4",)
    )
]
