"""FP8 (E4M3) with a scale for each block of 128 by 128, as DeepSeek and Qwen publish it.

Blocks are those of the whole stored tensor, so every layout holds the same model. Where a rank's
rows do not start a block, it repeats the block's scales for smaller groups of rows.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.core.errors import StartupError
from moesaic.core.quantization import BLOCK_FP8, FP8_BLOCK
from moesaic.kernels import ops
from moesaic.kernels.backends import require_fp8
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.kernels.inputs import FP8, Fp8Matrix
from moesaic.kernels.reference.fp8 import from_fp8, to_fp8
from moesaic.kernels.token_formats import Fp8Tokens, TokenFormat
from moesaic.parallel.dispatch import RoutedTokens
from moesaic.quant.config import QUANTISATIONS
from moesaic.quant.interface import Index, Params, Region, Shape, Source, TensorFiles, WeightFormat
from moesaic.quant.plain import FLOAT_TYPES

_STORED_TYPE = "F8_E4M3"
_SCALE_TYPES = FLOAT_TYPES | {"F8_E8M0", "U8"}  # the last two hold powers of two


class StoredFp8(NamedTuple):
    """A checkpoint's FP8 weight, with its tensor of scales."""

    files: TensorFiles
    name: str
    shape: Shape

    @property
    def scales(self) -> str:
        return f"{self.name}_scale_inv"

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, self.scales

    def check(self) -> None:
        is_matrix = len(self.shape) > 1
        self.files.require(self.name, self.shape, {_STORED_TYPE} if is_matrix else ())
        if self.scales not in self.files.names:
            raise StartupError(
                f"The tensor {self.name} is FP8, but {self.scales} is missing. {QUANTISATIONS}"
            )
        blocks = (*self.shape[:-2], *map(_blocks_in, self.shape[-2:]))
        self.files.require(self.scales, blocks, _SCALE_TYPES)

    def read(self, index: Index, device: torch.device) -> Tensor:
        *stack, rows, columns = (*index, *[slice(None)] * len(self.shape))[: len(self.shape)]
        assert isinstance(rows, slice)
        assert isinstance(columns, slice)
        part = Region((), range(self.shape[-2])[rows], range(self.shape[-1])[columns])
        rows, columns = _within_blocks(part)
        return from_fp8(self.read_blocks(tuple(stack), part, device))[..., rows, columns]

    def read_blocks(self, stack: Index, part: Region, device: torch.device) -> Fp8Matrix:
        """Return the whole blocks that hold the part's rows and columns."""
        values = self.files.read(self.name, (*stack, *_whole_blocks(part, self.shape)))
        scales = self.files.read(self.scales, (*stack, _blocks(part.rows), _blocks(part.columns)))
        if scales.itemsize == 1:
            scales = scales.view(torch.float8_e8m0fnu)
        return Fp8Matrix(values.to(device), scales.float().to(device), FP8_BLOCK)


class BlockFp8(WeightFormat):
    scheme = BLOCK_FP8

    def __init__(self, row_unit: int) -> None:
        self.group = math.gcd(row_unit, FP8_BLOCK)  # the rows that share their scales

    @staticmethod
    def stores(files: TensorFiles, name: str) -> bool:
        return files.dtype(name) == _STORED_TYPE

    @staticmethod
    def open(files: TensorFiles, name: str, shape: Shape) -> StoredFp8:
        return StoredFp8(files, name, shape)

    @staticmethod
    def require_device(device: torch.device) -> None:
        require_fp8(device)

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
            blocks = source.read_blocks(part.stack, part, device)
        else:
            floats = source.read((*part.stack, *_whole_blocks(part, source.shape)), device)
            blocks = to_fp8(floats.to(device), FP8_BLOCK)
        rows, columns = _within_blocks(part)
        params["weight"][into.slices].copy_(blocks.values[rows, columns])
        scales = blocks.scales.repeat_interleave(FP8_BLOCK, 0)[rows][:: self.group]
        first = into.rows.start // self.group
        params["scales"][into.stack][first : first + len(scales)] = scales

    def linear(self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None) -> None:
        ops.fp8_linear(out, x, Fp8Matrix(params["weight"], params["scales"], self.group), bias)

    def experts(
        self,
        out: Tensor,
        tokens: RoutedTokens,
        gate_up: Params,
        down: Params,
        spread: int,
        extras: ExpertExtras,
    ) -> None:
        x, ids, weights, x_scales = tokens
        first = Fp8Matrix(gate_up["weight"], gate_up["scales"], self.group)
        second = Fp8Matrix(down["weight"], down["scales"], FP8_BLOCK)
        ops.run_fp8_experts(out, x, x_scales, ids, weights, first, second, spread, extras)

    def token_format(self, like: Tensor) -> type[TokenFormat]:
        """Send FP8 tokens on a GPU, whose experts would quantise them anyway. The CPU's do not."""
        return Fp8Tokens if like.is_cuda and like.shape[1] % FP8_BLOCK == 0 else TokenFormat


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
