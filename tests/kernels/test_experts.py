from dataclasses import replace

import pytest
import torch

from moesaic.kernels.expert_inputs import SWIGLU_ONLY
from moesaic.kernels.reference import experts as reference
from moesaic.kernels.reference import fp8 as reference_fp8
from moesaic.kernels.reference import routing as reference_routing
from moesaic.kernels.triton import experts, fp8, routing, tiles, vectors
from moesaic.models.spec import RoutingSpec
from tests.support.steps import assert_near


def routed(kernels, logits, top_k, token_rows, bias=None, **options):
    config = replace(RoutingSpec(experts=logits.shape[1], top_k=top_k, renormalize=True), **options)
    ids = torch.full((len(logits), top_k), 999, dtype=torch.int32)
    weights = torch.full((len(logits), top_k), torch.nan)
    kernels.route(ids, weights, logits, bias, token_rows, config)
    return ids, weights


@pytest.mark.parametrize(
    ("count", "top_k", "options"),
    [
        (128, 8, {}),
        (6, 3, {"renormalize": False}),
        (160, 6, {"renormalize": False, "groups": 8, "top_groups": 3, "scale": 16}),
        (256, 8, {"corrected": True, "groups": 8, "top_groups": 4, "scale": 2.5}),
        (15, 4, {"corrected": True, "groups": 3, "top_groups": 1}),
        (384, 8, {"corrected": True}),
    ],
)
def test_routing_matches_the_reference_with_ties_and_padding(device, dtype, count, top_k, options):
    logits = (2 * torch.randn(9, count)).round().to(dtype)
    logits[7:] = torch.nan
    bias = torch.randint(-9, 2, (count,)) / 7 if "corrected" in options else None
    arguments = (logits, top_k, torch.tensor([0] * 7 + [-1] * 2), bias)
    ids, weights = routed(routing, *arguments, **options)
    expected_ids, expected_weights = routed(reference_routing, *arguments, **options)
    assert torch.equal(ids, expected_ids)
    assert_near(weights, expected_weights)
    assert (ids[7:] == -1).all()


@pytest.mark.parametrize("bias", [False, True])
def test_a_real_token_of_nans_still_picks_distinct_experts_that_exist(device, dtype, bias):
    logits, rows = torch.full((1, 6), torch.nan, dtype=dtype), torch.tensor([0])
    options = {"bias": torch.zeros(6), "corrected": True, "groups": 3, "top_groups": 2}
    assert routed(routing, logits, 3, rows, **options if bias else {})[0].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("tokens", [1, 4, 5, 64, 200, 600, 3000])
@pytest.mark.parametrize("skewed", [False, True])
def test_experts_match_the_reference(device, dtype, tokens, skewed):
    count, top_k, hidden, inner = 128, 8, 2048, 768
    if device.type == "cpu":  # no size divides a tile
        count, top_k, hidden, inner, tokens = 9, 2, 72, 40, tokens // 5 + 1
    gate_up = torch.randn(count, 2 * inner, hidden, dtype=dtype) * hidden**-0.5
    down = torch.randn(count, hidden, inner, dtype=dtype) * inner**-0.5
    x, logits = torch.randn(tokens, hidden, dtype=dtype), torch.randn(tokens, count)
    logits[:, -1] += 4 * skewed
    token_rows = torch.where(torch.arange(tokens) % 4 == 3, -1, 0)
    x[token_rows < 0] = torch.nan
    ids, weights = routed(reference_routing, logits, top_k, token_rows)

    actual, expected = torch.full_like(x, torch.nan), torch.empty_like(x, dtype=torch.float32)
    experts.run_experts(actual, x, ids, weights, gate_up, down)
    reference.run_experts(expected, x.float(), ids, weights, gate_up.float(), down.float())
    assert_near(actual, expected)


@pytest.mark.parametrize("crowded", [False, True], ids=["even", "crowded"])
@pytest.mark.parametrize("in_fp8", [False, True], ids=["16 bits", "fp8"])
def test_rows_that_no_peer_sent_are_neither_read_nor_written(
    device, dtype, as_on_hopper, in_fp8, crowded
):
    """Crowded, a rank gets several times its share, so its programs take several tiles each."""
    count, top_k, spread, tokens, hidden, inner = 8, 8, 32, 256, 7168, 2048
    if device.type == "cpu":
        count, top_k, spread, tokens, hidden, inner = 2, 2, 16, 100, 128, 128
    stacks = [
        torch.randn(count, *size) / size[1] ** 0.5
        for size in ((2 * inner, hidden), (hidden, inner))
    ]
    stacks = [reference_fp8.to_fp8(each, 128) if in_fp8 else each.to(dtype) for each in stacks]
    x, (weights, ids) = (
        torch.randn(tokens, hidden, dtype=dtype),
        torch.rand(tokens, count).topk(top_k),
    )
    ids = torch.where(torch.rand(ids.shape) < (0.7 if crowded else 1 / spread), ids, -1).int()
    x[unsent := (ids < 0).all(1)] = torch.nan

    def run(spread):
        out = torch.full_like(x, 7)
        if in_fp8:
            fp8.run_fp8_experts(out, x, None, ids, weights, *stacks, spread, tilings=tilings)
        else:
            experts.run_experts(out, x, ids, weights, *stacks, spread, tilings=tilings)
        return out

    tilings = tiles.choose_tilings(8, stacks[1].values if in_fp8 else stacks[1])
    rows = tilings[0].rows
    needed = sum(-(-int((ids == each).sum()) // rows) for each in range(count))
    assert (needed > experts.row_tiles_to_launch(ids.numel(), count, rows, spread)) == crowded
    actual, expected = run(spread), run(1)
    assert unsent.any()
    assert (actual[unsent] == 7).all()
    assert torch.equal(actual[~unsent], expected[~unsent])


def test_one_token_may_have_more_experts_than_a_program_reads_at_once(device, dtype):
    gate_up, down = torch.randn(48, 32, 8, dtype=dtype) / 3, torch.randn(48, 8, 16, dtype=dtype) / 4
    x, (weights, ids) = torch.randn(1, 8, dtype=dtype), torch.rand(1, 48).topk(11)
    ids[0, 9] = -1
    actual, expected = torch.full_like(x, torch.nan), torch.empty(1, 8)
    experts.run_experts(actual, x, ids.int(), weights, gate_up, down)
    reference.run_experts(expected, x.float(), ids, weights, gate_up.float(), down.float())
    assert_near(actual, expected)


@pytest.mark.parametrize("in_fp8", [False, True], ids=["16 bits", "fp8"])
@pytest.mark.parametrize("tokens", [2, 4])
def test_verify_rows_that_share_experts(device, dtype, tokens, in_fp8):
    count, top_k, hidden, inner = (9, 8, 2048, 512) if device.type == "cuda" else (3, 2, 16, 16)
    stacks = [torch.randn(count, *size) / 9 for size in ((2 * inner, hidden), (hidden, inner))]
    stacks = [each.to(dtype) for each in stacks]
    exact = [each.float() for each in stacks]
    if in_fp8:
        stacks = [reference_fp8.to_fp8(each, 16) for each in exact]
        exact = list(map(reference_fp8.from_fp8, stacks))
    x, (weights, ids) = (
        torch.randn(tokens, hidden, dtype=dtype),
        torch.rand(tokens, count).topk(top_k),
    )
    ids[3:4], x[3:4] = -1, torch.nan  # a row without a draft
    actual, expected = torch.full_like(x, torch.nan), torch.empty(x.shape)
    vectors.run_experts(actual, x, ids.int(), weights, *stacks, SWIGLU_ONLY)
    reference.run_experts(expected, x.float(), ids, weights, *exact)
    assert_near(actual, expected)
