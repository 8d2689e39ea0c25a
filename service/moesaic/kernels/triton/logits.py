"""The soft cap of logits."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier


@overlapping
@triton.jit
def _cap(logits, cap, N: tl.constexpr, BLOCK: tl.constexpr):
    wait_for_earlier()
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + tl.program_id(0).to(tl.int64) * N + columns
    x = tl.load(at, columns < N).to(tl.float32)
    tl.store(at, cap * (2 * tl.sigmoid(2 * x / cap) - 1), columns < N)  # cap * tanh(x / cap)


def cap_logits(logits: Tensor, cap: float) -> None:
    rows, width = logits.shape
    _cap[(rows, triton.cdiv(width, 2048))](logits, cap, width, 2048)
