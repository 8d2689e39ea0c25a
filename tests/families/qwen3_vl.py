import torch
import transformers
from safetensors.torch import save_file

from tests.support.family import Family, Published

_TEXT = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]},
}
# With a width of half the hidden size, only `down` shows which way the stacks are stored.
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "mlp_only_layers": [1],
}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}


class WithTower(Family):
    def config(self, keys):
        tower = keys.pop("tower", _TOWER | {"deepstack_visual_indexes": [0]})
        tower = tower | {"out_hidden_size": keys["hidden_size"]}
        outer = {"tie_word_embeddings": keys.pop("tie_word_embeddings", False)}
        return super().config(outer | {"text_config": keys, "vision_config": tower})

    def build(self, config):
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)

    def save(self, model, folder):
        """As published: the experts' stacks are [expert, input, output]."""
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        tensors = {
            name: (x.mT if ".experts." in name else x).detach().contiguous()
            for name, x in model.named_parameters()
        }
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def twin(self, folder):
        """transformers has no class for the text alone, so Qwen3's gets this decoder."""
        config = transformers.AutoConfig.from_pretrained(folder).text_config
        sizes = {"vocab_size": config.vocab_size, "hidden_size": config.hidden_size}
        with torch.device("meta"):
            twin = transformers.Qwen3ForCausalLM(
                transformers.Qwen3Config(num_hidden_layers=0, **sizes)
            )
            twin.model = transformers.AutoModel.from_config(config, experts_implementation="eager")
        twin.config = twin.model.config
        return twin


FAMILIES = [
    WithTower("qwen3_vl", _TEXT | {"tie_word_embeddings": True}, quick_layouts=()),
    WithTower(
        "qwen3_vl_moe",
        _TEXT | _EXPERTS,
        published=(Published("qwen3-vl-30b-a3b", (0, 1)),),
        quick_layouts=(),
    ),
]
