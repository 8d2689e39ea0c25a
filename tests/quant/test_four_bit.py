"""The held 4-bit matrix: its order, its rounding, and the parts of it that ranks hold."""

import pytest
import torch

from moesaic.core.quantization import MXFP4, NVFP4, Codebook, int4
from moesaic.kernels.reference.four_bit import Codes, from_four_bit, pack, to_four_bit
from moesaic.quant.four_bit import FourBit
from moesaic.quant.interface import Region

SCHEMES = {
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
    "int4": int4(128, zero_points=False),
    "int4 with zero points": int4(32, zero_points=True, scale_type="F32"),
    "int4 by row": int4(None, zero_points=True),
}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


def weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_a_columns_code_lies_where_the_kernels_look_for_it():
    codes = torch.randint(16, (2, 48), generator=torch.Generator().manual_seed(0)).byte()
    matrix = Codes(pack(codes), torch.ones(2, 3), None, None).arranged(Codebook.INT4)
    assert (matrix.values.shape, matrix.scales.shape, matrix.group) == ((2, 8), (3, 2), 16)
    for column in range(64):
        block, j, t, e = column // 32, column % 32 // 8, column % 8 // 2, column % 2
        found = matrix.values[:, 4 * block + t] >> 16 * e + 4 * j & 15
        assert found.tolist() == (codes[:, column].tolist() if column < 48 else [0, 0])
    assert torch.equal(from_four_bit(matrix), codes - 8.0)


@each_scheme
def test_rounding_loses_what_four_bits_must_and_leaves_its_input(scheme):
    x = weights(3, 8, 320)
    assert 0.06 < (from_four_bit(to_four_bit(x, scheme)) - x).std() < 0.14
    assert torch.equal(x, weights(3, 8, 320))
    assert not from_four_bit(to_four_bit(0 * x, scheme)).any()


class Floats:
    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def read(self, index, device):
        return self.values[index]


@each_scheme
@pytest.mark.parametrize("columns", [range(320), range(128, 256), range(256, 320), range(80, 96)])
def test_a_part_holds_the_values_of_the_whole(scheme, columns):
    x, format = weights(3, 8, 320), FourBit(scheme)
    declared = format.declare((2, 4, len(columns)))
    params = {name: torch.empty_like(each, device="cpu") for name, each in declared.items()}
    into = Region((slice(0, 2),), range(4), range(len(columns)))
    format.load(params, into, Floats(x), part := Region((slice(1, 3),), range(2, 6), columns))
    expected = from_four_bit(to_four_bit(x, scheme))[part.slices]
    assert torch.equal(from_four_bit(format.matrix(params)), expected)
