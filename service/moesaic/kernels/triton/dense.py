"""Matrix products, norms and activations."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.reference.dense import float32_linear as float32_cublas
from moesaic.kernels.reference.dense import linear as cublas
from moesaic.kernels.triton import gated, streamed, vectors
from moesaic.kernels.triton.activation import activated
from moesaic.kernels.triton.few_tiles import choose_stream_tiling, multiplies_as_vectors
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.kernels.triton.tiles import choose_gated_tiling
from moesaic.models.spec import Activation


def _multiply_few(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None
) -> bool:
    """Run a product if it has few enough tokens for our own kernels, and say whether it had."""
    if multiplies_as_vectors(len(x), weight):
        vectors.linear(out, x, weight, bias, activation)
    elif tiles := choose_stream_tiling(out, x, weight):
        streamed.multiply(out, x, None, weight, bias, activation, tiles)
    else:
        return False
    return True


def linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if not _multiply_few(out, x, weight, bias, None):
        cublas(out, x, weight, bias)


def activated_linear(out: Tensor, x: Tensor, weight: Tensor, activation: Activation) -> None:
    if _multiply_few(out, x, weight, None, activation):
        return
    if activation.gated and (choice := choose_gated_tiling(out, weight)):
        gated.multiply(out, x, weight, activation, *choice)
    else:
        linear(product := x.new_empty((len(x), len(weight))), x, weight, None)
        activate(out, product, activation)


def float32_linear(out: Tensor, x: Tensor, weight: Tensor) -> None:
    if not _multiply_few(out, x, weight, None, None):
        float32_cublas(out, x, weight)


@overlapping
@triton.jit
def _norm(
    out,
    summed,
    residual,
    update,
    scale,
    weight,
    eps,
    STRIDE: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < N
    at = tl.program_id(0).to(tl.int64) * N + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    wait_for_earlier()
    x = tl.load(residual + tl.program_id(0).to(tl.int64) * STRIDE + columns, inside, 0.0)
    if update is not None:
        change = tl.load(update + at, inside, 0.0).to(tl.float32)
        x = (x.to(tl.float32) + scale * change).to(x.dtype)
        tl.store(summed + at, x, inside)
    x = x.to(tl.float32)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / N + eps) * gain, inside)


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    add_rms_norm(out, None, x, None, 1.0, weight, eps)


def add_rms_norm(
    out: Tensor,
    summed: Tensor | None,
    residual: Tensor,
    update: Tensor | None,
    scale: float,
    weight: Tensor,
    eps: float,
) -> None:
    tokens, width = out.shape
    block = triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 16)
    _norm[(tokens,)](
        out,
        summed,
        residual,
        update,
        scale,
        weight,
        eps,
        residual.stride(0),
        width,
        block,
        num_warps=warps,
    )


@overlapping
@triton.jit
def _activate(out, product, ACTIVATION: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr):
    wait_for_earlier()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < N
    product += token * (2 if ACTIVATION.gated else 1) * N + columns
    first = tl.load(product, inside).to(tl.float32)
    up = tl.load(product + N, inside).to(tl.float32) if ACTIVATION.gated else first
    tl.store(out + token * N + columns, activated(first, up, ACTIVATION), inside)


def activate(out: Tensor, product: Tensor, activation: Activation) -> None:
    tokens, width = out.shape
    _activate[(tokens, triton.cdiv(width, 2048))](out, product, activation, width, 2048)


@overlapping
@triton.jit
def _sigmoid_gate(out, x, gate, N: tl.constexpr, GATE_STRIDE: tl.constexpr, BLOCK: tl.constexpr):
    wait_for_earlier()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < N
    share = tl.sigmoid(tl.load(gate + token * GATE_STRIDE + columns, inside).to(tl.float32))
    tl.store(out + token * N + columns, tl.load(x + token * N + columns, inside) * share, inside)


def sigmoid_gate(out: Tensor, x: Tensor, gate: Tensor) -> None:
    tokens, width = out.shape
    _sigmoid_gate[(tokens, triton.cdiv(width, 2048))](out, x, gate, width, gate.stride(0), 2048)


@overlapping
@triton.jit
def _add_gated(out, update, x, gate_weight, N: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(N))
    inside = columns < N
    at = tl.program_id(0).to(tl.int64) * N + columns
    weight = tl.load(gate_weight + columns, inside, 0.0).to(tl.float32)
    wait_for_earlier()
    share = tl.sigmoid(tl.sum(tl.load(x + at, inside, 0.0) * weight))
    tl.store(out + at, tl.load(out + at, inside) + tl.load(update + at, inside) * share, inside)


def add_gated(out: Tensor, update: Tensor, x: Tensor, gate_weight: Tensor) -> None:
    _add_gated[(len(out),)](out, update, x, gate_weight, out.shape[1])
