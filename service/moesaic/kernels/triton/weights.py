"""A 16-bit or FP8 matrix, as the kernels that multiply either take it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.quantization import FP8_BLOCK
from moesaic.kernels import cards
from moesaic.kernels.inputs import Fp8Matrix


class Form(NamedTuple):
    """What a kernel may be compiled for."""

    height: int
    depth: int
    itemsize: int
    group: int = FP8_BLOCK  # the rows that share their scales
    by_row: bool = False


def parts(matrix: Tensor | Fp8Matrix) -> tuple[Tensor, Tensor | None, Form]:
    """Return its values, its scales and its form. A card without FP8 gets the values' bytes."""
    values = matrix if isinstance(matrix, Tensor) else matrix.values
    height, depth = values.shape[-2:]
    if isinstance(matrix, Tensor):
        return values, None, Form(height, depth, values.element_size())
    if not cards.has_fp8(values.device) and not triton.knobs.runtime.interpret:
        values = values.view(torch.int8)
    return values, matrix.scales, Form(height, depth, 1, matrix.group, matrix.by_row)


def _widening(kind: str, shift: int, mask: int, gain: int) -> tl.constexpr:
    """Return the PTX that turns four FP8 bytes into two pairs of 16-bit floats.

    Each byte is extended with its sign and shifted into place. Its exponent then lacks a constant.
    """
    pairs = "".join(
        f"prmt.b32 t, four, 0, {order}; shl.b32 t, t, {shift}; and.b32 t, t, {mask * 0x10001};"
        f"fma.rn.{kind}x2 ${pair}, t, gain, zero;"
        for pair, order in enumerate((0x9180, 0xB3A2))
    )
    constants = f"mov.b32 four, $2; mov.b32 gain, {gain * 0x10001}; mov.b32 zero, 0x80008000;"
    return tl.constexpr(f"{{ .reg .b32 t, gain, zero, four; {constants} {pairs} }}")


_TO_BFLOAT16 = _widening("bf16", 4, 0x87F0, 0x7B80)  # 2^120
_TO_FLOAT16 = _widening("f16", 7, 0xBF80, 0x5C00)  # 2^8


@triton.jit
def widened(values, TYPE: tl.constexpr):
    """Convert weights, exactly."""
    if values.dtype == tl.int8 and TYPE.is_bf16():
        values = tl.inline_asm_elementwise(_TO_BFLOAT16, "=r,=r,r", [values], tl.bfloat16, True, 4)
    elif values.dtype == tl.int8:
        values = tl.inline_asm_elementwise(_TO_FLOAT16, "=r,=r,r", [values], tl.float16, True, 4)
    return values.to(TYPE)
