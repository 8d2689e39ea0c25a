"""The soft cap of logits, and the mending of rough ones."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.reference.logits import GROUPS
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


@overlapping
@triton.jit
def _rescore(
    logits,
    hidden,
    weight,
    logits_stride,
    hidden_stride,
    N: tl.constexpr,
    H: tl.constexpr,
    GROUPS: tl.constexpr,
    OWN: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Find the best token in each of OWN groups of a row, and multiply it out."""
    wait_for_earlier()
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * OWN + tl.arange(0, OWN)
    logits += row * logits_stride
    best, tokens = tl.full((OWN,), float("-inf"), tl.float32), groups
    for first in range(0, N, DEPTH * GROUPS):
        ids = first + tl.arange(0, DEPTH)[:, None] * GROUPS + groups[None, :]
        rough = tl.load(logits + ids, ids < N, float("-inf")).to(tl.float32)
        top = tl.max(rough, 0)
        winners = tl.min(tl.where(rough == top[None, :], ids, N), 0)
        best, tokens = tl.maximum(best, top), tl.where(top > best, winners, tokens)
    rows, exact = weight + tokens.to(tl.int64)[:, None] * H, tl.zeros((OWN, COLUMNS), tl.float32)
    for first in tl.static_range(0, H, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(hidden + row * hidden_stride + columns, columns < H, 0.0).to(tl.float32)
        exact += x * tl.load(rows + columns, (tokens[:, None] < N) & (columns < H), 0.0)
    tl.store(logits + tokens, tl.sum(exact, 1), tokens < N)


def rescore_best(logits: Tensor, hidden: Tensor, weight: Tensor) -> None:
    strides, own = (logits.stride(0), hidden.stride(0)), 8
    _rescore[(len(logits), GROUPS // own)](
        logits, hidden, weight, *strides, *weight.shape, GROUPS, own, 1024, 1024, num_warps=8
    )
