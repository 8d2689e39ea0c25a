"""Mamba-2's norm, which gates first, and then norms each group of heads."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.triton.delta_math import head_columns
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier


@overlapping
@triton.jit
def _norm_group(
    out, x, gate, gains, eps, GATE_STRIDE: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr
):
    token, group = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS
    columns, real = head_columns(WIDTH)
    columns += group * WIDTH
    gain = tl.load(gains + columns, real, 0.0).to(tl.float32)
    wait_for_earlier()
    at = token * GROUPS * WIDTH + columns
    gated = tl.load(gate + token * GATE_STRIDE + columns, real, 0.0).to(tl.float32)
    gated *= tl.sigmoid(gated) * tl.load(x + at, real, 0.0).to(tl.float32)
    tl.store(out + at, gated * tl.rsqrt(tl.sum(gated * gated) / WIDTH + eps) * gain, real)


def gate_and_norm(out: Tensor, x: Tensor, gate: Tensor, gains: Tensor, eps: float) -> None:
    groups, width = gains.shape
    warps = 1 if width <= 512 else 4
    _norm_group[(x.shape[0] * groups,)](
        out, x, gate, gains, eps, gate.stride(0), groups, width, num_warps=warps
    )
