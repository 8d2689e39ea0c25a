import torch
import transformers
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextModel

from tests.families.glm import SharingDrafts
from tests.support import glm_flash_head
from tests.support.family import Published, randomize

_LINEAR, _SPARSE = "linear_attention", "indexed_attention"
_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": [_LINEAR, _SPARSE, _SPARSE, _LINEAR],
    "indexer_types": ["full", "full", "shared", "full"],
    "mlp_layer_types": ["dense", "sparse", "dense", "sparse"],
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 72,  # so that a row is expanded from 28 queries on
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "index_topk": 32,
    "index_kpool": 4,
    "index_n_heads": 24,
    "index_head_dim": 16,
    "index_share_for_mtp_iteration": True,
    "linear_num_heads": 4,
    "linear_head_dim": 16,
    "linear_lower_bound": -4.0,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "swiglu_limit": 1.5,
    "rms_norm_eps": 1e-3,
}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_TOWER |= {"out_hidden_size": 64, "projection_intermediate_size": 16}


class _TextAlone(torch.nn.Module):
    """transformers has no class for the text model with its head."""

    def __init__(self, config):
        super().__init__()
        self.config, self.model = config, Glm5NextTextModel(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    @property
    def exact_weights(self):
        """A pattern for those that the published FP8 checkpoint leaves in 16 bits."""
        linear = (n for n, kind in enumerate(self.config.layer_types) if kind == _LINEAR)
        return "|".join(["indexer", *(rf"layers\.{n}\.self_attn" for n in linear)])

    @property
    def device(self):
        return self.lm_head.weight.device

    def forward(self, ids, logits_to_keep=0, **options):
        hidden = self.model(ids, **options).last_hidden_state[:, -logits_to_keep:]
        return transformers.modeling_outputs.CausalLMOutput(logits=self.lm_head(hidden))


class Flash(SharingDrafts):
    def config(self, keys):
        return super().config({"vision_config": _TOWER, "text_config": keys})

    def build(self, config):
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)

    def randomize(self, model, spread):
        """Some channels forget within a token, and others keep a whole prompt."""
        for name, weight in randomize(model, spread=spread).named_parameters():
            if name.endswith("A_log"):
                weight.data += 3
            elif name.endswith("dt_bias"):
                weight.data = 3 * weight.data / spread - 4
        return model

    def indexer_of(self, head):
        return head[0].self_attn.indexer

    def twin(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
        config._experts_implementation = "eager"
        with torch.device("meta"):
            return _TextAlone(config)


FAMILIES = [
    Flash(
        "glm5_next",
        _KEYS,
        head=glm_flash_head,
        published=(Published("glm-5.3-flash", (0, 1, 2, 3)),),
        quick_layouts=(),
    )
]
