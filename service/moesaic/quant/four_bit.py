"""The one format that holds every 4-bit scheme: INT4, MXFP4 and NVFP4.

Groups are those of the whole stored row, so every layout holds the same model. Where a rank's
columns are only a part of a group, it repeats the group's scale for shorter ones.
"""

import torch
from torch import Tensor

from moesaic.core.errors import StartupError
from moesaic.core.quantization import SHORTEST_GROUP, FourBitScheme
from moesaic.kernels import ops
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.kernels.inputs import FourBitMatrix
from moesaic.kernels.reference.four_bit import (
    HELD_SCALE_TYPES,
    MIDDLE_CODE,
    Codes,
    held_group,
    round_to_codes,
)
from moesaic.models.spec import Activation
from moesaic.parallel.dispatch import RoutedTokens
from moesaic.quant.interface import Params, Region, Shape, Source, WeightFormat
from moesaic.quant.stored_four_bit import StoredFourBit


class FourBit(WeightFormat):
    scheme: FourBitScheme
    _group: int  # as held

    def __init__(self, scheme: FourBitScheme) -> None:
        self.scheme = scheme

    def declare(self, shape: Shape) -> dict[str, Tensor]:
        *stack, rows, columns = shape
        scheme = self.scheme
        self._group = held_group(scheme, columns)
        if self._group < SHORTEST_GROUP:
            raise StartupError(
                f"A rank would hold {columns} columns of a matrix, which cuts across the groups "
                f"of {scheme.name}. That must be a multiple of {SHORTEST_GROUP}."
            )

        def empty(dtype: torch.dtype, *last: int) -> Tensor:
            return torch.empty((*stack, *last), dtype=dtype, device="meta")

        tensors = {
            "weight": empty(torch.int32, rows, 4 * -(-columns // 32)),
            "scales": empty(HELD_SCALE_TYPES[scheme.scale_type], columns // self._group, rows),
        }
        if scheme.zero_points:
            tensors["zero_points"] = empty(torch.uint8, columns // self._group, rows)
        if scheme.row_scales:
            tensors["row_scales"] = empty(torch.float32, rows)
        return tensors

    def matrix(self, params: Params, group: int | None = None) -> FourBitMatrix:
        zeros, row_scales = params.get("zero_points"), params.get("row_scales")
        kind = self.scheme.codebook, group or self._group
        return FourBitMatrix(params["weight"], params["scales"], zeros, row_scales, *kind)

    def load(self, params: Params, into: Region, source: Source, part: Region) -> None:
        device = params["weight"].device
        if isinstance(source, StoredFourBit):
            codes = source.read_codes(part, device)
            codes = codes.regrouped(part.columns, source.group, self._group)
        else:  # from whole rows, so that every layout holds the same model
            floats = source.read(part.slices[:-1], device).to(device)
            codes = round_to_codes(floats, self.scheme, part.columns)
        self.hold(params, into, codes)

    def hold(self, params: Params, into: Region, codes: Codes) -> None:
        """Write whole rows."""
        new, rows = codes.arranged(self.scheme.codebook), into.slices[:-1]
        by_group = (*into.stack, slice(None), rows[-1])
        params["weight"][rows] = new.values
        params["scales"][by_group] = new.scales
        if self.scheme.zero_points:
            zeros = new.zero_points
            params["zero_points"][by_group] = MIDDLE_CODE if zeros is None else zeros
        if new.row_scales is not None:
            params["row_scales"][rows] = new.row_scales

    def linear(self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None) -> None:
        ops.four_bit_linear(out, x, self.matrix(params), bias)

    def activated_linear(
        self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None, activation: Activation
    ) -> None:
        ops.four_bit_linear(out, x, self.matrix(params), bias, activation)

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
        first, second = self.stacks(gate_up, down, extras.activation)
        ops.run_four_bit_experts(out, x, ids, weights, first, second, spread, extras)

    def stacks(
        self, gate_up: Params, down: Params, activation: Activation
    ) -> tuple[FourBitMatrix, FourBitMatrix]:
        inner = gate_up["weight"].shape[1] // activation.projections
        return self.matrix(gate_up), self.matrix(down, held_group(self.scheme, inner))
