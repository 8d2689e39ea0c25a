import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.families.deepseek import LATENT
from tests.support.family import Family, Published

_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
_TOWER |= {"num_attention_heads": 2, "pos_emb_height": 2, "pos_emb_width": 2}


class Nested(Family):
    def config(self, keys):
        outer = {"vision_config": _TOWER, "projection_hidden_size": 16}
        return super().config(outer | {"text_config": keys, "tie_word_embeddings": False})

    def build(self, config):
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)

    def save(self, model, folder):
        model.save_pretrained(folder)
        tensors = load_file(path := folder / "model.safetensors").items()
        save_file(
            {name.replace("model.blocks", "model.layers"): x.clone() for name, x in tensors}, path
        )
        config = json.loads((path := folder / "config.json").read_text())
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
        config["text_config"] |= {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}
        path.write_text(json.dumps(config))


FAMILIES = [
    Nested(
        "kimi_k25",
        LATENT | {"n_group": 1, "topk_group": 1},
        published=(Published("kimi-k2.5", (0, 1)),),
        quick_layouts=(),
    )
]
