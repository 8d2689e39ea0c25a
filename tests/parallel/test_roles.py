"""A prefill group and a decode group give one group's texts, whatever their layouts."""

from functools import partial

import pytest
import torch

from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.drafters import Design, Drafter
from tests.support.engines import generate, random_prompts, tiny_engine
from tests.support.roles import (
    EAGER,
    SIZES,
    assert_nothing_is_held,
    assert_same,
    before_reads,
    cached_pages,
    complete,
    one_group,
    own_pid,
    served_pages,
    split,
    transfers,
    use_transport,
)
from tests.support.vision import five_turns, openai_messages, save_vision_checkpoint

MTP, TEXT = {"speculative_tokens": 2}, {"speculative_tokens": 2, "speculative_method": "ngram"}
STATES = {"state_slots": 12}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "layouts", "options"),
    [
        ("gpt_oss", "tp2 tp1", TEXT),
        slow("deepseek_v4", "tp1 tp1", {}),
        slow("deepseek_v3", "tp1 tp2", {}),
        slow("llama", "tp2 tp1", {"kv_cache_dtype": "fp8"}),
        slow("llama", "tp1 tp4", TEXT),
        slow("llama", "tp4 tp2", {}),
        slow("llama", "tp2 dp2", {"enforce_eager": False}),
        slow("mistral", "tp1 tp2", {}),
        slow("gemma4_small", "tp2 tp1", {}),
        slow("deepseek_v32", "tp2 dp2+ep", {}),
        slow("deepseek_v4", "tp2 dp2+ep", {}),
        slow("qwen3_5_moe", "tp2 tp1", MTP | STATES),
        slow("qwen3_5_moe", "tp2+ep tp4", MTP | STATES),
        slow("nemotron_h", "tp1 tp2", STATES),
        slow("glm5_next", "tp2 tp1", MTP | STATES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_two_turns_of_a_chat(tmp_path, device_type, family, layouts, options):
    folder = save_tiny_checkpoint(family, tmp_path)
    with (
        one_group(folder, device_type, **options) as alone,
        split(folder, layouts.split(), device_type, **EAGER | options) as (stack, prefill, decode),
    ):
        [text] = random_prompts([250], stack.router.info.vocab_size)
        for length in (150, 250):
            assert_same(complete(stack, text[:length]), complete(alone, text[:length]))
        assert decode.count(stack, "transfers") == 2
        assert decode.count(stack, "failed_transfers") == 0
        # Each turn has the rest of a page and its first token left. What the first left is a hit.
        hits = decode.count(stack, "host_hit_tokens"), decode.count(stack, "device_hit_tokens")
        assert hits == (240, 144)
        assert prefill.count(stack, "step_tokens") == 150 + 250 - 144
        assert_nothing_is_held(stack)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "eagle3", "dflash"])
def test_a_drafters_pages_move_too(tmp_path, device_type, method):
    """No text would show it if they did not."""
    if method == "mtp":
        folder, options = save_tiny_checkpoint("qwen3_5_moe", tmp_path), MTP | STATES
    else:
        (target := tiny_model("qwen3_moe")).save_pretrained(folder := tmp_path / "target")
        options = {"speculative_model": Drafter(Design(method), target).save(tmp_path / "drafter")}
    [prompt], alone = (
        random_prompts([100]),
        tiny_engine(folder, device_type, **SIZES | EAGER | options),
    )
    [expected] = generate(alone, [prompt], 12)
    with split(folder, ["tp2", "tp1"], device_type, **EAGER | options) as (stack, _, decode):
        assert complete(stack, prompt)["choices"][0]["token_ids"] == expected.token_ids
        assert decode.count(stack, "host_hit_tokens") == 96
        assert stack.metric("moesaic_draft_tokens_total") > 0
        [pages] = decode.ranks.on_leaders(served_pages, [prompt])
    torch.testing.assert_close(pages, cached_pages(alone, prompt), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layouts", "options"),
    [
        ("qwen3_5_moe", "tp2 tp1", MTP | STATES),
        ("qwen3_vl", "tp1 tp2", {}),
        ("gemma3", "tp2 tp1", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_chat_with_images(tmp_path, device_type, family, layouts, options):
    save_vision_checkpoint(family, tmp_path)
    options = options | {"max_num_batched_tokens": 320}
    ask = {"messages": openai_messages(five_turns()[1]), "max_tokens": 8, "temperature": 0}
    ask |= {"logprobs": True, "extra_body": {"ignore_eos": True, "allowed_token_ids": [*b"abcd"]}}
    with (
        one_group(tmp_path, device_type, **options) as alone,
        split(tmp_path, layouts.split(), device_type, **EAGER | options) as (stack, _, decode),
    ):
        ours, theirs = (each.chat(**ask).choices[0] for each in (stack, alone))
        assert ours.message == theirs.message
        scores = [[each.logprob for each in choice.logprobs.content] for choice in (ours, theirs)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)
        assert (decode.count(stack, "transfers"), decode.count(stack, "images_encoded")) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["^tcp", "tcp"])
@pytest.mark.parametrize("how", ["kill", "suspend"])
def test_a_rank_fails_as_its_pages_are_about_to_be_read(tmp_path, transport, how):
    """It is a follower, so that its shard still lends them."""
    folder, set_up = save_tiny_checkpoint("llama", tmp_path), partial(use_transport, transport)
    first, second = random_prompts([100, 100])
    with (
        one_group(folder) as alone,
        split(folder, ["tp2", "tp1"], set_up=set_up, **EAGER) as (stack, prefill, decode),
    ):
        assert_same(complete(stack, first), complete(alone, first))
        assert decode.count(stack, "transfers") == 1
        [_, pid] = prefill.ranks.on_all(own_pid)
        decode.ranks.on_leaders(before_reads, [(pid, how)])
        assert_same(complete(stack, second), complete(alone, second))
        # Where the kernel allows it, a process that stands still can be read without its help.
        may_be_read = (transport, how) == ("^tcp", "suspend")
        assert transfers(stack, decode) in ([(1, 1), (2, 0)] if may_be_read else [(1, 1)])
