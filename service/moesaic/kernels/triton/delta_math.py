"""What the decode and prefill kernels of Gated DeltaNet, KDA and Mamba-2 share."""

import triton
import triton.language as tl

from moesaic.kernels.delta_inputs import CHUNK, UNIT_EPS, DeltaState, DeltaWeights

_UNIT_EPS = tl.constexpr(UNIT_EPS)
_CHUNK = tl.constexpr(CHUNK)
_LEVELS = tl.constexpr(CHUNK.bit_length() - 1)


def sizes_of(state: DeltaState, weights: DeltaWeights) -> dict[str, int]:
    """Return the kernels' sizes, by their names there.

    HK and HV count key and value heads, and DK and DV are their widths. C is the channels, N a
    projected row's width, W the convolution's, and RING the inputs kept for it.
    """
    _, heads, key_dim, value_dim = state.matrices.shape
    _, ring, channels = state.recent.shape
    gates = heads * (2 if weights.skip is None else 1)
    if weights.floor is not None:
        gates = (heads + 2) * key_dim + heads
    return {
        "HK": (channels - heads * value_dim) // (2 * key_dim),
        "HV": heads,
        "DK": key_dim,
        "DV": value_dim,
        "C": channels,
        "N": channels + heads * value_dim + gates,
        "W": weights.conv.shape[1],
        "RING": ring,
    }


@triton.jit
def within(columns, D: tl.constexpr, BLOCK: tl.constexpr):
    """Return which of a block's columns a head of width D has. If blocks fit it, that is free."""
    return tl.full(columns.shape, True, tl.int1) if D % BLOCK == 0 else columns < D


@triton.jit
def head_columns(D: tl.constexpr):
    """Return a head's columns, padded to a power of two, and which of them are real."""
    BLOCK: tl.constexpr = triton.next_power_of_2(D)
    columns = tl.arange(0, BLOCK)
    return columns, within(columns, D, BLOCK)


@triton.jit
def unit(x):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _UNIT_EPS)


@triton.jit
def time_step(pace, weights, head):
    x = pace.to(tl.float32) + tl.load(weights.decay_bias + head)
    small = tl.exp(-tl.abs(x))
    # log(1 + small), by its series where the sum would lose the digits.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def log_decay(step, weights, head):
    return -tl.exp(tl.load(weights.log_decay_rate + head)) * step


@triton.jit
def channel_log_decays(paces, weights, head, keys, DK: tl.constexpr):
    x = paces.to(tl.float32) + tl.load(weights.decay_bias + head * DK + keys)
    return weights.floor * tl.sigmoid(tl.exp(tl.load(weights.log_decay_rate + head)) * x)


@triton.jit
def invert(lower, EXACT: tl.constexpr):
    """Return the inverse of 1 + `lower`, joining diagonal blocks pairwise: 2 wide, then 4, …

    With keys of length 1, no entry exceeds 1. So float16 is as exact as TF32, and is quicker.
    """
    TYPE: tl.constexpr = tl.float32 if EXACT else tl.float16
    apart = tl.arange(0, _CHUNK)[:, None] ^ tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, 0.0) - tl.where(apart == 1, lower, 0.0)
    lower = lower.to(TYPE)
    for level in tl.static_range(1, _LEVELS):
        between, known = tl.where(apart >> level == 1, lower, 0.0), inverse.to(TYPE)
        joined = -tl.dot(known, between, input_precision="ieee")
        inverse = tl.dot(joined.to(TYPE), known, inverse, input_precision="ieee")
    return inverse


@triton.jit
def gated_norm(x, gate, gain, eps, D: tl.constexpr, SILU: tl.constexpr):
    gate = gate.to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / D + eps)
    return (normed * gain * gate if SILU else normed * gain) * tl.sigmoid(gate)
