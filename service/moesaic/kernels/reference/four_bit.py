"""Products with 4-bit matrices, which these dequantise; and rounding to 4 bits."""

import torch
from torch import Tensor

from moesaic.core.quantization import Codebook, FourBitScheme
from moesaic.kernels.expert_inputs import SWIGLU_ONLY, ExpertExtras
from moesaic.kernels.inputs import FP8, FP8_MAX, FourBitMatrix
from moesaic.kernels.reference.dense import linear
from moesaic.kernels.reference.experts import biases_of, run_experts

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


def pack(codes: Tensor) -> Tensor:
    """Join each two uint8 codes of a row into a byte."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack(values: Tensor) -> Tensor:
    return torch.stack((values & 15, values >> 4), dim=-1).flatten(-2)


def from_four_bit(matrix: FourBitMatrix) -> Tensor:
    """Dequantise to float32."""
    codes = unpack(matrix.values).unflatten(-1, (-1, matrix.group))
    if matrix.codebook is Codebook.E2M1:
        book = torch.tensor(E2M1_VALUES, device=codes.device)
        values = torch.cat((book, -book))[codes.int()]
    elif matrix.zero_points is None:
        values = codes.float() - MIDDLE_CODE
    else:
        values = codes.float() - matrix.zero_points[..., None]
    return (values * _whole_scales(matrix.scales, matrix.row_scales)[..., None]).flatten(-2)


def to_four_bit(x: Tensor, scheme: FourBitScheme) -> FourBitMatrix:
    """Round each weight to the nearest code, under scales that keep each group's range."""
    groups = x.float().unflatten(-1, (-1, scheme.group or x.shape[-1]))
    scales, row_scales = _choose_scales(groups, scheme)
    steps = _whole_scales(scales, row_scales).clamp(min=torch.finfo(torch.float32).tiny)
    scaled, zeros = groups / steps[..., None], None
    if scheme.codebook is Codebook.E2M1:
        book = torch.tensor(E2M1_VALUES, device=x.device)
        codes = torch.bucketize(scaled.abs(), (book[1:] + book[:-1]) / 2) + 8 * (scaled < 0)
    elif scheme.zero_points:
        zeros = (-scaled.amin(-1)).round().clamp(0, 15).to(torch.uint8)
        codes = (scaled.round() + zeros[..., None]).clamp(0, 15)
    else:
        codes = (scaled.round() + MIDDLE_CODE).clamp(0, 15)
    values = pack(codes.to(torch.uint8).flatten(-2))
    return FourBitMatrix(values, scales, zeros, row_scales, scheme.codebook)


def four_bit_linear(out: Tensor, x: Tensor, weight: FourBitMatrix, bias: Tensor | None) -> None:
    linear(out, x, from_four_bit(weight).to(x.dtype), bias)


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
    first, second = (from_four_bit(each.rows(used)).to(out.dtype) for each in (gate_up, down))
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
