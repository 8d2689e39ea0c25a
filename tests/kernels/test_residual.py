"""The norms around a sublayer, the router's scales and the logit cap, against plain arithmetic."""

import pytest
import torch

from moesaic.kernels.reference import logits as reference_logits
from moesaic.kernels.reference import residual as reference
from moesaic.kernels.reference import routing as reference_routing
from moesaic.kernels.triton import logits, residual, routing
from moesaic.models.spec import RoutingSpec
from tests.support.steps import assert_near

IDS = ["triton", "reference"]


@pytest.mark.parametrize("kernels", [residual, reference], ids=IDS)
@pytest.mark.parametrize("width", [64, 2816])
@pytest.mark.parametrize(
    ("results", "inputs", "scaled"), [(1, 0, False), (1, 1, True), (1, 3, False), (2, 1, True)]
)
def test_a_sum_between_norms(dtype, kernels, width, results, inputs, scaled):
    def normed(x, gains):
        return torch.nn.functional.rms_norm(x.double(), (width,), gains.double(), 0.1)

    stream, *updates = torch.randn(1 + results, 5, width, dtype=dtype)
    after, before = torch.randn(2 * results - 1, width, dtype=dtype), torch.randn(inputs, width)
    update = sum(map(normed, updates, after))
    update = normed(update, after[2]) if results == 2 else update
    expected = (stream + 0.5 * update) * (0.7 if scaled else 1)
    out = torch.full((max(inputs, 1), 5, width), torch.nan, dtype=dtype)
    factor = torch.tensor([0.7]) if scaled else None
    kernels.add_normed(
        out, stream, stream, tuple(updates), tuple(after), 0.5, factor, tuple(before), 0.1
    )
    assert_near(stream, expected)
    for actual, gains in zip(out, before, strict=False):
        assert_near(actual, normed(expected, gains))


@pytest.mark.parametrize("kernels", [logits, reference_logits], ids=IDS)
def test_logits_are_capped(dtype, kernels):
    x = torch.randn(3, 2100, dtype=dtype) * torch.tensor([3, 30, 1e4], dtype=dtype)[:, None]
    expected = 30 * (x.double() / 30).tanh()
    kernels.cap_logits(x, 30.0)
    for actual, wanted in zip(x, expected, strict=True):
        assert_near(actual, wanted)


@pytest.mark.parametrize("kernels", [routing, reference_routing], ids=IDS)
@pytest.mark.usefixtures("device")
def test_the_router_scales_its_logits_and_each_expert(kernels):
    spec = RoutingSpec(experts=12, top_k=3, renormalize=True, logit_scale=0.1, expert_scales=True)
    scores, scales = 10 * torch.randn(7, 12), torch.rand(12)
    ids, weights = torch.empty(7, 3, dtype=torch.int32), torch.empty(7, 3)
    kernels.route(ids, weights, scores, None, torch.zeros(7, dtype=torch.int64), spec, scales)
    best, chosen = scores.topk(3)
    assert ids.tolist() == chosen.tolist()
    assert_near(weights, (best / 10).softmax(1) * scales[chosen])
