"""The MTP head of Qwen3-Next and 3.5, written plainly over its tensors. transformers has none.

It has no cache, and keeps the published positions: pair p is hidden state p with token p + 1.
"""

import torch
import torch.nn.functional as F
from safetensors.torch import save_file


def random_head(model):
    """Return the tensors that stand under `mtp.`."""
    config = model.config.get_text_config()
    size, full = config.hidden_size, config.layer_types.index("full_attention")
    shapes = {f"{name}.weight": (size,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes |= {"norm.weight": (size,), "fc.weight": (size, 2 * size)}
    for name, weight in model.get_decoder().layers[full].named_parameters():
        if not name.startswith("mlp.experts"):
            shapes[f"layers.0.{name}"] = weight.shape
    for expert in range(getattr(config, "num_experts", 0)):
        inner, prefix = config.moe_intermediate_size, f"layers.0.mlp.experts.{expert}"
        shapes |= {f"{prefix}.{name}_proj.weight": (inner, size) for name in ("gate", "up")}
        shapes[f"{prefix}.down_proj.weight"] = (size, inner)
    generator = torch.Generator().manual_seed(1)
    return {name: 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def save_with_head(model, head, folder):
    """As published: the model's experts are stacked, and the MTP head's stand one by one."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    tensors = dict(model.named_parameters()) | {f"mtp.{name}": head[name] for name in head}
    save_file({name: x.detach() for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def run_head(model, head, hidden, next_ids, positions=None):
    """Map [batch, pairs, hidden] and each one's next token to the head's own hidden states.

    With images, pass the next tokens' embeddings, and their [3, pairs] positions.
    """
    config = model.config.get_text_config()

    def linear(x, name):
        return x @ head[f"{name}.weight"].T

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], 1 + head[f"{name}.weight"], config.rms_norm_eps)

    def mlp(x, name):
        gated = F.silu(linear(x, f"{name}.gate_proj")) * linear(x, f"{name}.up_proj")
        return linear(gated, f"{name}.down_proj")

    def rotate(x):
        rope = config.rope_parameters
        half = int(config.head_dim * rope["partial_rotary_factor"]) // 2
        angles = torch.arange(x.shape[2])[:, None] * rope["rope_theta"] ** -(
            torch.arange(half) / half
        )
        if positions is not None:  # pairs follow time, height and width in turn
            angles = positions[torch.arange(half) % 3].T * angles[1]
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)

    def attention(x, name):
        def heads(kind, width):
            return linear(x, f"{name}.{kind}_proj").unflatten(2, (-1, width)).transpose(1, 2)

        query, gate = heads("q", 2 * config.head_dim).chunk(2, -1)
        key, value = heads("k", config.head_dim), heads("v", config.head_dim)
        query, key = rotate(norm(query, f"{name}.q_norm")), rotate(norm(key, f"{name}.k_norm"))
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return linear((mixed * gate.sigmoid()).transpose(1, 2).flatten(2), f"{name}.o_proj")

    def experts(x, name):
        top = linear(x, f"{name}.gate").topk(config.num_experts_per_tok)
        total = mlp(x, f"{name}.shared_expert") * linear(x, f"{name}.shared_expert_gate").sigmoid()
        shares = top.values.softmax(-1)
        if not getattr(config, "norm_topk_prob", True):
            shares = linear(x, f"{name}.gate").softmax(-1).gather(-1, top.indices)
        for expert in range(config.num_experts):
            share = (shares * (top.indices == expert)).sum(-1, keepdim=True)
            total = total + share * mlp(x, f"{name}.experts.{expert}")
        return total

    embedded = model.get_input_embeddings()(next_ids) if positions is None else next_ids
    embedded = norm(embedded, "pre_fc_norm_embedding")
    x = linear(torch.cat([embedded, norm(hidden, "pre_fc_norm_hidden")], -1), "fc")
    x = x + attention(norm(x, "layers.0.input_layernorm"), "layers.0.self_attn")
    feed_forward = experts if hasattr(config, "num_experts") else mlp
    x = x + feed_forward(norm(x, "layers.0.post_attention_layernorm"), "layers.0.mlp")
    return norm(x, "norm")


@torch.no_grad()
def draft_logits(model, head, token_ids, count):
    """Return the logits behind `count` greedy drafts after these tokens."""
    ids, logits = torch.tensor([token_ids]), []
    hidden = model.get_decoder()(ids[:, :-1], use_cache=False).last_hidden_state
    for _ in range(count):
        last = run_head(model, head, hidden, ids[:, 1:])[:, -1:]
        logits.append(model.lm_head(last)[0, 0])
        hidden, ids = torch.cat([hidden, last], 1), F.pad(ids, (0, 1), value=logits[-1].argmax())
    return torch.stack(logits)
