"""The residual sum of sublayers that have norms after them, and all its norms, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier


@triton.jit
def _gains(norms, INDEX: tl.constexpr, columns, N: tl.constexpr):
    gains = 1.0
    if len(norms) > INDEX:
        gains = tl.load(norms[INDEX] + columns, columns < N, 0.0)
    return gains


@triton.jit
def _unit(x, eps, N: tl.constexpr):
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / N + eps)


@overlapping
@triton.jit(do_not_specialize=["tokens"])
def _add_normed(
    out,
    summed,
    residual,
    updates,
    post_norms,
    scale,
    stream_scale,
    pre_norms,
    eps,
    tokens,
    N: tl.constexpr,
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(N))
    at, inside = token * N + columns, columns < N
    after = [_gains(post_norms, index, columns, N) for index in (0, 1, 2)]
    before = [_gains(pre_norms, index, columns, N) for index in (0, 1, 2)]
    factor = 1.0 if stream_scale is None else tl.load(stream_scale).to(tl.float32)
    wait_for_earlier()
    x, update = tl.load(residual + at, inside, 0.0), tl.load(updates[0] + at, inside, 0.0)
    if len(updates) == 2:
        other = tl.load(updates[1] + at, inside, 0.0)
        update = _unit(update, eps, N) * after[0] + _unit(other, eps, N) * after[1]
    update = (_unit(update, eps, N) * after[len(post_norms) - 1]).to(x.dtype)
    x = ((x.to(tl.float32) + scale * update.to(tl.float32)) * factor).to(x.dtype)
    tl.store(summed + at, x, inside)
    unit = _unit(x, eps, N)
    for index in tl.static_range(len(pre_norms)):
        tl.store(out + (index * tokens + token) * N + columns, unit * before[index], inside)


def add_normed(
    out: Tensor,
    summed: Tensor,
    residual: Tensor,
    updates: tuple[Tensor, ...],
    post_norms: tuple[Tensor, ...],
    scale: float,
    stream_scale: Tensor | None,
    pre_norms: tuple[Tensor, ...],
    eps: float,
) -> None:
    tokens, width = summed.shape
    _add_normed[(tokens,)](
        *(out, summed, residual, updates, post_norms, scale, stream_scale, pre_norms, eps),
        *(tokens, width),
        num_warps=min(max(triton.next_power_of_2(width) // 256, 1), 16),
    )
