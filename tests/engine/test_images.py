"""Images through the engine give transformers' logits, however they are batched, cut or cached."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.engine.engine import Engine
from moesaic.engine.loop import EngineLoop
from moesaic.layers.vision.tower import VisionTower
from moesaic.runner.patches import positions
from tests.support.engines import assert_no_late_compiles, run_all, tiny_engine
from tests.support.fp8 import load_twin, quantize_checkpoint
from tests.support.vision import (
    GEMMAS,
    TEXT_ONLY,
    VISION_FAMILIES,
    picture,
    request_for,
    save_vision_checkpoint,
    transformers_forward,
    transformers_inputs,
)

# A step encodes 72 patches, which are 18 tokens.
LIMITS = {"max_num_batched_tokens": 72, "max_num_seqs": 6, "kv_cache_tokens": 2048}
SMALL, WIDE, LARGE = picture(24, 32), picture(75, 17), picture(90, 100)
CHAT = [["Look: ", LARGE, "and", SMALL], ["I see."], [WIDE, picture(1, 1), "And these?"]]


class Checked:
    def __init__(self, family, device, folder):
        self.folder, self.device = folder, device
        self.model = save_vision_checkpoint(family, folder)
        self.rank = tiny_engine(folder, device, **LIMITS).rank

    def run(self, engine, *chats, max_tokens=6):
        requests = [
            request_for(self.folder, chat, str(n), max_tokens, TEXT_ONLY)
            for n, chat in enumerate(chats)
        ]
        results = run_all(engine, requests)
        for chat, request, result in zip(chats, requests, results, strict=True):
            inputs = transformers_inputs(self.folder, chat)
            assert list(request.prompt_ids) == inputs["input_ids"][0].tolist()
            actual = torch.stack(result.logits).cpu()
            expected = transformers_forward(self.model, inputs, result.token_ids).logits[0]
            torch.testing.assert_close(actual, expected[:, : actual.shape[1]], atol=1e-3, rtol=0)
        assert engine.stats().used_pages == 0
        assert_no_late_compiles(engine)
        return results


@pytest.fixture(scope="module", params=VISION_FAMILIES)
def checked(request, device_type, tmp_path_factory):
    return Checked(request.param, device_type, tmp_path_factory.mktemp("model"))


@pytest.fixture
def engine(checked):
    return Engine(checked.rank)


def plans_of(engine, work):
    with mock.patch.object(engine.rank.runner, "launch", wraps=engine.rank.runner.launch) as launch:
        work()
    return [call.args[0] for call in launch.call_args_list]


def test_chats_and_texts_share_steps_and_images_straddle_them(checked, engine):
    chats = [["Only text. " * 3]], CHAT, [[SMALL]], [["More text"]], [[picture(40, 1), "?"]]
    plans = plans_of(engine, lambda: checked.run(engine, *chats))
    assert any(plan.merges and plan.decodes for plan in plans)
    assert engine.stats().eager_steps == 0


@pytest.fixture(scope="module", params=GEMMAS)
def gemma(request, device_type, tmp_path_factory):
    return Checked(request.param, device_type, tmp_path_factory.mktemp("model"))


def test_an_image_whose_tokens_see_each_other_is_never_cut(gemma):
    engine = Engine(gemma.rank)
    chats = [["Only text. " * 3]], CHAT, [[SMALL]], [["Longer text. " * 4, picture(300, 1), "?"]]
    plans = plans_of(engine, lambda: gemma.run(engine, *chats))
    assert any(plan.merges and plan.decodes for plan in plans)
    assert {merge.first for plan in plans for merge in plan.merges} == {0}
    assert engine.stats().eager_steps == 0


def test_such_an_image_may_be_resumed_after_a_prefix_hit_or_preemption(gemma):
    """Its first keys were made with all of it in view."""
    drafts = {"speculative_tokens": 2, "speculative_method": "ngram"}
    engine = tiny_engine(gemma.folder, gemma.device, **LIMITS | drafts | {"kv_cache_tokens": 192})
    chats = [[["Look:", SMALL, question]] for question in ("What?", "How?")]
    _, second = (gemma.run(engine, chat)[0] for chat in chats)
    [image] = request_for(gemma.folder, chats[1]).images
    assert image.start < second.cached_tokens < image.end
    gemma.run(engine, [["y" * 20]], [[WIDE]], max_tokens=80)
    assert engine.stats().preemptions > 0


def test_per_layer_embeddings_and_a_clipped_tower(tmp_path, device_type):
    """Its images are causal, so chunks cut them."""
    checked = Checked("gemma4_small", device_type, tmp_path)
    engine = tiny_engine(tmp_path, device_type, max_num_batched_tokens=40, max_num_seqs=2)
    plans = plans_of(engine, lambda: checked.run(engine, [[SMALL, "and", WIDE]], [["Text"]]))
    assert any(merge.first for plan in plans for merge in plan.merges)


def test_a_step_must_hold_such_an_image(gemma):
    with pytest.raises(StartupError, match=r"is 30, but .* an image's (36|70) tokens in one step"):
        tiny_engine(gemma.folder, max_num_batched_tokens=30)


@pytest.mark.parametrize("family", VISION_FAMILIES + GEMMAS)
def test_a_checkpoint_in_fp8_sees_images_too(tmp_path, family):
    checked = Checked(family, "cpu", tmp_path / "fp8")
    quantize_checkpoint(checked.folder, tmp_path / "twin")
    checked.model = load_twin(tmp_path / "twin")
    checked.run(tiny_engine(checked.folder, **LIMITS), CHAT)


def test_an_image_may_be_cut_at_any_token(checked):
    engine = tiny_engine(checked.folder, checked.device, max_num_batched_tokens=7, max_num_seqs=2)
    plans = plans_of(engine, lambda: checked.run(engine, [["A", picture(40, 30), SMALL, "B"]]))
    assert len({merge.first for plan in plans for merge in plan.merges}) > 2


def test_text_after_images_is_as_on_a_fresh_engine(checked, engine):
    checked.run(engine, [[SMALL]])
    checked.run(engine, [["As many tokens."]])


def test_the_tower_replays_whatever_images_fill_a_bucket(checked, engine):
    """One image, then two with as many patches in all."""
    with mock.patch.object(VisionTower, "forward", side_effect=AssertionError("it ran eagerly")):
        checked.run(engine, [[picture(32, 32)]])
        for each in engine.rank.runner.encoder.whole:
            each.fill_(1)
        checked.run(engine, [[picture(16, 32), picture(32, 16)]])
        checked.run(engine, [[picture(40, 24)]])


def test_another_image_changes_the_answer_and_the_same_one_hits(checked, engine):
    red, blue = (Image.new("RGB", (64, 64), colour) for colour in ("red", "blue"))
    chats = [[["What is this? " * 5, image, "Tell me. " * 8]] for image in (red, blue, red)]
    first, other, again = (checked.run(engine, chat)[0] for chat in chats)
    image = request_for(checked.folder, chats[0]).images[0]
    assert (first.logits[0] - other.logits[0]).abs().max() > 0.05
    assert other.cached_tokens <= image.start
    assert again.cached_tokens > image.end
    assert again.token_ids == first.token_ids


def test_a_chats_earlier_images_are_not_encoded_again(checked):
    engine = Engine(checked.rank, prefix_caching=False)
    checked.run(engine, CHAT[:1])
    encoded = engine.stats().images_encoded
    checked.run(engine, [*CHAT[:2], ["No more."]])
    assert engine.stats().images_encoded == engine.stats().image_hits == encoded > 0


def test_a_prefix_hit_may_end_inside_an_image(checked):
    """A short cache keeps only the first pages of a chat. Nor is the embedding there any more."""
    options = LIMITS | {"kv_cache_tokens": 400, "image_cache_tokens": 1}
    engine = tiny_engine(checked.folder, checked.device, **options)
    chat, other = [[picture(128, 128)]], picture(40, 8)
    chat_ids = request_for(checked.folder, [[other]]).prompt_ids
    checked.run(engine, chat, max_tokens=1)
    checked.run(engine, [["x" * (300 - len(chat_ids)), other]], max_tokens=1)
    before = engine.stats().images_encoded
    [result] = checked.run(engine, chat)
    assert engine.stats().images_encoded > before
    images = request_for(checked.folder, chat).images
    if engine.rank.runner.caches.recurrent:  # it has no snapshot there
        assert result.cached_tokens == 0
    else:
        assert images[0].start < result.cached_tokens < images[-1].end


def test_preemption_encodes_again_what_a_small_cache_has_lost(checked):
    tokens = len(request_for(checked.folder, [[picture(96, 96)]]).prompt_ids)
    options = LIMITS | {"kv_cache_tokens": 2 * tokens + 64, "image_cache_tokens": 1}
    engine = tiny_engine(checked.folder, checked.device, **options, enable_prefix_caching=False)
    checked.run(engine, *([[picture(96, 96, seed)]] for seed in range(2)), max_tokens=60)
    assert engine.stats().preemptions > 0


def test_streams_go_on_while_a_large_image_is_encoded(checked, engine):
    plans = plans_of(engine, lambda: checked.run(engine, [["Hi"]], [[LARGE]], max_tokens=12))
    encoding = [plan for plan in plans if plan.encode]
    assert len(encoding) >= 3
    assert all(plan.decodes for plan in encoding[1:])


def test_features_reach_the_last_layer_of_a_step_too_large_for_a_graph(tmp_path, device_type):
    """That layer's feed-forward runs only on each row's last token, here an image's."""
    model = save_vision_checkpoint("qwen3_vl", tmp_path)
    engine = tiny_engine(tmp_path, device_type, max_num_batched_tokens=2200, enforce_eager=True)
    chat = [["x" * 2050, SMALL]]
    request, inputs = request_for(tmp_path, chat, "0", 1), transformers_inputs(tmp_path, chat)
    end = request.images[0].end
    [result] = run_all(engine, [replace(request, prompt_ids=request.prompt_ids[:end])])
    inputs["input_ids"] = inputs["input_ids"][:, :end]
    expected = transformers_forward(model, inputs, result.token_ids).logits[0, 0]
    actual = result.logits[0].cpu()
    torch.testing.assert_close(actual, expected[: len(actual)], atol=1e-3, rtol=0)


@pytest.mark.parametrize("taps", [[1, 0], [0, 0], [3]], ids=str)
def test_taps_out_of_order_or_beyond_the_tower_are_refused(tmp_path, taps):
    save_vision_checkpoint("qwen3_vl", tmp_path)
    with pytest.raises(StartupError, match="deepstack_visual_indexes must rise"):
        tiny_engine(tmp_path, hf_overrides={"vision_config": {"deepstack_visual_indexes": taps}})


def test_an_abort_in_mid_image_spoils_nothing(checked, engine):
    engine.add([request_for(checked.folder, [[LARGE]], "gone")])
    engine.step()
    engine.abort(["gone"])
    checked.run(engine, [[SMALL, LARGE]])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_positions_are_transformers(family, tmp_path):
    model = save_vision_checkpoint(family, tmp_path)
    inputs, images = transformers_inputs(tmp_path, CHAT), request_for(tmp_path, CHAT).images
    ids, length = inputs["input_ids"], inputs["input_ids"].shape[1]
    kinds = (ids == model.config.image_token_id).int()
    expected = model.model.get_rope_index(ids, kinds, inputs["image_grid_thw"])[0][:, 0]
    for start, end in [(0, length), *((n, min(n + 20, length)) for n in range(0, length, 7))]:
        assert positions(images, start, end).tolist() == expected[:, start:end].tolist()


def test_a_shard_refuses_images_that_it_cannot_encode(checked, engine):
    request, loop = request_for(checked.folder, [[SMALL]]), EngineLoop(engine)
    image = request.images[0]
    for change in ({"patches": b"\0"}, {"start": 5000}, {"rows": 0}, {"rows": 999}):
        with pytest.raises(InvalidRequestError, match="has an image"):
            loop.submit([replace(request, images=[image._replace(**change)])])


@pytest.mark.parametrize("family", VISION_FAMILIES + GEMMAS)
def test_the_tower_can_be_left_out(family, tmp_path):
    save_vision_checkpoint(family, tmp_path)
    whole, blind = (tiny_engine(tmp_path, **LIMITS, language_model_only=x) for x in (False, True))
    assert "images" in whole.rank.memory.parts.keys() - blind.rank.memory.parts.keys()
    assert blind.rank.memory.parts["weights"] < whole.rank.memory.parts["weights"]
    request = request_for(tmp_path, [["Hello"]])
    (tmp_path / "preprocessor_config.json").write_text('{"do_resize": false}')
    with pytest.raises(StartupError, match="do_resize is False, which is not supported"):
        tiny_engine(tmp_path)
    assert tiny_engine(tmp_path, language_model_only=True, enforce_eager=True).info.vocab_size
    assert run_all(blind, [request])[0].token_ids == run_all(whole, [request])[0].token_ids


def test_a_checkpoint_without_its_tower_names_the_remedy(tmp_path):
    save_vision_checkpoint("qwen3_5", tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({name: x.clone() for name, x in tensors.items() if "visual" not in name}, path)
    with pytest.raises(StartupError, match=r"model\.visual.*--language-model-only"):
        tiny_engine(tmp_path)
