"""A prefill group and a decode group give one group's texts, whatever their layouts."""

import pytest

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import random_prompts
from tests.support.roles import (
    EAGER,
    assert_nothing_is_held,
    assert_same,
    complete,
    one_group,
    split,
)

MTP, TEXT = {"speculative_tokens": 2}, {"speculative_tokens": 2, "speculative_method": "ngram"}
STATES = {"state_slots": 12}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "layouts", "options"),
    [
        ("gpt_oss", "tp2 tp1", TEXT),
        ("deepseek_v4", "tp1 tp1", {}),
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
