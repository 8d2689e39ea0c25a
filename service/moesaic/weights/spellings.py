"""The keys of config.json that go by several names."""

from pydantic import AliasChoices

# Where a file has several of one line, the first wins.
_SPELLINGS = (
    ("dtype", "torch_dtype"),
    ("max_position_embeddings", "max_sequence_length"),
    ("modules_to_not_convert", "ignored_layers"),
    ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers"),
    ("n_routed_experts", "num_experts", "num_local_experts"),
    ("num_heads", "num_attention_heads"),
    ("num_hidden_layers", "depth"),
    ("rope_type", "type"),
)


def spellings(key: str) -> tuple[str, ...]:
    return next((names for names in _SPELLINGS if key in names), (key,))


def any_spelling(key: str) -> AliasChoices:
    return AliasChoices(*spellings(key))
