"""Products with 4-bit matrices, which these dequantise; and rounding to 4 bits."""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.core.quantization import LONGEST_GROUP, Codebook, FourBitScheme
from moesaic.kernels.expert_inputs import SWIGLU_ONLY, ExpertExtras
from moesaic.kernels.inputs import FP8, FP8_MAX, FourBitMatrix
from moesaic.kernels.reference.activation import activated
from moesaic.kernels.reference.dense import linear
from moesaic.kernels.reference.experts import biases_of, run_experts
from moesaic.models.spec import Activation

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
MIDDLE_CODE = 8  # the zero point of symmetric INT4
SCALE_TYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F8_E4M3": FP8,
    "F8_E8M0": torch.uint8,
}
HELD_SCALE_TYPES = SCALE_TYPES | {"F8_E4M3": torch.int8}
_E8M0_BIAS, _E5M3_BIAS = 127, 23


class Codes(NamedTuple):
    """A 4-bit matrix in the plain order, on its way to a `FourBitMatrix`."""

    pairs: Tensor  # [..., rows, columns / 2] uint8. The low nibble holds the even column.
    scales: Tensor  # [..., rows, groups]
    zero_points: Tensor | None  # likewise
    row_scales: Tensor | None  # [..., rows]

    def arranged(self, codebook: Codebook) -> FourBitMatrix:
        pairs, group = self.pairs, 2 * self.pairs.shape[-1] // self.scales.shape[-1]
        if short := -pairs.shape[-1] % 16:
            pairs = F.pad(pairs, (0, short))
        words = _move_bits(pairs.unflatten(-1, (-1, 4, 4)).mT, codebook, to_held=True).flatten(-2)
        zeros = None if self.zero_points is None else self.zero_points.mT.contiguous()
        scales = (
            _to_e5m3(self.scales) if self.scales.dtype == FP8 else self.scales
        ).mT.contiguous()
        return FourBitMatrix(words, scales, zeros, self.row_scales, codebook, group)

    def floats(self, codebook: Codebook) -> Tensor:
        codes = unpack(self.pairs).unflatten(-1, (self.scales.shape[-1], -1))
        if codebook is Codebook.E2M1:
            values = _e2m1_book(codes.device)[codes.int()]
        elif self.zero_points is None:
            values = codes.float() - MIDDLE_CODE
        else:
            values = codes.float() - self.zero_points[..., None]
        return (values * _whole_scales(self.scales, self.row_scales)[..., None]).flatten(-2)

    def regrouped(self, columns: range, stored: int, group: int) -> "Codes":
        """Repeat the scales of groups of `stored` columns for the shorter groups of `columns`.

        The first scale is that of the first of those columns.
        """
        if stored == group:
            return self
        starts = torch.arange(columns.start, columns.stop, group, device=self.scales.device)
        return self.groups(starts // stored - columns.start // stored)

    def groups(self, index: Tensor | slice) -> "Codes":
        """Take some of the scales and zero points."""
        zeros = None if self.zero_points is None else self.zero_points[..., index]
        return self._replace(scales=self.scales[..., index], zero_points=zeros)


def pack(codes: Tensor) -> Tensor:
    """Join each two uint8 codes of a row into a byte."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def held_group(scheme: FourBitScheme, columns: int) -> int:
    """Return the longest group that kernels take, and that divides a scheme's and a row."""
    return math.gcd(scheme.group or 0, LONGEST_GROUP, columns)


def from_four_bit(matrix: FourBitMatrix) -> Tensor:
    """Dequantise to float32."""
    values, scales, zeros, row_scales, codebook, group = matrix
    plain = _move_bits(values.view(torch.uint8).unflatten(-1, (-1, 4)), codebook, to_held=False)
    pairs = plain.view(torch.uint8).unflatten(-1, (-1, 4, 4)).mT.flatten(-3)
    pairs = pairs[..., : group * scales.shape[-2] // 2]
    if scales.dtype == torch.int8:
        scales = _from_e5m3(scales)
    return Codes(pairs, scales.mT, None if zeros is None else zeros.mT, row_scales).floats(codebook)


def to_four_bit(x: Tensor, scheme: FourBitScheme) -> FourBitMatrix:
    return round_to_codes(x, scheme, range(x.shape[-1])).arranged(scheme.codebook)


def round_to_codes(x: Tensor, scheme: FourBitScheme, columns: range) -> Codes:
    """Round whole rows under scales that keep each group's range, and return some columns."""
    stored = scheme.group or x.shape[-1]
    groups = F.pad(x.float(), (0, -x.shape[-1] % stored)).unflatten(-1, (-1, stored))
    scales, row_scales = _choose_scales(groups, scheme)
    steps = _whole_scales(scales, row_scales).clamp(min=torch.finfo(torch.float32).tiny)
    scaled, zeros = groups / steps[..., None], None
    if scheme.codebook is Codebook.E2M1:
        book = _e2m1_book(x.device)[:8]
        codes = torch.bucketize(scaled.abs(), (book[1:] + book[:-1]) / 2, out_int32=True)
        codes.add_(scaled < 0, alpha=8)
    elif scheme.zero_points:
        zeros = (-scaled.amin(-1)).round().clamp(0, 15).to(torch.uint8)
        codes = scaled.round_().add_(zeros[..., None]).clamp_(0, 15)
    else:
        codes = scaled.round_().add_(MIDDLE_CODE).clamp_(0, 15)
    pairs = pack(codes.to(torch.uint8).flatten(-2)[..., columns.start : columns.stop])
    own = slice(columns.start // stored, -(-columns.stop // stored))
    rounded = Codes(pairs, scales, zeros, row_scales).groups(own)
    return rounded.regrouped(columns, stored, held_group(scheme, len(columns)))


def four_bit_linear(
    out: Tensor,
    x: Tensor,
    weight: FourBitMatrix,
    bias: Tensor | None,
    activation: Activation | None = None,
) -> None:
    """With an activation, write that of the product, as an MLP's first layer does."""
    floats = from_four_bit(weight).to(x.dtype)
    if activation is None:
        linear(out, x, floats, bias)
    else:
        out.copy_(activated(F.linear(x, floats, bias).float(), activation))


def run_four_bit_experts(
    out: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: FourBitMatrix,
    down: FourBitMatrix,
    spread: int = 1,
    extras: ExpertExtras = SWIGLU_ONLY,
) -> None:
    """As `run_experts`. The two stacks may differ in the length of their groups."""
    used = expert_ids[expert_ids >= 0].unique()  # only these are worth dequantising
    first, second = (from_four_bit(each.matrices(used)).to(out.dtype) for each in (gate_up, down))
    renumbered = torch.where(expert_ids >= 0, torch.searchsorted(used, expert_ids), -1)
    run_experts(out, x, renumbered, weights, first, second, spread, biases_of(extras, used))


@cache
def _e2m1_book(device: torch.device) -> Tensor:
    return torch.tensor(E2M1_VALUES + tuple(-value for value in E2M1_VALUES), device=device)


def _held_bit(codebook: Codebook, plain: int) -> int:
    """Return the place in a word of bit b of its code j, e, which is plainly 8j + 4e + b."""
    j, e, b = plain // 8, plain // 4 % 2, plain % 4
    if codebook is Codebook.INT4:
        return 16 * e + 4 * j + b
    return (16 * e + ((4, 0, 1, 3)[b] if j == 3 else (6, 7, 8, 15)[b] + 3 * j)) % 32


@cache
def _bit_table(codebook: Codebook, to_held: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return what each value of each of four bytes adds to a word, and each byte's first entry."""
    with torch.device("cpu"):
        places = torch.tensor([_held_bit(codebook, bit) for bit in range(32)])
        bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
        table = (bits << (places if to_held else places.argsort()).view(4, 1, 8)).sum(-1)
        return table.flatten().int().to(device), (256 * torch.arange(4)).int().to(device)


def _move_bits(fours: Tensor, codebook: Codebook, *, to_held: bool) -> Tensor:
    """Join [..., 4] bytes into words, with their bits moved to the held order or back."""
    table, firsts = _bit_table(codebook, to_held, fours.device)
    entries = (fours + firsts).contiguous()
    return (
        table.index_select(0, entries.view(-1))
        .view(-1, 4)
        .sum(-1, dtype=torch.int32)
        .view(fours.shape[:-1])
    )


def _to_e5m3(scales: Tensor) -> Tensor:
    """Spend E4M3's unused sign on the exponent. With no subnormals, one instruction decodes it."""
    bits = scales.float().view(torch.int32) >> 20 & 0x7FF
    return (bits - 8 * (127 - _E5M3_BIAS)).clamp_(min=0).to(torch.int8)


def _from_e5m3(scales: Tensor) -> Tensor:
    bits = scales.view(torch.uint8).int() + 8 * (127 - _E5M3_BIAS)
    return (bits << 20).view(torch.float32) * (scales != 0)


def _whole_scales(scales: Tensor, row_scales: Tensor | None) -> Tensor:
    """Return what each group's values are multiplied by, in float32."""
    floats = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    return floats if row_scales is None else floats * row_scales[..., None]


def _choose_scales(groups: Tensor, scheme: FourBitScheme) -> tuple[Tensor, Tensor | None]:
    """Return the scales of the groups, and of the rows if the scheme has them."""
    if scheme.zero_points:
        exact = (groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)) / 15
    else:
        exact = groups.abs().amax(-1) / (7 if scheme.codebook is Codebook.INT4 else E2M1_VALUES[-1])
    dtype = SCALE_TYPES[scheme.scale_type]
    if dtype == torch.uint8:
        return (exact.log2().ceil() + _E8M0_BIAS).clamp(1, 254).to(dtype), None
    if not scheme.row_scales:
        return exact.to(dtype), None
    row_scales = (exact.amax(-1) / FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    return (exact / row_scales[..., None]).clamp(max=FP8_MAX).to(dtype), row_scales
