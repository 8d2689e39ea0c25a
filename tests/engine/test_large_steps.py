"""In a step too large for a graph, the last feed-forward layer runs only the tokens that matter."""

from unittest import mock

import pytest

from moesaic.graphs.buckets import MAX_PIECEWISE_BUCKET
from moesaic.kernels import ops
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import (
    assert_matches,
    assert_no_late_compiles,
    generate,
    random_prompts,
    reference_logits,
    tiny_engine,
)

STEP = MAX_PIECEWISE_BUCKET + 16
LIMITS = {"max_num_batched_tokens": STEP, "max_num_seqs": 48, "enforce_eager": True}


def engine_and_last_layers_sizes(family, folder, device, **settings):
    engine = tiny_engine(save_tiny_checkpoint(family, folder), device, **LIMITS, **settings)
    sizes, last = [], engine.rank.runner.model.stack.sublayers[-1].op
    last = getattr(last, "router", last)  # experts are run by `paced`, which has no hooks
    last.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    return engine, sizes


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "olmo2",
        "granitemoe",
        "qwen3_5_moe",
        "deepseek_v32",
        "deepseek_v4",
        "nemotron_h",
        "gemma4_moe",
        "gemma4_small",
    ],
)
def test_whole_prompts_a_chunk_and_decodes_match_transformers(tmp_path, device_type, family):
    engine, sizes = engine_and_last_layers_sizes(family, tmp_path, device_type)
    prompts = random_prompts([100] * 42)
    assert_matches(tiny_model(family), prompts, generate(engine, prompts, 2))
    assert sizes[:2] == [21, 42]
    assert_no_late_compiles(engine)


def test_the_last_layer_attends_only_for_them(tmp_path):
    engine, _ = engine_and_last_layers_sizes("llama", tmp_path, "cpu")
    with mock.patch.object(ops, "prompt_attention", wraps=ops.prompt_attention) as whole:
        generate(engine, random_prompts([103] * 20), 1)
    assert whole.call_count == engine.rank.runner.model.spec.num_layers - 1


def test_prompt_logprobs_need_every_token(tmp_path):
    engine, sizes = engine_and_last_layers_sizes("llama", tmp_path, "cpu")
    prompts = random_prompts([100] * 21)
    result = generate(engine, prompts, 1, prompt_logprobs=0)[0]
    first, *rest = prompts[0]
    logprobs = reference_logits(tiny_model("llama"), [first], rest).log_softmax(1)
    expected = logprobs[range(len(rest)), rest].tolist()
    assert [each.sampled for each in result.prompt_logprobs] == pytest.approx(expected, abs=5e-4)
    assert sizes[0] == STEP


def test_so_does_a_draft_head(tmp_path):
    engine, sizes = engine_and_last_layers_sizes(
        "qwen3_5_moe", tmp_path, "cpu", speculative_tokens=1
    )
    generate(engine, random_prompts([100] * 21), 1)
    assert sizes[0] == STEP
