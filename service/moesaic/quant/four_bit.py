"""The one format that holds every 4-bit scheme: INT4, MXFP4 and NVFP4.

Groups are those of the whole stored row, so every layout holds the same model. Where a rank's
columns are only a part of a group, it repeats the group's scale for shorter ones.
"""

import math

import torch
from torch import Tensor

from moesaic.core.errors import StartupError
from moesaic.core.quantization import LONGEST_GROUP, SHORTEST_GROUP, FourBitScheme
from moesaic.kernels import ops
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.kernels.inputs import FourBitMatrix
from moesaic.kernels.reference.four_bit import SCALE_TYPES, to_four_bit
from moesaic.parallel.dispatch import RoutedTokens
from moesaic.quant.interface import Params, Region, Shape, Source, WeightFormat


class FourBit(WeightFormat):
    scheme: FourBitScheme

    def __init__(self, scheme: FourBitScheme) -> None:
        self.scheme = scheme

    @staticmethod
    def require_device(device: torch.device) -> None:
        """Every device can, since the products are in the model's type."""

    def declare(self, shape: Shape) -> dict[str, Tensor]:
        *rows, columns = shape
        scheme = self.scheme
        group = math.gcd(scheme.group or 0, LONGEST_GROUP, columns)
        if group < SHORTEST_GROUP:
            raise StartupError(
                f"A rank would hold {columns} columns of a matrix, which cuts across the groups "
                f"of {scheme.name}. That must be a multiple of {SHORTEST_GROUP}."
            )

        def empty(dtype: torch.dtype, *last: int) -> Tensor:
            return torch.empty((*rows, *last), dtype=dtype, device="meta")

        tensors = {
            "weight": empty(torch.uint8, columns // 2),
            "scales": empty(SCALE_TYPES[scheme.scale_type], columns // group),
        }
        if scheme.zero_points:
            tensors["zero_points"] = empty(torch.uint8, columns // group)
        if scheme.row_scales:
            tensors["row_scales"] = empty(torch.float32)
        return tensors

    def matrix(self, params: Params) -> FourBitMatrix:
        zeros, row_scales = params.get("zero_points"), params.get("row_scales")
        codebook = self.scheme.codebook
        return FourBitMatrix(params["weight"], params["scales"], zeros, row_scales, codebook)

    def load(self, params: Params, into: Region, source: Source, part: Region) -> None:
        held, columns = self.matrix(params), part.columns
        device = held.values.device
        read = to_four_bit(source.read(part.slices[:-1], device).to(device), self.scheme)
        rows = into.slices[:-1]
        held.values[rows] = read.values[:, columns.start // 2 : columns.stop // 2]
        groups = torch.arange(columns.start, columns.stop, held.group, device=device) // read.group
        held.scales[rows] = read.scales[:, groups]
        if held.zero_points is not None and read.zero_points is not None:
            held.zero_points[rows] = read.zero_points[:, groups]
        if held.row_scales is not None and read.row_scales is not None:
            held.row_scales[rows] = read.row_scales

    def linear(self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None) -> None:
        ops.four_bit_linear(out, x, self.matrix(params), bias)

    def experts(
        self,
        out: Tensor,
        tokens: RoutedTokens,
        gate_up: Params,
        down: Params,
        spread: int,
        extras: ExpertExtras,
    ) -> None:
        x, ids, weights, _ = tokens
        first, second = self.matrix(gate_up), self.matrix(down)
        ops.run_four_bit_experts(out, x, ids, weights, first, second, spread, extras)
