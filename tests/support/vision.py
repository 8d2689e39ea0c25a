"""Models that take images: tiny checkpoints, test images, and transformers' view of a chat.

A chat here is a list of turns, user first. Each turn is a list of texts and Pillow images.
"""

import base64
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image

from moesaic.checkpoint.config import read_vision
from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.router.request.images.patching import cut_up
from moesaic.router.request.prompts import PromptEncoder
from moesaic.text.chats import Chat, ImagePart, Message, join_parts
from tests.support import gemma_images
from tests.support.checkpoints import HYBRIDS, SHARED, randomize, save_hybrid, tiny_model
from tests.support.engines import GREEDY
from tests.support.family import tiny_families
from tests.support.plain_head import random_head
from tests.support.toy_tokenizer import END, save_toy_tokenizer

VISION_FAMILIES = ("qwen2_5_vl", "qwen3_5", "qwen3_vl_moe", "idefics3")
GEMMAS = ("gemma3", "gemma4")  # whose images are never cut
IMAGE = END + 1
# In its output, transformers would take that token for an image.
TEXT_ONLY = SamplingParams(temperature=0, logit_bias=((IMAGE, -100),))
SPECIALS = ("<start>", "<end>", "<image>", "<fake_token_around_image>", "<end_of_utterance>")
TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '[<image>]' }}"
    "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<start>{% endif %}"
)
_TOWER = {"hidden_size": 48, "intermediate_size": 52, "patch_size": 4}
QWEN_TOWER = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64}
_NORMS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}


def picture(width, height, seed=0):
    """Smooth colours under noise, so that both the place and the detail of a patch matter."""
    rng = np.random.default_rng([seed, width, height])
    smooth = Image.fromarray(rng.integers(0, 200, (3, 3, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(smooth) + rng.integers(0, 56, (height, width, 3), np.uint8))


def five_turns():
    """The five prompts of one chat."""
    turns = [
        ["What do these two show? Take your time.", picture(90, 100), picture(24, 32)],
        ["Now this one, which is wider.", picture(75, 17), "Is it like the others?"],
        ["Which of them came first?"],
        [picture(40, 40), picture(1, 1), "Two more."],
        [picture(50, 120), "And the last."],
    ]
    chat = [each for turn in turns for each in (turn, ["I have looked at all of it with care."])]
    return [chat[: 2 * turn + 1] for turn in range(5)]


def as_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def _messages(chat, image_part):
    return [
        {
            "role": ("user", "assistant")[index % 2],
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else image_part(part)
                for part in turn
            ],
        }
        for index, turn in enumerate(chat)
    ]


def openai_messages(chat):
    """An image may also be a file."""

    def image_part(image):
        file = as_file(image) if isinstance(image, Image.Image) else image
        return {"type": "image_url", "image_url": {"url": data_url(file)}}

    return _messages(chat, image_part)


def images_of(chat):
    return [part for turn in chat for part in turn if not isinstance(part, str)]


def request_for(folder, chat, name="0", max_tokens=8, sampling=GREEDY):
    """What the router would send to a shard."""
    vision = read_vision(folder)
    messages = tuple(
        Message(
            ("user", "assistant")[index % 2],
            join_parts(part if isinstance(part, str) else ImagePart("", b"") for part in turn),
        )
        for index, turn in enumerate(chat)
    )
    pictures = [cut_up(image, vision) for image in images_of(chat)]
    ids, images, _ = PromptEncoder.load(folder, vision).encode(Chat(messages), None, pictures)
    return SequenceRequest(name, ids, max_tokens, sampling, images=images)


def image_processor(folder):
    """Named, since AutoImageProcessor needs torchvision."""
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    kind = model_type.capitalize() if model_type in ("idefics3", *GEMMAS) else "Qwen2VL"
    return getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(folder)


def transformers_inputs(folder, chat):
    config, images = transformers.AutoConfig.from_pretrained(folder), images_of(chat)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    template = tokenizer.chat_template
    template = template or json.loads((folder / "chat_template.json").read_text())["chat_template"]
    messages = _messages(chat, lambda _: {"type": "image"})
    text = tokenizer.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, tokenize=False
    )
    if not images:
        return {"input_ids": torch.tensor([tokenizer.encode(text, add_special_tokens=False)])}
    if config.model_type == "idefics3":
        tower = config.vision_config
        tokens = (tower.image_size // tower.patch_size // config.scale_factor) ** 2
        processor = transformers.Idefics3Processor(image_processor(folder), tokenizer, tokens)
        inputs = processor(text=text, images=images, return_tensors="pt")
        return {name: inputs[name] for name in ("input_ids", "pixel_values")}
    if config.model_type in GEMMAS:
        return gemma_images.inputs_for(text, images, image_processor(folder), tokenizer)
    # Qwen's whole processor needs torchvision too, for its videos.
    inputs = dict(image_processor(folder)(images, return_tensors="pt"))
    ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
    counts = torch.ones_like(ids)
    counts[ids == config.image_token_id] = inputs["image_grid_thw"].prod(1) // 4
    return inputs | {"input_ids": ids.repeat_interleave(counts)[None]}


def transformers_forward(model, inputs, output):
    """Run the prompt, then all of `output` but its last token."""
    prompt = inputs["input_ids"]
    ids = torch.cat([prompt, torch.tensor([output[:-1]], dtype=torch.int64)], 1)
    inputs = inputs | {"input_ids": ids}
    kinds = (ids == model.config.image_token_id).int()
    if "image_grid_thw" in inputs or "image_position_ids" in inputs:
        inputs["mm_token_type_ids"] = kinds
    elif model.config.model_type == "gemma3":
        inputs["token_type_ids"] = kinds
    model.model.rope_deltas = None  # or it would be kept from the last chat
    with torch.no_grad():
        inputs = {name: value.to(model.device) for name, value in inputs.items()}
        return model(**inputs, use_cache=False, logits_to_keep=len(output))


def over_http(server, chat, max_tokens, **options):
    body = {"messages": openai_messages(chat), "max_tokens": max_tokens, "temperature": 0}
    return server.post("/v1/chat/completions", body | options | {"return_token_ids": True})


def greedy_after(model, folder, chat, output, banned=()):
    """The token that transformers would pick at each place of `output`."""
    logits = transformers_forward(model, transformers_inputs(folder, chat), output).logits[0]
    logits[:, list(banned)] = -torch.inf
    return logits.argmax(1).tolist()


def tiny_vision_model(family):
    if family in HYBRIDS:
        tower = QWEN_TOWER | {"num_position_embeddings": 25}
        model = tiny_model(family, tower, max_position_embeddings=1024)
    elif family.startswith("qwen3_vl"):  # features follow every layer, the last one too
        tower = QWEN_TOWER | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1, 2]}
        # transformers cannot tell which way a square stack of experts is stored.
        experts = {"moe_intermediate_size": 48} if family.endswith("moe") else {}
        model = tiny_model(family, tower, max_position_embeddings=4096, **experts)
    else:
        text = SHARED | {"max_position_embeddings": 1024}
        if family == "idefics3":
            tower = _TOWER | {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 24}
            text |= {"model_type": "llama"}
        else:
            tower = QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}
            text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
        config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        randomize(model.eval())
    model.config.image_token_id = IMAGE
    return model


def save_vision_checkpoint(family, folder):
    """Return transformers' model. Its largest image has 256 tokens, or 3 by 3 squares of 9."""
    if family.startswith(GEMMAS):
        return gemma_images.save_checkpoint(family, folder, TEMPLATE)
    model = tiny_vision_model(family)
    if family in HYBRIDS:
        save_hybrid(model, random_head(model), folder)
    elif family.startswith("qwen3_vl"):
        tiny_families()[family].save(model, folder)
    else:
        model.save_pretrained(folder)
    settings = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 256 * 64}}
    if family == "idefics3":
        settings = {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | _NORMS))
    save_toy_tokenizer(folder, SPECIALS, chat_template=TEMPLATE)
    return model
