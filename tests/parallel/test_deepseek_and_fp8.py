"""Latent attention and FP8 on real rank processes, against transformers."""

from functools import partial

import pytest
import torch

from moesaic.core.sequence import SequenceRequest
from moesaic.core.step import StepPlan
from moesaic.engine.engine import Engine
from moesaic.kernels.reference.fp8 import to_fp8
from moesaic.kernels.token_formats import Fp8Tokens
from moesaic.parallel.dispatch import LocalDispatcher
from moesaic.quant.block_fp8 import BlockFp8
from tests.support import fake_flashinfer
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import (
    GREEDY,
    assert_matches,
    prefill_plan,
    random_prompts,
    run_all,
)
from tests.support.fp8 import save_fp8_checkpoint
from tests.support.quantizers import compressed, int4, save_quantized
from tests.support.rank_jobs import run_plans
from tests.support.ranks import start_ranks
from tests.support.steps import relative_error

LIMITS = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "kv_cache_tokens": 800}
BALANCING = {"enable_eplb": True, "eplb_step_interval": 2, "num_redundant_experts": 4}


def two_turns(rank, prompts):
    """Every shard takes as many steps, so that none waits for another."""
    engine, results = Engine(rank), []
    for turn in (prompts[:-1], prompts[-1:]):
        results += run_all(
            engine, [SequenceRequest(str(n), ids, 8, GREEDY) for n, ids in enumerate(turn)]
        )
    return results, engine.stats()


def check_group(folder, reference, layout, **options):
    with start_ranks(folder, layout, **LIMITS, **options) as ranks:
        scripts = [random_prompts([90, 3, 40], seed=seed) for seed in range(ranks.layout.dp)]
        scripts = [[*prompts, [*prompts[0], 5]] for prompts in scripts]
        replies = ranks.on_leaders(two_turns, scripts)
    for prompts, (results, _) in zip(scripts, replies, strict=True):
        assert results[-1].cached_tokens > 0
        assert_matches(reference, prompts, results)
    return [stats for _, stats in replies]


@pytest.mark.parametrize(("family", "layout"), [("deepseek_v32", "tp2"), ("qwen3_moe", "dp2")])
def test_fp8(tmp_path, family, layout):
    check_group(*save_fp8_checkpoint(family, tmp_path), layout)


def test_fp8_experts_move_with_their_scales(tmp_path):
    stats = check_group(*save_fp8_checkpoint("deepseek_v32", tmp_path), "dp2+ep", **BALANCING)
    assert sum(each.expert_moves for each in stats) > 0


@pytest.mark.parametrize("family", ["gpt_oss_mxfp4", "nemotron_h_latent"])
def test_experts_move_with_their_biases_and_in_a_latent_space(tmp_path, family):
    folder = save_tiny_checkpoint(family, tmp_path)
    stats = check_group(folder, tiny_model(family), "dp2+ep", enforce_eager=True, **BALANCING)
    assert sum(each.expert_moves for each in stats) > 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp8", "tp8xdp2+ep", "tp16", "tp16+ep"])
@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_5_moe"])
def test_fp8_at_the_flagships_layouts(tmp_path, family, layout):
    sizes = {"num_attention_heads": 16, "n_routed_experts": 16, "num_key_value_heads": 16}
    if family == "qwen3_5_moe":
        sizes = {"num_attention_heads": 16, "num_experts": 16, "linear_num_value_heads": 16}
    check_group(*save_fp8_checkpoint(family, tmp_path, sizes), layout, enforce_eager=True)


KIMI = compressed({r"\.experts\.": int4(32), "": None})
AS_PUBLISHED = {
    "glm4_moe": ("ct-fp8-channel", {}),
    "glm_moe_dsa": ("ct-fp8-block", {"num_hidden_layers": 4}),
    "minimax_m2": ("ct-fp8-block", {}),
    "kimi_k25": (KIMI, {"moe_intermediate_size": 96, "v_head_dim": 32}),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp2", "dp2+ep"])
@pytest.mark.parametrize("family", AS_PUBLISHED)
def test_v3s_relatives_in_their_published_formats(tmp_path, family, layout):
    recipe, sizes = AS_PUBLISHED[family]
    check_group(*save_quantized(family, tmp_path, recipe, **sizes), layout)


def send_fp8_on_the_cpu(backend, index):
    BlockFp8.token_format = lambda _self, _like: Fp8Tokens
    if backend == "flashinfer":
        fake_flashinfer.install(index)


def quantize_without_sending(_index):
    """As a GPU's experts do by themselves."""
    dispatch = LocalDispatcher.dispatch

    def quantizing(self, layer, tokens, *rest):
        values, scales, _ = to_fp8(tokens.hidden, 1)
        return dispatch(self, layer, tokens, *rest)._replace(
            tokens=tokens._replace(hidden=values, scales=scales)
        )

    LocalDispatcher.dispatch = quantizing


@pytest.mark.parametrize(
    ("backend", "layout"),
    [("collective", "dp2+ep"), ("flashinfer", "dp2+ep"), ("flashinfer", "tp2xdp2+ep")],
)
def test_tokens_travel_in_fp8(tmp_path, device_type, backend, layout):
    """Rounding to FP8 amplifies any difference before it.

    So only the last layer has experts, and the reference is one shard with the same `tp`.
    """
    folder, _ = save_fp8_checkpoint("deepseek_v32", tmp_path)
    on_cpu, options = device_type == "cpu", LIMITS | {"max_num_batched_tokens": 320}
    # The stand-in for FlashInfer cannot be captured.
    options |= {"enforce_eager": backend == "flashinfer"} if on_cpu else {"dtype": "bfloat16"}
    plans = [
        [
            (prefill_plan(random_prompts([n // 4] * 4, seed=n)) if n else StepPlan(), False)
            for n in shard
        ]
        for shard in ((12, 0, 320), (24, 12, 16))
    ]
    set_up = partial(send_fp8_on_the_cpu, backend) if on_cpu else None
    with start_ranks(
        folder, layout, device_type, set_up=set_up, all2all_backend=backend, **options
    ) as ranks:
        assert any(line.startswith("All-to-all of FP8 tokens") for line in ranks.logs)
        steps = ranks.on_leaders(run_plans, plans)
    set_up = quantize_without_sending if on_cpu else None
    options |= {"enforce_eager": True}
    with start_ranks(folder, f"tp{ranks.layout.tp}", device_type, set_up=set_up, **options) as lone:
        expected = [lone.on_leaders(run_plans, [shard])[0] for shard in plans]
    actual, expected = (
        torch.cat([step.logits for shard in each for step in shard]) for each in (steps, expected)
    )
    limit = 1e-4 if on_cpu else 2e-2
    assert all(error < limit for error in map(relative_error, actual, expected))
    if (
        on_cpu and backend == "collective"
    ):  # 24 rows of 256 bytes, 2 scales and 3 choices, and results
        assert steps[0][0].bytes_sent == 24 * (256 + 2 * 4 + 3 * 8 + 256 * 4)
