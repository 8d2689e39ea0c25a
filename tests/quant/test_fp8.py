"""Each way to store an FP8 weight's scales, read in parts as ranks and stacks of experts do."""

import pytest
import torch
from safetensors.torch import save_file

from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.errors import StartupError
from moesaic.kernels.inputs import FP8
from moesaic.kernels.reference.fp8 import from_fp8
from moesaic.quant.block_fp8 import BlockFp8, StoredFp8
from moesaic.quant.interface import Region
from moesaic.quant.plain import StoredFloats
from moesaic.quant.row_fp8 import RowFp8, StoredRowFp8

CPU, NAME = torch.device("cpu"), "model.proj.weight"
STACK, ROWS, COLUMNS = 3, 200, 384


def stored(folder, reader, weight, **scales):
    tensors = {NAME: weight} | {f"model.proj.{name}": each for name, each in scales.items()}
    save_file(tensors, folder / "model.safetensors")
    source = reader(Checkpoint(folder), NAME, tuple(weight.shape))
    source.check()
    assert set(source.names) == set(tensors)
    return source


def held(format, source, stack):
    """Load the last columns in two pieces of rows, and return them dequantised."""
    shape = (*source.shape[:-1], COLUMNS - 128)
    params = {name: torch.zeros_like(x, device=CPU) for name, x in format.declare(shape).items()}
    for rows in (range(72), range(72, ROWS)):
        into, part = (Region(stack, rows, each) for each in (range(shape[-1]), range(128, COLUMNS)))
        format.load(params, into, source, part)
    return from_fp8(format.matrix(params))[stack]


@pytest.mark.parametrize(
    ("stack", "shape", "spread"),
    [
        *(((), shape, (-1, 1)) for shape in [(), (1,), (1, 1), (ROWS,), (ROWS, 1)]),
        *(((slice(1, 3),), shape, (1, 1, 1)) for shape in [(), (1,)]),
        *(
            (stack, (STACK, *shape), (STACK, -1, 1))
            for stack in [(1,), (slice(1, 3),)]
            for shape in [(), (1,), (1, 1), (ROWS,), (ROWS, 1)]
        ),
    ],
    ids=str,
)
def test_scales_of_rows_and_tensors_reach_their_rows(tmp_path, stack, shape, spread):
    weight = torch.randn(*[STACK] * len(stack), ROWS, COLUMNS).to(FP8)
    scales = torch.rand(shape).bfloat16()
    source = stored(tmp_path, StoredRowFp8, weight, weight_scale=scales, input_scale=torch.ones(1))
    expected = (weight.float() * scales.view(spread))[stack]
    assert torch.equal(source.read(stack, CPU), expected)
    assert torch.equal(held(RowFp8(), source, stack), expected[..., 128:])


@pytest.mark.parametrize("stack", [(), (2,), (slice(0, 2),)], ids=str)
@pytest.mark.parametrize(
    ("name", "shape"),
    [("weight_scale_inv", (2, 3)), ("scale", (2, 3)), ("weight_scale", (2, 1, 3, 1))],
)
def test_scales_of_blocks_reach_their_blocks(tmp_path, stack, name, shape):
    leading = [STACK] * len(stack)
    weight, scales = torch.randn(*leading, ROWS, COLUMNS).to(FP8), torch.rand(*leading, *shape)
    source = stored(tmp_path, StoredFp8, weight, **{name: scales})
    each = torch.kron(scales.view(*leading, 2, 3), torch.ones(128, 128))[..., :ROWS, :]
    assert torch.equal(held(BlockFp8(72), source, stack), (weight.float() * each)[stack][..., 128:])


def test_floats_are_quantised_by_whole_rows(tmp_path):
    weight = torch.randn(STACK, ROWS, COLUMNS) * 10 ** (4 * torch.rand(STACK, ROWS, 1))
    scales = weight.abs().amax(-1, keepdim=True) / 448
    expected = (weight / scales).to(FP8).float() * scales
    actual = held(RowFp8(), stored(tmp_path, StoredFloats, weight), (slice(0, STACK),))
    assert torch.equal(actual, expected[..., 128:])


@pytest.mark.parametrize(
    ("scales", "said"),
    [
        ({}, r"is FP8, but model.proj.weight_scale is missing"),
        ({"weight_scale": torch.ones(8)}, r"weight_scale.*\(8,\).*\(4, 1\)"),
        ({"weight_scale": torch.ones(1), "input_scale": torch.ones(8)}, r"input_scale.*\(8,\)"),
        ({"weight_scale": torch.ones(1), "input_scale": torch.ones(1).int()}, "input_scale.*I32"),
    ],
)
def test_wrong_scales_are_named(tmp_path, scales, said):
    with pytest.raises(StartupError, match=said):
        stored(tmp_path, StoredRowFp8, torch.ones(4, 8).to(FP8), **scales)
