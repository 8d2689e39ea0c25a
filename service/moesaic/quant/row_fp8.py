"""FP8 (E4M3) with a scale for each row, which checkpoints call a channel, or for each tensor.

A tensor's one scale is held as that of each of its rows. So the parts of a fused matrix keep their
own scales, and no weight is rounded again.
"""

import math

import torch
from torch import Tensor

from moesaic.core.quantization import ROW_FP8
from moesaic.kernels.inputs import FP8, Fp8Matrix
from moesaic.kernels.reference.fp8 import from_fp8, to_fp8_by_row
from moesaic.quant.fp8 import Fp8Format, Fp8Tensors
from moesaic.quant.interface import Index, Params, Region, Shape, Source


class StoredRowFp8(Fp8Tensors):
    scheme, usual_scales = ROW_FP8, "weight_scale"

    def scale_shapes(self) -> list[Shape]:
        return [(*self.shape[:-1], 1), self.shape[:-1], *self.shapes_of_one_scale()]

    def read(self, index: Index, device: torch.device) -> Tensor:
        return from_fp8(self.read_rows(Region.of(index, self.shape), device))

    def read_rows(self, part: Region, device: torch.device) -> Fp8Matrix:
        values, stored = self.files.read(self.name, part.slices), self.files.shape(self.scales)
        if math.prod(stored) == 1:
            scales = self.read_scales((), device).view(1)
        else:
            index = part.stack if stored in self.shapes_of_one_scale() else part.slices[:-1]
            scales = self.read_scales(index, device).reshape(*values.shape[:-2], -1, 1)
        return Fp8Matrix(values.to(device), scales.expand(*values.shape[:-1], 1), 1)


class RowFp8(Fp8Format):
    scheme, group, whole_group = ROW_FP8, 1, 1

    def __init__(self, row_unit: int = 1) -> None:
        """Rows share nothing, so any cut will do."""

    def declare(self, shape: Shape) -> dict[str, Tensor]:
        return {
            "weight": torch.empty(shape, dtype=FP8, device="meta"),
            "scales": torch.empty((*shape[:-1], 1), dtype=torch.float32, device="meta"),
        }

    def load(self, params: Params, into: Region, source: Source, part: Region) -> None:
        device = params["weight"].device
        if isinstance(source, StoredRowFp8):
            values, scales, _ = source.read_rows(part, device)
        else:  # from whole rows, so that every layout holds the same model
            *rows, columns = part.slices
            whole = to_fp8_by_row(source.read((*rows, slice(None)), device).to(device))
            values, scales = whole.values[..., columns], whole.scales
        params["weight"][into.slices].copy_(values)
        params["scales"][into.slices[:-1]].copy_(scales)
