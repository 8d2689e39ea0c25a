"""Each activation, and the experts' biases, in every kernel that applies them."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.kernels.reference import dense as reference_dense
from moesaic.kernels.reference import experts as reference_experts
from moesaic.kernels.reference import fp8 as reference_fp8
from moesaic.kernels.triton import dense, experts, fp8, gated, narrow_experts, tiles
from moesaic.kernels.tuned_tiles import TileSizes
from moesaic.models.spec import GEGLU, RELU2, SWIGLU, Activation
from tests.kernels.test_fp8 import (
    FP8_ERROR,
    exact_rounding_in_the_interpreter,  # noqa: F401
    exact_tokens,
    random_matrix,
)
from tests.support.steps import assert_near, relative_error

CLAMPED = Activation("silu", slope=1.702, limit=1.5, up_shift=1.0)
ACTIVATIONS = {"swiglu": SWIGLU, "clamped": CLAMPED, "geglu": GEGLU, "relu2": RELU2}


def each_of(*names):
    return pytest.mark.parametrize("activation", [ACTIVATIONS[name] for name in names], ids=names)


def in_transformers(product, activation):
    if activation == RELU2:
        return ACT2FN["relu2"](product)
    gate, up = product.chunk(2, dim=-1)
    if activation == CLAMPED:
        interleaved = torch.stack((gate, up), dim=-1).flatten(-2)
        return GptOssExperts._apply_gate(SimpleNamespace(alpha=1.702, limit=1.5), interleaved)
    return ACT2FN["silu" if activation == SWIGLU else "gelu_pytorch_tanh"](gate) * up


@each_of(*ACTIVATIONS)
@pytest.mark.parametrize("width", [96, 14336])
@pytest.mark.parametrize("kernels", [dense, reference_dense], ids=["triton", "reference"])
def test_an_activation_matches_transformers(device, dtype, kernels, width, activation):
    product = 3 * torch.randn(3, activation.projections * width, dtype=dtype)
    out = torch.full((3, width), torch.nan, dtype=dtype)
    kernels.activate(out, product, activation)
    assert_near(out, in_transformers(product.float(), activation))


@each_of("clamped", "geglu", "relu2")
def test_a_dense_first_product_applies_it(device, dtype, activation):
    x = torch.randn(20, 40, dtype=dtype)
    weight = torch.randn(activation.projections * 24, 40, dtype=dtype) / 6
    expected = in_transformers(x.float() @ weight.float().T, activation)
    apart, fused = torch.full((2, 20, 24), torch.nan, dtype=dtype)
    dense.activated_linear(apart, x, weight, activation)
    assert_near(apart, expected)
    if activation.gated:
        gated.multiply(fused, x, weight, activation, TileSizes(16, 16, 32, 4, 2), 2)
        assert_near(fused, expected)


def biased_layer(activation, tokens, count, hidden, inner, group, dtype):
    """Return routed tokens, FP8 matrices, their extras, and the result by plain arithmetic."""
    height = activation.projections * inner
    matrices = (
        random_matrix(count, height, hidden, group=group),
        random_matrix(count, hidden, inner, group=128),
    )
    biases = (torch.randn(count, size, dtype=dtype) for size in (height, hidden))
    extras = ExpertExtras(activation, *biases)
    x, (weights, ids) = exact_tokens(tokens, hidden, dtype), torch.rand(tokens, count).topk(3)
    ids[::2, 1] = -1
    gate_up, down = (reference_fp8.from_fp8(each) for each in matrices)
    product = torch.einsum("th,enh->ten", x.float(), gate_up) + extras.gate_up_bias
    results = torch.einsum("ten,ehn->teh", in_transformers(product, activation), down)
    chosen = (results + extras.down_bias)[torch.arange(tokens)[:, None], ids]
    expected = (chosen * (weights * (ids >= 0))[..., None]).sum(1)
    return (x, ids.int(), weights), matrices, extras, expected


@each_of("clamped", "geglu", "relu2")
@pytest.mark.parametrize("tokens", [1, 9], ids=["vectors", "tiles"])
@pytest.mark.parametrize("kernels", ["reference", "triton", "reference_fp8", "triton_fp8"])
def test_experts_apply_it_between_their_biases(device, dtype, kernels, tokens, activation):
    dtype = torch.float32 if kernels.startswith("reference") else dtype
    (x, *routing), matrices, extras, expected = biased_layer(
        activation, tokens, 12, 136, 48, 16, dtype
    )
    out = torch.full_like(x, torch.nan)
    if kernels.endswith("fp8"):
        run = fp8 if kernels == "triton_fp8" else reference_fp8
        run.run_fp8_experts(out, x, None, *routing, *matrices, 1, extras)
    else:
        run = experts if kernels == "triton" else reference_experts
        floats = (reference_fp8.from_fp8(each).to(dtype) for each in matrices)
        run.run_experts(out, x, *routing, *floats, 1, extras)
    if kernels == "triton_fp8" and tokens > 1:  # which rounds between the products
        assert relative_error(out, expected) < FP8_ERROR
    else:
        assert_near(out, expected)


@pytest.mark.usefixtures("as_on_hopper")
def test_narrow_experts_add_their_bias(device, dtype, monkeypatch):
    for module in (tiles, narrow_experts):
        monkeypatch.setattr(module, "NARROW_SPAN", 128)
    narrow = mock.Mock(wraps=narrow_experts.project_down)
    monkeypatch.setattr(narrow_experts, "project_down", narrow)
    (x, *routing), matrices, extras, expected = biased_layer(RELU2, 130, 3, 128, 128, 128, dtype)
    out = torch.full_like(x, torch.nan)
    fp8.run_fp8_experts(out, x, None, *routing, *matrices, 1, extras)
    assert narrow.called == tiles.is_hopper(device)
    assert relative_error(out, expected) < FP8_ERROR
