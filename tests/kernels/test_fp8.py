"""The products get inputs that FP8 holds exactly, so they must meet the usual tolerance."""

from unittest import mock

import pytest
import torch

from moesaic.kernels import cards
from moesaic.kernels.inputs import FP8, Fp8Matrix
from moesaic.kernels.reference import experts as reference_experts
from moesaic.kernels.reference import fp8 as reference
from moesaic.kernels.triton import fp8, narrow_experts, tiles
from moesaic.kernels.tuned_tiles import ExpertTiles, TileSizes
from moesaic.models.spec import SWIGLU
from tests.support.steps import assert_near, relative_error

FP8_ERROR = 2**-4 / 3**0.5  # the root mean square of rounding to 3 bits, at its worst


def random_matrix(*shape, group):
    """Scales differ widely, so that a wrong one shows. A group of 1 is FP8 by row."""
    *stack, rows, columns = shape
    blocks = 1 if group == 1 else -(-columns // 128)
    scales = (0.2 + 2 * torch.rand(*stack, -(-rows // group), blocks)) * columns**-0.5
    return Fp8Matrix(torch.randn(shape, dtype=torch.bfloat16).to(FP8), scales, group)


def exact_tokens(tokens, width, dtype):
    values = (100 * torch.randn(tokens, width)).clamp(-448, 448)
    values[:, ::128] = 448
    scales = 2.0 ** torch.randint(-9, -5, (tokens, -(-width // 128)))
    return reference.from_fp8(Fp8Matrix(values.to(FP8), scales, 1)).to(dtype)


@pytest.fixture(autouse=True)
def exact_rounding_in_the_interpreter(monkeypatch):
    """Its own cast to FP8 drops the carry when it rounds up to a power of two."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def by_torch(values, source, target, mode):
        if not (source.is_fp32() and target.is_fp8e4nv()):
            return convert(values, source, target, mode)
        return torch.from_numpy(values).clamp(-448, 448).to(FP8).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", by_torch)


@pytest.mark.parametrize("width", [300, 1160, 2200])
@pytest.mark.parametrize(("by_column", "whole"), [(False, False), (True, False), (True, True)])
def test_rows_are_quantised_whole_or_block_by_block(device, dtype, width, by_column, whole):
    x = (torch.randn(5, 2300) * 10 ** (6 * torch.rand(5, 1) - 3)).to(dtype)[:, :width]
    x[1, 128:256] = 0
    results, blocks = [], 1 if whole else -(-width // 128)
    for kernels in (fp8, reference):
        room = torch.zeros(blocks, 8).T if by_column else torch.zeros(8, blocks)
        results.append(Fp8Matrix(torch.empty(x.shape, dtype=FP8), room[:5], 1))
        kernels.quantize_rows(*results[-1][:2], x)
        assert not room[5:].any()
        errors = map(relative_error, reference.from_fp8(results[-1]), x)
        assert all(error < FP8_ERROR for error in errors)
    assert_near(results[0].scales, results[1].scales)


@pytest.mark.parametrize("tokens", [1, 2, 5, 40, 200, 259, 512, 513, 1500, 1503])
@pytest.mark.parametrize(("group", "biased"), [(128, False), (2, True), (1, True)])
def test_a_linear_layer_matches_the_reference(device, dtype, tokens, group, biased):
    rows, columns = {128: (2112, 7168), 2: (2050, 10944), 1: (2064, 2880)}[group]
    if device.type == "cpu":
        rows, columns, tokens = 138, 272, min(tokens, 35 + tokens // 500)
    weight, x = random_matrix(rows, columns, group=group), exact_tokens(tokens, columns, dtype)
    bias = torch.randn(rows, dtype=dtype) if biased else None
    room, expected = torch.zeros(tokens, rows + 16, dtype=dtype), torch.empty(tokens, rows)
    fp8.fp8_linear(room[:, :rows], x, weight, bias)
    reference.fp8_linear(expected, x.float(), weight, bias.float() if biased else None)
    assert_near(room[:, :rows], expected)
    assert not room[:, rows:].any()


@pytest.fixture
def without_fp8_cores(monkeypatch):
    """Choose among the kernels as on an A100."""
    monkeypatch.setattr(cards, "has_fp8", lambda _: False)
    monkeypatch.setattr(tiles, "is_hopper", lambda _: False)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("group", [128, 1])
@pytest.mark.usefixtures("without_fp8_cores")
def test_without_fp8_cores_no_input_is_rounded(device, dtype, tokens, group):
    gate_up, down = (random_matrix(8, *shape, group=group) for shape in ((256, 272), (272, 128)))
    x, (weights, ids) = torch.randn(tokens, 272, dtype=dtype), torch.rand(tokens, 8).topk(2)
    actual, expected = torch.full_like(x, torch.nan), torch.empty(x.shape)
    fp8.run_fp8_experts(actual, x, None, ids.int(), weights, gate_up, down)
    reference.run_fp8_experts(expected, x.float(), None, ids, weights, gate_up, down)
    assert_near(actual, expected)


@pytest.mark.parametrize("tokens", [1, 254])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("without_fp8_cores")
def test_without_fp8_cores_every_code_keeps_its_value(device, half, tokens):
    half = half if device.type == "cuda" else torch.float32
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes[codes % 128 != 127].view(FP8)  # the others are NaN
    turned = torch.stack([values.view(torch.uint8).roll(n) for n in range(254)]).view(FP8)
    out = torch.empty(tokens, 254, dtype=half)
    weight = Fp8Matrix(turned, torch.ones(254, 1), 1)
    fp8.fp8_linear(out, torch.eye(tokens, 254, dtype=half), weight, None)
    assert torch.equal(out, turned.to(half).T[:tokens])


@pytest.mark.parametrize(
    ("tokens", "width", "suits"),
    [(64, 4096, False), (65, 4096, True), (512, 1024, False), (513, 1024, True)],
)
def test_cublas_takes_a_large_matrix_at_fewer_tokens(monkeypatch, tokens, width, suits):
    monkeypatch.setattr(tiles, "_cublas_scales_blocks", lambda _: True)
    out = torch.empty(tokens, width, dtype=torch.bfloat16)
    weight = Fp8Matrix(torch.empty(width, 2048, dtype=FP8), torch.empty(0), 128)
    assert tiles.cublas_suits_fp8(out, weight) == suits


@pytest.mark.parametrize("tokens", [516, 519])
@pytest.mark.parametrize(("depth", "blocks"), [(512, 4), (528, 5)])
@pytest.mark.usefixtures("as_on_hopper")
def test_cublas_gets_rows_and_blocks_by_fours(monkeypatch, device, dtype, tokens, depth, blocks):
    def on_the_cpu(a, b, a_scales, _kind, _swizzle, b_scales, *_, out):
        x, weight = Fp8Matrix(a, *a_scales, 1), Fp8Matrix(b.T, b_scales[0].T, 128)
        out.copy_(reference.from_fp8(x) @ reference.from_fp8(weight).T)

    if device.type == "cpu":
        dtype = torch.float16
        monkeypatch.setattr(tiles, "_cublas_scales_blocks", lambda _: True)
        monkeypatch.setattr(fp8, "quantize_rows", reference.quantize_rows)  # for speed
    monkeypatch.setattr(fp8, "choose_stream_tiling", lambda *_: None)  # it takes so few tiles
    cublas = mock.Mock(wraps=torch._scaled_mm_v2 if device.type == "cuda" else on_the_cpu)
    monkeypatch.setattr(torch, "_scaled_mm_v2", cublas)
    weight, x = random_matrix(144, depth, group=128), exact_tokens(tokens, depth, dtype)
    out, bias = torch.full((tokens, 144), torch.nan, dtype=dtype), torch.randn(144, dtype=dtype)
    fp8.fp8_linear(out, x, weight, bias)
    assert_near(out, x.float() @ reference.from_fp8(weight).T + bias)
    [call] = cublas.call_args_list
    [x_scales], [scales] = call.args[2], call.args[5]
    assert (x_scales.shape, x_scales.stride()) == ((516, blocks), (1, 516))
    assert scales.stride() == (1, -(-blocks // 4) * 4)


def test_the_rows_that_cublas_leaves_take_a_kernel_that_warm_up_builds(monkeypatch, device):
    """A step of three tokens fuses the activation, so an unfused product would compile late."""
    monkeypatch.setattr(tiles, "_cublas_scales_blocks", lambda _: True)
    monkeypatch.setattr(fp8, "choose_stream_tiling", lambda *_: None)
    for owner, name in (
        (fp8, "_multiply_in_cublas"),
        (fp8.dense, "activate"),
        (fp8.vectors, "linear"),
    ):
        monkeypatch.setattr(owner, name, mock.Mock())
    x = torch.empty(519, 256, dtype=torch.float16)
    fp8.fp8_linear(x.new_empty(519, 8), x, random_matrix(16, 256, group=128), None, SWIGLU)
    [whole], [rest] = fp8._multiply_in_cublas.call_args_list, fp8.vectors.linear.call_args_list
    assert (whole.args[0].shape, rest.args[0].shape, rest.args[-1]) == ((516, 16), (3, 8), SWIGLU)


@pytest.mark.parametrize("tokens", [513, 1000])
@pytest.mark.usefixtures("as_on_hopper")
def test_cublas_gets_one_scale_a_token_for_weights_by_row(monkeypatch, device, tokens):
    if device.type == "cpu":
        monkeypatch.setattr(tiles, "_cublas_scales_blocks", lambda _: True)
        monkeypatch.setattr(fp8, "quantize_rows", reference.quantize_rows)
    monkeypatch.setattr(fp8, "choose_stream_tiling", lambda *_: None)
    monkeypatch.setattr(torch, "_scaled_mm", cublas := mock.Mock(wraps=torch._scaled_mm))
    weight, x = random_matrix(48, 272, group=1), exact_tokens(tokens, 272, torch.bfloat16)
    out, bias = x.new_empty(tokens, 48), torch.randn(48, dtype=x.dtype)
    fp8.fp8_linear(out, x, weight, bias)
    assert relative_error(out, x.float() @ reference.from_fp8(weight).T + bias) < 8e-3
    cublas.assert_called_once()


@pytest.mark.parametrize(
    ("tokens", "arrive_in_fp8", "by_row"),
    [
        *((n, fp8, False) for n in (1, 4, 5, 64, 200, 500, 600, 3000) for fp8 in (False, True)),
        *((1, False, True), (64, True, True), (3000, False, True)),
    ],
)
def test_experts_match_the_reference(device, dtype, tokens, arrive_in_fp8, by_row):
    count, top_k, hidden, inner, group = 128, 8, 2048, 768, 128
    if device.type == "cpu":  # no size divides a tile
        count, top_k, hidden, inner, group = 9, 2, 136, 144, 16
        if (tokens := tokens // 5 + 1) > 41:
            tokens = 42 + tokens % 7
    gate_up = random_matrix(count, 2 * inner, hidden, group=1 if by_row else group)
    down = random_matrix(count, hidden, inner, group=1 if by_row else 128)
    x, (weights, ids) = exact_tokens(tokens, hidden, dtype), torch.rand(tokens, count).topk(top_k)
    ids = ids.int()
    ids[3::4], ids[::3, 0], x[3::4] = -1, -1, torch.nan
    inputs = reference.to_fp8(x, 1)[:2] if arrive_in_fp8 else (x, None)
    actual, expected = torch.full_like(x, torch.nan), torch.empty(x.shape)
    fp8.run_fp8_experts(actual, *inputs, ids, weights, gate_up, down)

    if fp8.multiplies_pairs_alone(tokens * top_k / count) and not arrive_in_fp8:
        matrices = map(reference.from_fp8, (gate_up, down))
        reference_experts.run_experts(expected, x.float(), ids, weights, *matrices)
        assert_near(actual, expected)
    else:  # what passes between the two products is rounded to FP8
        reference.run_fp8_experts(
            expected, *reference.to_fp8(x, 1)[:2], ids, weights, gate_up, down
        )
        assert relative_error(actual, expected) < FP8_ERROR


@pytest.mark.parametrize("rows", [16, 64])
@pytest.mark.parametrize("hidden", [136, 144])
@pytest.mark.usefixtures("as_on_hopper")
def test_experts_in_wide_tiles_quantise_their_own_results(device, dtype, rows, hidden):
    """Tiles reach past a matrix's edge, into rows that would spoil the scale of a whole block."""
    gate_up, down = random_matrix(3, 288, hidden, group=16), random_matrix(3, hidden, 144, group=16)
    gate_up.scales[:, 8::9] *= 1e-3  # of the last block, whose rows `down` then makes as important
    down.scales[..., 1] *= 1e6
    x, (weights, ids) = exact_tokens(100, hidden, dtype), torch.rand(100, 3).topk(2)
    actual, expected = torch.full_like(x, torch.nan), torch.empty(x.shape)
    tilings = ExpertTiles(*[TileSizes(rows, 128, 128, 4, 2)] * 2)
    fp8.run_fp8_experts(actual, x, None, ids.int(), weights, gate_up, down, tilings=tilings)
    reference.run_fp8_experts(expected, x.float(), None, ids, weights, gate_up, down)
    assert relative_error(actual, expected) < FP8_ERROR


@pytest.mark.parametrize(("inner", "group"), [(128, 128), (384, 1), (512, 128)])
@pytest.mark.usefixtures("as_on_hopper")
def test_narrow_experts_give_what_the_general_kernel_does(device, dtype, inner, group, monkeypatch):
    count, tokens, hidden = (32, 2100, 2048) if device.type == "cuda" else (2, 140, 256)
    if device.type == "cpu":
        for module in (tiles, narrow_experts):
            monkeypatch.setattr(module, "NARROW_SPAN", 128)
    gate_up = random_matrix(count, 2 * inner, hidden, group=group)
    down = random_matrix(count, hidden, inner, group=group)
    x, (weights, ids) = exact_tokens(tokens, hidden, dtype), torch.rand(tokens, count).topk(2)
    ids[::25, 0] = -1
    narrow = mock.Mock(wraps=narrow_experts.project_down)
    monkeypatch.setattr(narrow_experts, "project_down", narrow)
    actual, expected = torch.full((2, *x.shape), torch.nan, dtype=dtype)
    fp8.run_fp8_experts(actual, x, None, ids.int(), weights, gate_up, down)
    monkeypatch.setattr(fp8, "holds_narrow_inputs", lambda *_: False)
    fp8.run_fp8_experts(expected, x, None, ids.int(), weights, gate_up, down)
    narrow.assert_called_once()
    assert relative_error(actual, expected) < 1e-4


@pytest.mark.usefixtures("as_on_hopper")
def test_tilings_agree_whether_or_not_they_quantise_their_results(device, dtype):
    """`moesaic tune` rejects a tiling whose result differs."""
    dtype = dtype if device.type == "cuda" else torch.float16
    matrices = random_matrix(3, 256, 128, group=128), random_matrix(3, 128, 128, group=128)
    x, (weights, ids) = exact_tokens(40, 128, dtype), torch.rand(40, 3).topk(2)
    results = {columns: torch.empty_like(x) for columns in (64, 128)}
    for columns, out in results.items():
        tilings = ExpertTiles(TileSizes(64, columns, 128, 4, 2), TileSizes(64, 128, 128, 4, 2))
        fp8.run_fp8_experts(out, x, None, ids.int(), weights, *matrices, tilings=tilings)
    assert relative_error(*results.values()) < 1e-4
