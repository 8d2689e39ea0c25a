import pytest
import torch

from moesaic.kernels.reference import experts as reference
from moesaic.kernels.triton import experts
from tests.support.steps import assert_near


def routed(kernels, logits, top_k, token_rows, renormalize=True):
    ids = torch.full((len(logits), top_k), 999, dtype=torch.int32)
    weights = torch.full((len(logits), top_k), torch.nan)
    kernels.route(ids, weights, logits, token_rows, renormalize)
    return ids, weights


@pytest.mark.parametrize(("count", "top_k", "renormalize"), [(128, 8, True), (6, 3, False)])
def test_routing_matches_the_reference_with_ties_and_padding(
    device, dtype, count, top_k, renormalize
):
    logits = (2 * torch.randn(9, count)).round().to(dtype)
    logits[7:] = torch.nan
    token_rows = torch.tensor([0] * 7 + [-1] * 2)
    ids, weights = routed(experts, logits, top_k, token_rows, renormalize)
    expected_ids, expected_weights = routed(reference, logits, top_k, token_rows, renormalize)
    assert torch.equal(ids, expected_ids)
    assert_near(weights, expected_weights)
    assert (ids[7:] == -1).all()


def test_a_real_token_of_nans_still_picks_distinct_experts_that_exist(device, dtype):
    ids, _ = routed(experts, torch.full((1, 6), torch.nan, dtype=dtype), 3, torch.tensor([0]))
    assert ids.tolist() == [[0, 1, 2]]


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
    ids, weights = routed(reference, logits, top_k, token_rows)

    actual, expected = torch.full_like(x, torch.nan), torch.empty_like(x, dtype=torch.float32)
    experts.run_experts(actual, x, ids, weights, gate_up, down)
    reference.run_experts(expected, x.float(), ids, weights, gate_up.float(), down.float())
    assert_near(actual, expected)
