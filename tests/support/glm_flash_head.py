"""GLM-5.3-Flash's MTP head: transformers' attention and experts, on one plain residual stream.

transformers has no such head. Its tensors are DeepSeek-V3's, in the layer after the model's last.
"""

from copy import deepcopy

import torch
from torch import nn
from transformers.models.glm5_next import modeling_glm5_next as glm

from tests.support import deepseek_head
from tests.support.family import randomize


class _Head(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, size = config, config.hidden_size
        for name in ("enorm", "hnorm", "input_layernorm", "post_attention_layernorm", "post_norm"):
            self.add_module(name, nn.RMSNorm(size, config.rms_norm_eps))
        self.eh_proj = nn.Linear(2 * size, size, bias=False)
        self.self_attn, self.mlp = glm.Glm5NextTextAttention(config, 0), glm.Glm5NextTextMoE(config)

    def forward(self, embedded, hidden):
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1))
        mask = glm.create_compression_mask(
            config=self.config, inputs_embeds=x, attention_mask=None, cache=None
        )
        x = x + self.self_attn(self.input_layernorm(x), mask)[0]
        return self.post_norm(x + self.mlp(self.post_attention_layernorm(x)))


def random_head(model):
    config = deepcopy(model.config.text_config)
    config.indexer_types = ["full"]
    return [randomize(_Head(config).eval())]


save_with_head = deepseek_head.save_with_head


def run_head(model, head, hidden, next_ids):
    return head[0](model.get_input_embeddings()(next_ids), hidden)
