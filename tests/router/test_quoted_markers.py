"""A whole vision marker in an earlier turn is text. Only an image part makes an image."""

import pytest

from tests.support.router_stack import RouterStack
from tests.support.toy_tokenizer import END, save_toy_tokenizer
from tests.support.vision import (
    IMAGE,
    TEMPLATE,
    as_file,
    data_url,
    picture,
    save_vision_checkpoint,
)

SPECIALS = "<start>", "<end>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
OPENS, CLOSES = IMAGE + 1, IMAGE + 2
PART = {"type": "image_url", "image_url": {"url": data_url(as_file(picture(24, 16)))}}  # 6 tokens


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    save_vision_checkpoint("qwen2_5_vl", folder := tmp_path_factory.mktemp("model"))
    save_toy_tokenizer(folder, SPECIALS, chat_template=TEMPLATE.replace("[<image>]", MARKER))
    with RouterStack(folder) as stack:
        stack.shard = stack.add_shard(vocab_size=512, max_model_len=600)
        yield stack


@pytest.mark.parametrize("images", [0, 1])
@pytest.mark.parametrize("role", ["assistant", "tool"])
def test_the_images_are_as_many_as_the_image_parts(stack, shard, role, images):
    shard.say(END)
    quoting = {"role": role, "content": MARKER} | ({"tool_call_id": "a"} if role == "tool" else {})
    last = {"role": "user", "content": [{"type": "text", "text": "And?"}, *[PART] * images]}
    stack.chat(messages=[{"role": "user", "content": "Hi"}, quoting, last])
    [request] = shard.submitted
    ids, span = list(request.prompt_ids), [OPENS, *[IMAGE] * 6, CLOSES] * images
    assert [id_ for id_ in ids if id_ >= IMAGE] == span == ids[len(ids) - 2 - len(span) : -2]
    assert [image.start for image in request.images] == [len(ids) - 9] * images
    assert MARKER.encode() in bytes(id_ for id_ in ids if id_ < 256)
