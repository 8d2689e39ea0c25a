"""Which dispatcher a group takes, what it sends, and what it does with a wrong R."""

from functools import partial

import pytest
import torch

from moesaic.core.step import GraphMode, StepPlan, StepShape
from moesaic.layers import moe
from moesaic.parallel.dispatch import MAX_FIXED_R
from tests.support import fake_flashinfer
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import prefill_plan, random_prompts, tiny_engine
from tests.support.rank_jobs import run_plans
from tests.support.ranks import RankError, start_ranks

HIDDEN, TOP_K, EXPERTS = 64, 3, 8
LARGE = {"max_num_batched_tokens": 2100, "max_num_seqs": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_tiny_checkpoint("granitemoe", folder, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def alone(folder):
    return tiny_engine(folder, enforce_eager=True, **LARGE).rank


def prefill(ranks, alone, counts):
    """Check one prompt a shard against a single rank, and return the prompts and the steps."""
    prompts = random_prompts(counts)
    plans = [prefill_plan([prompt]) if prompt else StepPlan() for prompt in prompts]
    steps = [step for [step] in ranks.on_leaders(run_plans, [[(plan, False)] for plan in plans])]
    expected = run_plans(alone, [(plan, True) for plan in plans])
    actual, expected = (torch.cat([step.logits for step in each]) for each in (steps, expected))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    return prompts, steps


def small_chunks(_index):
    moe.MAX_EXPERT_ROWS = 1000


def test_one_shard_past_the_largest_bucket_makes_all_eager(folder, alone):
    with start_ranks(folder, "tp2xdp2+ep", set_up=small_chunks, **LARGE) as ranks:
        for counts, mode in (((3, 2048), "piecewise"), ((3, 2049), "eager"), ((2049, 0), "eager")):
            _, steps = prefill(ranks, alone, counts)
            assert [step.shape for step in steps] == [StepShape(GraphMode(mode), max(counts))] * 2


def experts_by_transformers(prompt):
    """For each layer, the experts of each token."""
    model, chosen = tiny_model("granitemoe", max_position_embeddings=4096), []
    for layer in model.model.layers:
        router = layer.block_sparse_moe.router
        router.register_forward_pre_hook(
            lambda router, args: chosen.append((args[0] @ router.weight.T).topk(TOP_K).indices)
        )
    model(torch.tensor([prompt]))
    return chosen


def bytes_by_rank(rank, _):
    return rank.topology.world.bytes_sent


@pytest.mark.parametrize(("layout", "tp"), [("dp4+ep", 1), ("tp2xdp2+ep", 2)])
def test_a_large_step_sends_a_token_once_to_each_rank_that_needs_it(folder, alone, layout, tp):
    row, result, tokens = 4 * HIDDEN + 8 * TOP_K, 4 * HIDDEN, 600  # in the bucket of 640
    with start_ranks(folder, layout, max_num_batched_tokens=640, max_num_seqs=8) as ranks:

        def sent_for(count):
            before = sum(ranks.on_all(bytes_by_rank))
            prompts, _ = prefill(ranks, alone, [count] + [0] * (4 // tp - 1))
            return prompts[0], sum(ranks.on_all(bytes_by_rank)) - before

        prompt, sent = sent_for(tokens)
        senders = torch.arange(tokens) // (640 // tp)
        trips = sum(
            len(set((experts // (EXPERTS // 4)).tolist()) - {sender})
            for layer in experts_by_transformers(prompt)
            for experts, sender in zip(layer, senders.tolist(), strict=True)
        )
        pairs_of_ranks, layers = 4 * 3, 2
        assert sent == trips * (row + result) + layers * pairs_of_ranks * 8  # and the row counts
        assert sent < layers * pairs_of_ranks * (640 // tp) * (row + result) / 3

        _, sent = sent_for(MAX_FIXED_R * tp)
        assert sent == layers * pairs_of_ranks * MAX_FIXED_R * (row + result)


def replay(rank, bucket):
    rank.launch(prefill_plan([[1, 2, 3]]), StepShape(GraphMode.PIECEWISE, bucket))


def test_the_cpu_notices_ranks_in_different_buckets(folder):
    with (
        start_ranks(folder, "dp2+ep", max_num_batched_tokens=32) as ranks,
        pytest.raises(RankError, match=r"disagree on R: \[16, 32\]"),
    ):
        ranks.on_leaders(replay, [16, 32])


def dispatcher_line(ranks):
    [line] = [line for line in ranks.logs if line.startswith("All-to-all")]
    return line


@pytest.mark.parametrize(
    ("layout", "options", "reason"),
    [
        ("dp2+ep", {}, "the ranks run on the CPU"),
        ("dp2+ep", {"all2all_backend": "collective"}, "it was asked for"),
        ("dp2", {}, "every rank needs every token without --enable-expert-parallel"),
    ],
)
def test_the_choice_is_logged_with_its_reason(folder, layout, options, reason):
    with start_ranks(folder, layout, enforce_eager=True, **options) as ranks:
        assert dispatcher_line(ranks) == f"All-to-all: gloo, since {reason}"


def test_forcing_flashinfer_where_it_cannot_run_is_an_error(folder):
    with (
        pytest.raises(RankError, match="flashinfer cannot be used, since the ranks run on the CPU"),
        start_ranks(folder, "dp2+ep", all2all_backend="flashinfer"),
    ):
        pass


@pytest.mark.parametrize("stage", ["build", "open"])
def test_all_ranks_fall_back_if_flashinfer_fails_on_one(folder, alone, stage):
    set_up = partial(fake_flashinfer.install, failing_stage=stage)
    with start_ranks(folder, "dp2+ep", enforce_eager=True, set_up=set_up) as ranks:
        assert "gloo, since FlashInfer failed on rank 1 (RuntimeError: no" in dispatcher_line(ranks)
        prefill(ranks, alone, (5, 17))


def test_the_flashinfer_dispatcher_keeps_to_its_contract(folder, alone):
    set_up = fake_flashinfer.install
    with start_ranks(folder, "tp2xdp2+ep", enforce_eager=True, set_up=set_up) as ranks:
        assert dispatcher_line(ranks).startswith("All-to-all: FlashInfer, since")
        for counts in ((5, 17), (0, 9), (64, 1), (512, 3)):
            prefill(ranks, alone, counts)
