"""The 4-bit kernels beside float32 products of the same weights. Gluon has no interpreter."""

from functools import partial

import pytest
import torch

from moesaic.core.quantization import MXFP4, NVFP4, Codebook, int4
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.kernels.inputs import FP8
from moesaic.kernels.reference import four_bit as reference
from moesaic.kernels.triton import four_bit, tiles
from moesaic.kernels.triton.four_bit import shapes
from moesaic.models.spec import GEGLU, RELU2, SWIGLU, Activation
from tests.support.steps import relative_error

pytestmark = pytest.mark.gpu
BF16, FP16 = torch.bfloat16, torch.float16
CLAMPED = Activation("silu", slope=1.702, limit=1.5, up_shift=1.0)
INT4, AWQ = int4(128, zero_points=False), int4(64, zero_points=True)
ERROR = {BF16: 2**-7, FP16: 2**-10, torch.float32: 1e-5}  # a few roundings of the type


@pytest.fixture(autouse=True)
def _on_the_card():
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield


@pytest.fixture
def hopper(request, monkeypatch):
    """If false, choose the tiles of other cards."""
    if not request.param:
        monkeypatch.setattr(tiles, "is_hopper", lambda _: False)
    shapes.choose_dense.cache_clear()
    yield
    shapes.choose_dense.cache_clear()


def random_matrix(scheme, *shape):
    return reference.to_four_bit(torch.randn(shape) * shape[-1] ** -0.5, scheme)


def assert_matches(kernel, exact, x, width):
    """It must also write nothing past its last row, and give the same bits again."""
    room, expected = x.new_full((len(x) + 1, width), torch.nan), torch.empty(len(x), width)
    kernel(room[:-1], x)
    exact(expected, x.float())
    assert relative_error(room[:-1], expected) < ERROR[x.dtype]
    assert room[-1].isnan().all()
    kernel(again := torch.empty_like(room[:-1]), x)
    assert torch.equal(again, room[:-1])


@pytest.mark.parametrize(
    ("scheme", "dtype", "width", "depth", "activation", "hopper"),
    [
        (INT4, BF16, 1096, 4096, None, True),
        (AWQ, FP16, 712, 1344, SWIGLU, True),
        (MXFP4, BF16, 2880, 1440, None, True),
        (NVFP4, BF16, 520, 2064, RELU2, True),
        (AWQ, BF16, 264, 2112, GEGLU, False),
        (NVFP4, FP16, 64, 48, None, False),
        (INT4, BF16, 12, 256, None, True),  # these two are dequantised first
        (MXFP4, torch.float32, 64, 96, SWIGLU, True),
    ],
    indirect=["hopper"],
)
def test_a_linear_layer(scheme, dtype, width, depth, activation, hopper):
    height = width * (activation.projections if activation else 1)
    weight, bias = random_matrix(scheme, height, depth), torch.randn(height).to(dtype)
    for tokens in (1, 13, 32, 50, 300, 2100):
        assert_matches(
            partial(four_bit.four_bit_linear, weight=weight, bias=bias, activation=activation),
            partial(
                reference.four_bit_linear, weight=weight, bias=bias.float(), activation=activation
            ),
            torch.randn(tokens, depth).to(dtype),
            width,
        )


@pytest.mark.parametrize("kind", ["E8M0", "E4M3", "INT4"])
def test_every_code_under_every_scale_is_exact(kind):
    """One-hot tokens read single weights."""
    scales = {
        "E8M0": torch.arange(47, 143).to(torch.uint8),
        "E4M3": torch.arange(128).clamp(1, 126).to(torch.uint8).view(FP8),
        "INT4": torch.exp2(torch.arange(-60.0, 4)).to(BF16),
    }[kind][:, None].repeat(1, 8 if kind == "E4M3" else 4)
    codes = torch.stack([torch.randperm(128) % 16 for _ in scales]).to(torch.uint8)
    book = Codebook.INT4 if kind == "INT4" else Codebook.E2M1
    plain = reference.Codes(reference.pack(codes), scales, None, None)
    out = torch.empty(128, len(scales), dtype=BF16)
    four_bit.four_bit_linear(out, torch.eye(128, dtype=BF16), plain.arranged(book), None)
    assert torch.equal(out.T.float(), plain.floats(book))


@pytest.mark.parametrize(
    ("scheme", "dtype", "hidden", "inner", "activation", "biased", "hopper"),
    [
        (NVFP4, BF16, 2048, 512, SWIGLU, False, True),
        (MXFP4, BF16, 1440, 736, CLAMPED, True, True),
        (AWQ, FP16, 576, 192, RELU2, False, False),
        (INT4, torch.float32, 128, 128, SWIGLU, False, True),
    ],
    indirect=["hopper"],
)
def test_experts(scheme, dtype, hidden, inner, activation, biased, hopper):
    count, top_k, height = 48, 3, inner * activation.projections
    stacks = {
        "gate_up": random_matrix(scheme, count, height, hidden),
        "down": random_matrix(scheme, count, hidden, inner),
    }
    biases = [torch.randn(count, width).to(dtype) for width in (height, hidden) if biased]
    extras = ExpertExtras(activation, *biases)
    in_float32 = ExpertExtras(activation, *(each.float() for each in biases))
    for tokens in (1, 4, 40, 150, 400, 900, 2500):
        weights, ids = (torch.rand(tokens, count) + torch.arange(count) / count / 5).topk(top_k)
        ids[::2, 1], ids[1::5] = -1, -1  # other ranks' experts, and padding
        routed = {"expert_ids": ids.int(), "weights": weights} | stacks
        assert_matches(
            partial(four_bit.run_four_bit_experts, **routed, extras=extras),
            partial(reference.run_four_bit_experts, **routed, extras=in_float32),
            torch.randn(tokens, hidden).to(dtype),
            hidden,
        )


@pytest.mark.parametrize("share", [1 / 32, 0.7], ids=["even", "crowded"])
def test_rows_that_no_peer_sent_are_not_written(share):
    """Crowded, a rank gets many times its share, so its programs take several tiles each."""
    stacks = random_matrix(MXFP4, 8, 4096, 4096), random_matrix(MXFP4, 8, 4096, 2048)
    x, (weights, ids) = torch.randn(4096, 4096).to(BF16), torch.rand(4096, 8).topk(6)
    ids = torch.where(torch.rand(ids.shape) < share, ids, -1).int()
    actual, expected, sent = torch.full_like(x, 7), torch.empty(x.shape), (ids >= 0).any(1)
    four_bit.run_four_bit_experts(actual, x, ids, weights, *stacks, 32)
    reference.run_four_bit_experts(expected, x.float(), ids, weights, *stacks)
    assert relative_error(actual[sent], expected[sent]) < ERROR[BF16]
    assert (actual[~sent] == 7).all()
