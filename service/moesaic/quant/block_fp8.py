"""FP8 (E4M3) with a scale for each block of 128 by 128, as DeepSeek and Qwen publish it.

Blocks are those of the whole stored tensor, so every layout holds the same model. Where a rank's
rows do not start a block, it repeats the block's scales for smaller groups of rows.
"""

import math

import torch
from torch import Tensor

from moesaic.core.quantization import BLOCK_FP8, FP8_BLOCK
from moesaic.kernels.inputs import FP8, Fp8Matrix
from moesaic.kernels.reference.fp8 import from_fp8, to_fp8
from moesaic.quant.fp8 import Fp8Format, Fp8Tensors
from moesaic.quant.interface import Index, Params, Region, Shape, Source


class StoredFp8(Fp8Tensors):
    scheme, usual_scales = BLOCK_FP8, "weight_scale_inv"

    def scale_shapes(self) -> list[Shape]:
        stack, (rows, columns) = self.shape[:-2], map(_blocks_in, self.shape[-2:])
        shapes = [
            (*stack, rows, columns),
            (*stack, rows, 1, columns, 1),
        ]  # the latter is ModelOpt's
        return shapes + [stack] * (rows == columns == 1)

    def read(self, index: Index, device: torch.device) -> Tensor:
        part = Region.of(index, self.shape)
        rows, columns = _within_blocks(part)
        return from_fp8(self.read_blocks(part, device))[..., rows, columns]

    def read_blocks(self, part: Region, device: torch.device) -> Fp8Matrix:
        """Return the whole blocks that hold the part's rows and columns."""
        values = self.files.read(self.name, (*part.stack, *_whole_blocks(part, self.shape)))
        blocks = (*values.shape[:-2], *map(_blocks_in, self.shape[-2:]))
        scales = self.read_scales(part.stack, device).view(blocks)
        scales = scales[..., _blocks(part.rows), _blocks(part.columns)]
        return Fp8Matrix(values.to(device), scales, FP8_BLOCK)


class BlockFp8(Fp8Format):
    scheme, whole_group = BLOCK_FP8, FP8_BLOCK

    def __init__(self, row_unit: int) -> None:
        self.group = math.gcd(row_unit, FP8_BLOCK)

    def declare(self, shape: Shape) -> dict[str, Tensor]:
        *stack, rows, columns = shape
        scales = (*stack, -(-rows // self.group), _blocks_in(columns))
        return {
            "weight": torch.empty(shape, dtype=FP8, device="meta"),
            "scales": torch.empty(scales, dtype=torch.float32, device="meta"),
        }

    def load(self, params: Params, into: Region, source: Source, part: Region) -> None:
        device = params["weight"].device
        if isinstance(source, StoredFp8):
            blocks = source.read_blocks(part, device)
        else:
            floats = source.read((*part.stack, *_whole_blocks(part, source.shape)), device)
            blocks = to_fp8(floats.to(device), FP8_BLOCK)
        rows, columns = _within_blocks(part)
        params["weight"][into.slices].copy_(blocks.values[..., rows, columns])
        scales = blocks.scales.repeat_interleave(FP8_BLOCK, -2)
        scales = scales[..., rows.start : rows.stop : self.group, :]
        first = into.rows.start // self.group
        params["scales"][(*into.stack, slice(first, first + scales.shape[-2]))].copy_(scales)


def _blocks_in(size: int) -> int:
    return -(-size // FP8_BLOCK)


def _blocks(span: range) -> slice:
    """Return the blocks that some rows, or some columns, lie in."""
    return slice(span.start // FP8_BLOCK, _blocks_in(span.stop))


def _whole_blocks(part: Region, shape: Shape) -> tuple[slice, ...]:
    """Return the part's rows and columns, widened to the edges of their blocks."""
    return tuple(
        slice(blocks.start * FP8_BLOCK, min(blocks.stop * FP8_BLOCK, size))
        for blocks, size in zip(map(_blocks, (part.rows, part.columns)), shape[-2:], strict=True)
    )


def _within_blocks(part: Region) -> tuple[slice, ...]:
    """Return where the part lies in its `_whole_blocks`."""
    return tuple(
        slice(span.start % FP8_BLOCK, span.start % FP8_BLOCK + len(span))
        for span in (part.rows, part.columns)
    )
