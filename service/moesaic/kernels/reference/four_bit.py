"""Products with 4-bit matrices, which these dequantise; and rounding to 4 bits."""

import math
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
_E8M0_BIAS = 127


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
        even, odd = pairs.unflatten(-1, (-1, 2, 2, 4)).unbind(-2)  # [block, j / 2, t] each
        halves = (even & 15 | odd << 4).mT, (even >> 4 | odd & 240).mT
        words = torch.stack(halves, dim=-2).flatten(-4).view(torch.int32)
        zeros = None if self.zero_points is None else self.zero_points.mT.contiguous()
        scales = self.scales.mT.contiguous()
        return FourBitMatrix(words, scales, zeros, self.row_scales, codebook, group)

    def floats(self, codebook: Codebook) -> Tensor:
        codes = unpack(self.pairs).unflatten(-1, (self.scales.shape[-1], -1))
        if codebook is Codebook.E2M1:
            book = torch.tensor(E2M1_VALUES, device=codes.device)
            values = torch.cat((book, -book))[codes.int()]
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
    by_word = unpack(values.view(torch.uint8)).unflatten(-1, (-1, 8, 4))  # [block, 2t + e, j]
    pairs = pack(by_word.mT.flatten(-3)[..., : group * scales.shape[-2]])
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
        book = torch.tensor(E2M1_VALUES, device=x.device)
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
