"""Products with FP8 matrices. These dequantise the weights; a GPU may quantise the inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.core.quantization import FP8_BLOCK
from moesaic.kernels.expert_inputs import SWIGLU_ONLY, ExpertExtras
from moesaic.kernels.inputs import FP8, FP8_MAX, Fp8Matrix
from moesaic.kernels.reference.dense import activate, linear
from moesaic.kernels.reference.experts import biases_of, run_experts
from moesaic.models.spec import Activation

LEAST_SCALE = 1e-20  # so that a block of zeros stays one


def _scales(largest: Tensor) -> Tensor:
    return (largest / FP8_MAX).clamp(min=LEAST_SCALE)


def to_fp8(x: Tensor, group: int) -> Fp8Matrix:
    """Give each block of a matrix the scale that takes its largest value to FP8's largest."""
    rows, columns = x.shape[-2:]
    padded = F.pad(x.float(), (0, -columns % FP8_BLOCK, 0, -rows % group))
    blocks = padded.unflatten(-1, (-1, FP8_BLOCK)).unflatten(-3, (-1, group))
    scales = _scales(blocks.abs().amax(dim=(-3, -1)))
    values = (blocks / scales[..., None, :, None]).reshape(padded.shape)[..., :rows, :columns]
    return Fp8Matrix(values.to(FP8), scales, group)


def to_fp8_by_row(x: Tensor) -> Fp8Matrix:
    scales = _scales(x.abs().amax(dim=-1, keepdim=True).float())
    return Fp8Matrix((x / scales).to(FP8), scales, 1)


def from_fp8(matrix: Fp8Matrix) -> Tensor:
    """Dequantise to float32."""
    rows, columns = matrix.values.shape[-2:]
    scales = matrix.scales.repeat_interleave(matrix.group, -2)[..., :rows, :]
    if scales.shape[-1] > 1:
        scales = scales.repeat_interleave(FP8_BLOCK, -1)[..., :columns]
    return matrix.values.float() * scales


def quantize_rows(values: Tensor, scales: Tensor, x: Tensor) -> None:
    """Give a row a scale for each block, or just one if `scales` has room for no more."""
    quantized = to_fp8_by_row(x) if scales.shape[1] == 1 else to_fp8(x, 1)
    values.copy_(quantized.values)
    scales.copy_(quantized.scales)


def fp8_linear(
    out: Tensor,
    x: Tensor,
    weight: Fp8Matrix,
    bias: Tensor | None,
    activation: Activation | None = None,
) -> None:
    product = x.new_empty((len(x), len(weight.values))) if activation else out
    linear(product, x, from_fp8(weight).to(x.dtype), bias)
    if activation:
        activate(out, product, activation)


def run_fp8_experts(
    out: Tensor,
    x: Tensor,
    x_scales: Tensor | None,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Fp8Matrix,
    down: Fp8Matrix,
    spread: int = 1,
    extras: ExpertExtras = SWIGLU_ONLY,
) -> None:
    """As `run_experts`. With `x_scales`, the tokens come from `quantize_rows`."""
    if x_scales is not None:
        x = from_fp8(Fp8Matrix(x, x_scales, 1)).to(out.dtype)
    used = expert_ids[expert_ids >= 0].unique()  # only these are worth dequantising
    matrices = (
        from_fp8(Fp8Matrix(values[used], scales[used], group)).to(out.dtype)
        for values, scales, group in (gate_up, down)
    )
    renumbered = torch.where(expert_ids >= 0, torch.searchsorted(used, expert_ids), -1)
    extras = biases_of(extras, used)
    run_experts(out, x, renumbered, weights, next(matrices), next(matrices), spread, extras)
