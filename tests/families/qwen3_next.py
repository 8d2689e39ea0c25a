from safetensors.torch import load_file, save_file

from tests.support import plain_head
from tests.support.family import Family, Published, randomize

_KEYS = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mlp_only_layers": [0],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "norm_topk_prob": False,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 40,
}


class Next(Family):
    def randomize(self, model, spread):
        return randomize(model, True, spread)

    def save(self, model, folder):
        """transformers writes the experts one by one, as they are published."""
        model.save_pretrained(folder)
        tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
        head = {f"mtp.{name}": x for name, x in plain_head.random_head(model).items()}
        save_file(tensors | head, folder / "model.safetensors", {"format": "pt"})


FAMILIES = [
    Next(
        "qwen3_next",
        _KEYS,
        head=plain_head,
        published=(Published("qwen3-next-80b-a3b", (2, 3), {"full_attention_interval": 2}),),
        quick_layouts=("tp2",),
    )
]
