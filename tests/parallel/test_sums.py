"""A shard's sums: the fused all-reduce's check at start, and sampling that is shared out."""

from dataclasses import astuple
from functools import partial

import pytest
import torch

from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.runner.sampler import row_shares
from tests.support import fake_flashinfer
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import prefill_plan, random_prompts, tiny_engine
from tests.support.rank_jobs import run_plans, run_turns
from tests.support.ranks import RankError, start_ranks

SHAPE = {"use_sliding_window": False}  # with a gated shared expert
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 32}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_checkpoint("qwen2_moe", tmp_path_factory.mktemp("model"), **SHAPE)


def choice(ranks):
    [line] = [line for line in ranks.logs if line.startswith("All-reduce")]
    return line


def assert_transformers_logits(ranks, lengths):
    for prompt in random_prompts(lengths):
        steps = ranks.on_leaders(run_plans, [[(prefill_plan([prompt]), False)]] * ranks.layout.dp)
        expected = tiny_model("qwen2_moe", **SHAPE)(torch.tensor([prompt])).logits[:, -1]
        for [step] in steps:
            torch.testing.assert_close(step.logits, expected, atol=5e-4, rtol=0)


def fused_calls(rank, _):
    fused = rank.topology.shard.fused
    return fused and fused.all_reduce.__wrapped__.__self__.calls.copy()


@pytest.mark.parametrize("layout", ["tp2", pytest.param("tp2xdp2+ep", marks=pytest.mark.slow)])
def test_small_steps_fuse_each_sum_with_its_norm_and_large_ones_none(folder, layout):
    with start_ranks(folder, layout, set_up=fake_flashinfer.install_all_reduce, **SMALL) as ranks:
        assert choice(ranks).startswith("All-reduce: FlashInfer up to 24 tokens")
        before = ranks.on_all(fused_calls)
        assert_transformers_logits(ranks, [5, 24, 25])
        after = ranks.on_all(fused_calls)
    sublayers = 2 * tiny_model("qwen2_moe").config.num_hidden_layers
    for earlier, later in zip(before, after, strict=True):
        assert later - earlier == {"plain": 2, "fused": 2 * sublayers}  # plain for the embedding


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("load", "rank 1 (RuntimeError: no link)"),
        ("gain", "rank 1 (RuntimeError: eagerly, its results differ"),
        ("graph", "rank 1 (RuntimeError: in a graph, its results differ"),
        pytest.param("open", "rank 1 (RuntimeError: no link)", marks=pytest.mark.slow),
        pytest.param("waits", "rank ", marks=pytest.mark.slow),
    ],
)
def test_all_ranks_fall_back_if_it_fails_on_one(folder, fault, reason):
    set_up = partial(fake_flashinfer.install_all_reduce, fault=fault)
    with start_ranks(folder, "tp2", set_up=set_up, enforce_eager=True, **SMALL) as ranks:
        assert f"gloo, since FlashInfer failed on {reason}" in choice(ranks)
        assert ranks.on_all(fused_calls) == [None, None]
        assert_transformers_logits(ranks, [5])


@pytest.mark.slow
def test_a_kernel_that_cannot_be_ended_stops_the_start_and_names_the_way_out(folder):
    set_up = partial(fake_flashinfer.install_all_reduce, fault="stuck")
    with (
        pytest.raises(RankError, match=r"holds the GPU\. Pass --disable-custom-all-reduce"),
        start_ranks(folder, "tp2", set_up=set_up, **SMALL),
    ):
        pass
    options = SMALL | {"disable_custom_all_reduce": True, "enforce_eager": True}
    with start_ranks(folder, "tp2", set_up=set_up, **options) as ranks:
        assert choice(ranks) == "All-reduce: gloo, since it was asked for"


@pytest.mark.gpu
def test_flashinfers_all_reduce_matches_nccl_in_graphs(tmp_path):
    """The start itself compares them. It needs `moesaic precompile`."""
    folder = save_tiny_checkpoint("qwen2_moe", tmp_path, hidden_size=1024, **SHAPE)
    steps = [(prefill_plan(random_prompts([5, 9])), False), (prefill_plan([], decodes=2), False)]
    logits = []
    for disabled in (False, True):
        options = SMALL | {"dtype": "bfloat16", "disable_custom_all_reduce": disabled}
        with start_ranks(folder, "tp2", "cuda", **options) as ranks:
            assert choice(ranks).startswith("All-reduce: " + ("NCCL" if disabled else "FlashInfer"))
            logits.append(ranks.on_leaders(run_plans, [steps])[0][0].logits)
    assert (logits[0] - logits[1]).std() < logits[1].std() / 10


def test_shares_cover_each_row_once_and_start_aligned():
    for ranks in (2, 3, 8):
        assert row_shares(15, ranks) is None
        for rows in range(16, 300):
            shares = row_shares(rows, ranks)
            assert [row for share in shares for row in range(rows)[share]] == list(range(rows))
            assert all(share.start % 4 == 0 for share in shares if share.stop > share.start)


def blocks_of_20_rows(_index):
    from moesaic.core.step import Capacity

    Capacity.sampled_at_once = 20


@pytest.mark.parametrize(
    ("layout", "set_up"),
    [("tp2", blocks_of_20_rows), pytest.param("tp4", None, marks=pytest.mark.slow)],
)
def test_shared_out_sampling_gives_one_ranks_tokens_and_logprobs(
    folder, device_type, layout, set_up
):
    options = [
        {"temperature": 0},
        {"top_p": 0.9, "logprobs": 3},
        {"top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
        {"min_p": 0.1, "repetition_penalty": 1.3, "logprobs": 0},
        {"logit_bias": ((7, 4.0),), "logprobs": 20},
    ]
    requests = [
        SequenceRequest(
            str(n),
            prompt,
            2 + n % 4,
            SamplingParams(seed=n, **options[n % 5]),
            prompt_logprobs=None if n else 2,
        )
        for n, prompt in enumerate(random_prompts([38] + [1] * 22))
    ]
    limits = {"max_num_seqs": 24, "max_num_batched_tokens": 64}
    with start_ranks(folder, layout, device_type, set_up=set_up, **limits) as ranks:
        [actual] = ranks.on_leaders(run_turns, [[requests]])
    expected = run_turns(tiny_engine(folder, enforce_eager=True, **limits).rank, [requests])
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        entries = (filter(None, each.prompt_logprobs + each.logprobs) for each in (ours, theirs))
        for entry, alone in zip(*entries, strict=True):
            (chosen, top), (chosen_alone, top_alone) = astuple(entry), astuple(alone)
            assert chosen == pytest.approx(chosen_alone, abs=5e-4)
            assert dict(top) == pytest.approx(dict(top_alone), abs=5e-4)
    assert len(actual[0].prompt_logprobs) > 30
