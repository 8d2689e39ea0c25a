"""What the family suite does not reach in Gemma: its published spellings, and its variants."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

from moesaic.checkpoint.config import read_config
from moesaic.core.errors import StartupError
from moesaic.layers.decoder import Decoder
from moesaic.parallel.collectives import Collectives
from tests.support import gemma_images
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import assert_matches, generate, random_prompts, tiny_engine
from tests.support.family import tiny_families
from tests.support.quantizers import save_quantized
from tests.support.real_shapes import config_folder, shared_file
from tests.support.vision import picture, request_for, save_vision_checkpoint, transformers_inputs

MOE = "gemma-4-26b-a4b"


@pytest.mark.parametrize("name", ["gemma-3", MOE])
def test_a_config_means_the_same_once_transformers_has_saved_it(tmp_path, name):
    transformers.AutoConfig.from_pretrained(config_folder(name)).save_pretrained(tmp_path)
    assert read_config(tmp_path) == read_config(config_folder(name))


def test_gemma_3s_older_keys_scale_only_the_full_layers():
    first, *_, sixth = (each.op for each in read_config(config_folder("gemma-3")).sublayers[:12:2])
    assert (first.window, first.rope.theta, first.rope.scaling) == (1024, 1e4, None)
    assert (sixth.window, sixth.rope.theta, sixth.rope.scaling.factor) == (None, 1e6, 8)


@pytest.mark.parametrize(
    ("name", "keys", "said"),
    [
        ("gemma-3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0"),
        ("gemma-3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ("gemma-3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is"),
        ("gemma-3", {"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.rope_type is"),
        ("gemma-3", {"rope_scaling": {"rope_type": "proportional"}}, "is 'proportional'"),
        ("gemma-3", {"mm_tokens_per_image": 100}, "mm_tokens_per_image must"),
        (MOE, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        (MOE, {"hidden_activation": "silu"}, "hidden_activation is 'silu'"),
        (MOE, {"per_layer_config": {"3": {"sliding_window": 9}}}, "per_layer_config.3.sliding_w"),
        (MOE, {"num_kv_shared_layers": 25}, "leaves layer 5 none like it"),
        (MOE, {"vision_config": {"num_key_value_heads": 8}}, "num_key_value_heads do not fit"),
    ],
)
def test_a_variant_that_we_lack_is_refused_by_its_key(name, keys, said):
    with pytest.raises(StartupError, match=said):
        read_config(config_folder(name), keys)


def test_so_is_pan_and_scan(tmp_path):
    save_vision_checkpoint("gemma3", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"do_pan_and_scan": True}))
    with pytest.raises(StartupError, match="do_pan_and_scan is True"):
        read_config(tmp_path)


def test_gemma_3_refuses_float16(tmp_path):
    with pytest.raises(StartupError, match="overflows in float16"):
        tiny_engine(save_tiny_checkpoint("gemma3", tmp_path), dtype="float16")


def test_embeddings_are_scaled_in_bfloat16_exactly_as_in_transformers(tmp_path):
    """The root of 2,816 is 53.07, which bfloat16 holds as 53."""
    spec = read_config(save_tiny_checkpoint("gemma4", tmp_path))
    spec = replace(spec, hidden_size=2816, embedding_scale=2816**0.5)
    ours = Decoder(spec).allocate(torch.device("cpu"), torch.bfloat16)
    kind = transformers.models.gemma4.modeling_gemma4.Gemma4TextScaledWordEmbedding
    theirs = kind(512, 2816, None, 2816**0.5)
    theirs.weight = torch.nn.Parameter(ours.embedding.normal_())
    ours.embed(out := ours.embedding.new_empty(9, 2816), ids := torch.arange(9), Collectives())
    assert torch.equal(out, theirs(ids))


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_the_published_template_places_images_as_in_transformers(tmp_path, family):
    save_vision_checkpoint(family, tmp_path)
    name = {"gemma3": "gemma3", "gemma4": "gemma4_v10"}[family]
    template = shared_file(f"chat-templates/{name}.jinja").read_text()
    template = template.replace("<start_of_image>", "<image>").replace("<|image|>", "<image>")
    gemma_images.save_tokenizer(family, tmp_path, template)
    chat = [["Look. ", picture(50, 9), picture(9, 30), " Well?"], ["Two."], [picture(5, 5)]]
    expected = transformers_inputs(tmp_path, chat)["input_ids"][0].tolist()
    assert list(request_for(tmp_path, chat).prompt_ids) == expected


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("gemma3", "ct-int4"), ("gemma4_moe", "modelopt-nvfp4"), ("gemma4_small", "ct-fp8-channel")],
)
def test_a_quantised_checkpoint_matches_transformers(tmp_path, family, recipe):
    sizes = {"num_hidden_layers": len(tiny_families()[family].keys["layer_types"])}
    folder, twin = save_quantized(family, tmp_path, recipe, **sizes)
    prompts = random_prompts([70, 5])
    engine = tiny_engine(folder, enforce_eager=True)
    assert engine.rank.runner.model.spec.quantization.quantized
    assert_matches(twin, prompts, generate(engine, prompts, 4))
