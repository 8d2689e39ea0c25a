"""DeepSeek's MTP head, as transformers runs it, and saved as DeepSeek publishes it."""

import json
from copy import deepcopy

import torch
from safetensors.torch import load_file, save_file
from transformers import modeling_layers

from tests.support.family import randomize


def random_head(model, spread=0.2):
    """A model of one MoE layer lends the head its block, its masks and its last norm."""
    config = deepcopy(model.config)
    config.num_hidden_layers, config.first_k_dense_replace = 1, 0
    for name in ("layer_types", "mlp_layer_types"):
        if getattr(config, name, None):
            setattr(config, name, getattr(config, name)[-1:])
    if getattr(config, "indexer_types", None):
        config.indexer_types = ["full"]
    body = type(model.model)(config)
    head = modeling_layers.MtpLayer(config, type(body.layers[0]), type(body.norm), 0)
    randomize(head.eval(), spread=spread)
    body.layers[0], body.norm = head.mtp_block, torch.nn.Identity()
    return head, body


def save_with_head(model, head, folder):
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    text = model.get_decoder()
    root = f"model.{'language_model.' * (text is not model.model)}layers.{len(text.layers)}"
    own = {
        "embed_tokens.weight": text.embed_tokens.weight,
        "shared_head.head.weight": model.lm_head.weight,
    }
    for name, tensor in head[0].state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        if name == "mlp.experts.gate_up_proj":
            for kind, stack in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                own |= {f"mlp.experts.{n}.{kind}_proj.weight": x for n, x in enumerate(stack)}
        elif name == "mlp.experts.down_proj":
            own |= {f"mlp.experts.{n}.down_proj.weight": x for n, x in enumerate(tensor)}
        else:
            own[name] = tensor
    tensors |= {f"{root}.{name}": tensor.detach() for name, tensor in own.items()}
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["num_nextn_predict_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def run_head(model, head, hidden, next_ids):
    layer, body = head
    embedded, given = model.model.embed_tokens(next_ids), {}
    hook = layer.mtp_block.register_forward_pre_hook(
        lambda _, __, options: given.update(options), with_kwargs=True
    )
    body(inputs_embeds=embedded, use_cache=False)
    hook.remove()
    wanted = ("position_embeddings", "attention_mask", "position_ids")
    with layer.mtp_block.register_forward_hook(_without_the_chosen_keys):
        return layer(embedded, hidden, *(given.get(name) for name in wanted), None)


def _without_the_chosen_keys(_block, _inputs, result):
    return result[0] if isinstance(result, tuple) else result
