import pytest
import torch
import torch.nn.functional as F

from moesaic.kernels.reference import dense as reference
from moesaic.kernels.triton import dense, gated, tiles, vectors
from moesaic.kernels.triton.few_tiles import VectorTiles
from moesaic.kernels.tuned_tiles import TileSizes
from moesaic.models.spec import SWIGLU
from tests.support.steps import assert_near


@pytest.mark.parametrize("tokens", [1, 3, 4, 5])
@pytest.mark.parametrize(("rows", "columns"), [(5120, 2048), (1030, 14336), (7, 100)])
def test_linear_layers_match_float32_within_wider_buffers(device, dtype, tokens, rows, columns):
    if device.type == "cpu":
        rows, columns = rows % 13, columns % 300
    weight, bias = torch.randn(rows, columns, dtype=dtype), torch.randn(rows, dtype=dtype)
    x = (torch.randn(tokens, columns + 16, dtype=dtype) * columns**-0.5)[:, :columns]
    room, exact = torch.zeros(tokens + 1, rows + 16, dtype=dtype), torch.empty(tokens, rows)
    dense.linear(room[:tokens, :rows], x, weight, bias)
    dense.float32_linear(exact, x, weight)
    expected = x.float() @ weight.float().T
    assert_near(room[:tokens, :rows], expected + bias)
    assert_near(exact, expected)
    assert not room[tokens:].any()
    assert not room[:, rows:].any()


@pytest.mark.parametrize("pieces", [1, 2, 3, 4, 5])
def test_a_row_is_read_whole_in_any_number_of_pieces(device, dtype, monkeypatch, pieces):
    monkeypatch.setattr(vectors, "choose_linear_vectors", lambda *_: VectorTiles(2, 32, 2, 1))
    x = torch.randn(2, 32 * pieces - 3, dtype=dtype)
    weight, bias = torch.randn(6, x.shape[1], dtype=dtype), torch.randn(6, dtype=dtype)
    out, product = torch.empty(2, 3, dtype=dtype), x.float() @ weight.float().T + bias
    vectors.linear(out, x, weight, bias, SWIGLU)
    assert_near(out, F.silu(product[:, :3]) * product[:, 3:])


def gated_in_float32(x, weight):
    expected = torch.empty(len(x), len(weight) // 2)
    reference.activated_linear(expected, x.float(), weight.float(), SWIGLU)
    return expected


@pytest.mark.parametrize(
    ("tokens", "width", "rows"),
    [
        (2047, 14344, 0),
        (2300, 14344, 128),
        (8192, 512, 0),
        (8192, 14340, 0),
    ],
)
@pytest.mark.usefixtures("as_on_hopper")
def test_only_some_sizes_get_the_fused_gated_product(device, tokens, width, rows):
    out, weight = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((tokens, width), (1, 64)))
    choice = tiles.choose_gated_tiling(out, weight)
    assert (choice[0].rows if choice else 0) == rows


@pytest.mark.parametrize("tokens", [1, 49, 64, 65, 2300])
def test_a_gated_product_matches_float32_either_way(device, dtype, tokens):
    width, depth = (14344, 4104) if device.type == "cuda" else (24, 40)
    x, weight = torch.randn(tokens, depth, dtype=dtype), torch.randn(2 * width, depth, dtype=dtype)
    if device.type == "cpu":
        x = x[:70]
    room = torch.zeros(len(x) + 1, width, dtype=dtype)
    dense.activated_linear(room[:-1], x, weight.mul_(depth**-0.5), SWIGLU)
    assert_near(room[:-1], gated_in_float32(x, weight))
    assert not room[-1].any()


@pytest.mark.parametrize("programs", [1, 7, 100])
def test_the_fused_gated_product_writes_every_tile(device, dtype, programs):
    """No size divides a tile, and the second band of rows is short."""
    x, weight = torch.randn(280, 40, dtype=dtype), torch.randn(2 * 24, 40, dtype=dtype) / 6
    out = torch.full((280, 24), torch.nan, dtype=dtype)
    gated.multiply(out, x, weight, SWIGLU, TileSizes(16, 16, 32, 4, 2), programs)
    assert_near(out, gated_in_float32(x, weight))


@pytest.mark.parametrize("width", [576, 4096])
def test_norms_match_the_reference(device, dtype, width):
    residual, update = torch.randn(2, 5, width, dtype=dtype)
    weight = torch.randn(width, dtype=dtype)
    actual, expected = torch.full((2, 3, 5, width), torch.nan, dtype=dtype)
    for kernels, (alone, normed, summed) in ((dense, actual), (reference, expected)):
        kernels.rms_norm(alone, residual, weight, 1e-2)
        kernels.add_rms_norm(normed, summed, residual, update, 0.22, weight, 1e-2)
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("width", [24, 4096])
def test_sigmoid_gates_match_their_references(device, dtype, width):
    x, update, start = torch.randn(3, 5, width, dtype=dtype)
    gate, weight = torch.randn(5, 3 * width, dtype=dtype), x[:1] / width
    for name, arguments in (
        ("sigmoid_gate", (x, gate[:, -width:])),
        ("add_gated", (update, x, weight)),
    ):
        actual, expected = start.clone(), start.clone()
        getattr(dense, name)(actual, *arguments)
        getattr(reference, name)(expected, *arguments)
        assert_near(actual, expected)
