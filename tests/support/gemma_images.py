"""Tiny Gemmas with their towers, and transformers' inputs for them."""

import json
from copy import deepcopy

import torch
import transformers
from safetensors.torch import save_file

from tests.families.gemma import EXPERTS, GEMMA3, GEMMA4, SMALL, randomize_gemma
from tests.support.family import SHARED
from tests.support.toy_tokenizer import END, save_toy_tokenizer

_TOKENS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_TOWER = {
    "hidden_size": 48,
    "intermediate_size": 52,
    "patch_size": 4,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_AXIAL = {"head_dim": 24, "num_key_value_heads": 2, "position_embedding_size": 300}
# The text model's keys, the tower's, the outer ones, and the image processor's.
_KEYS = {
    "gemma3": (
        GEMMA3 | {"final_logit_softcapping": None},
        _TOWER | {"image_size": 48, "vision_use_head": False},
        {"mm_tokens_per_image": 36},
        {"size": {"height": 48, "width": 48}, "image_mean": [0.4, 0.5, 0.6]},
    ),
    "gemma4": (
        GEMMA4 | EXPERTS | {"use_bidirectional_attention": "vision"},
        _TOWER | _AXIAL | {"pooling_kernel_size": 2, "standardize": True},
        {},
        {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    ),
    "gemma4_small": (
        GEMMA4 | SMALL | {"pad_token_id": 5},
        _TOWER | _AXIAL | {"use_clipped_linears": True},
        {},
        {"patch_size": 4, "max_soft_tokens": 70, "do_normalize": True, "image_std": [0.5, 1, 2]},
    ),
}


def token_ids(model_type):
    suffix = "_index" if model_type == "gemma3" else "_id"
    return {name + suffix: id_ for id_, name in enumerate(_TOKENS, END + 1)}


def save_tokenizer(model_type, folder, template):
    if model_type == "gemma3":
        template = template.replace("<image>", "<boi>")
    specials = ("<start>", "<end>", *_TOKENS.values())
    save_toy_tokenizer(folder, specials, chat_template=template, extra_special_tokens=_TOKENS)


def save_checkpoint(family, folder, template):
    """Return transformers' model. An image has 36 tokens in Gemma 3, and up to 70 in Gemma 4."""
    model_type, (text, tower, outer, processor) = family[:6], deepcopy(_KEYS[family])
    text = SHARED | {"max_position_embeddings": 1024, "pad_token_id": 0} | text
    outer |= token_ids(model_type) | {"tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=tower, **outer
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    randomize_gemma(model.eval())
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    published = _gemma3_name if model_type == "gemma3" else str
    tensors = {published(name): x for name, x in model.state_dict().items()}
    if family == "gemma4_small":  # its publisher stores these too
        unread = ("embed_audio.embedding_projection", "language_model.layers.5.self_attn.k_proj")
        tensors |= {f"model.{name}.weight": torch.ones(2, 2) for name in unread}
    save_file(tensors, folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    save_tokenizer(model_type, folder, template)
    return model


def save_real_shape(model_type, config, folder, template):
    """Write a real config with its whole tower, a windowed layer and a full one."""
    config["text_config"] |= {"num_hidden_layers": 2, "layer_types": GEMMA3["layer_types"][1:]}
    (folder / "config.json").write_text(json.dumps(config | token_ids(model_type)))
    processor = {"size": {"height": 896, "width": 896}} if model_type == "gemma3" else {}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    save_tokenizer(model_type, folder, template)
    return folder


def _gemma3_name(name):
    name = name.removeprefix("model.").replace("vision_tower.", "vision_tower.vision_model.")
    name = name.replace("language_model.", "language_model.model.")
    return name.replace("lm_head.", "language_model.lm_head.")


def inputs_for(text, images, image_processor, tokenizer):
    if isinstance(image_processor, transformers.Gemma3ImageProcessorPil):
        tokens = 256 if image_processor.size["height"] == 896 else 36
        processor = transformers.Gemma3Processor(image_processor, tokenizer, None, tokens)
        inputs = processor(text=text, images=images, return_tensors="pt")
        return {name: inputs[name] for name in ("input_ids", "pixel_values")}
    # Gemma 4's whole processor needs torchvision, for its videos.
    inputs = dict(image_processor(images, return_tensors="pt"))
    counts, (text, *rest) = inputs.pop("num_soft_tokens_per_image"), text.split("<image>")
    for count, after in zip(counts.tolist(), rest, strict=True):
        text += f"<boi>{'<image>' * count}<eoi>{after}"
    return inputs | {"input_ids": torch.tensor([tokenizer.encode(text, add_special_tokens=False)])}
