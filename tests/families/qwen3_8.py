"""Qwen3.6 and 3.8 have Qwen3.5's architecture, with further keys and other ratios of heads."""

from tests.families import qwen3_5
from tests.support import plain_head
from tests.support.family import Published

_27B = {
    "num_attention_heads": 6,
    "linear_num_value_heads": 6,
    "output_gate_type": "swish",
    "language_model_only": False,
    "tie_word_embeddings": False,
}

FAMILIES = [
    qwen3_5.Hybrid(
        "qwen3_8",
        qwen3_5.FAMILIES[0].keys | _27B,
        model_type="qwen3_5",
        head=plain_head,
        published=(Published("qwen3.6-35b-a3b-nvfp4", ()),),
        quick_layouts=(),
    )
]
