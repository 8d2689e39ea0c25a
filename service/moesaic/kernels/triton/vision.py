"""Rotary embedding for patches, and attention that reads its spans on the device."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.triton.softmax import LOG2_E, start_softmax, update_softmax


@triton.jit
def _rotate(qkv, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr):
    patch = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, triton.next_power_of_2(2 * HEADS))[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    lows, inside = qkv + (patch * 3 * HEADS + heads) * 2 * HALF + pairs, heads < 2 * HEADS
    inside &= pairs < HALF
    low, high = tl.load(lows, inside).to(tl.float32), tl.load(lows + HALF, inside).to(tl.float32)
    along = tl.load(cos + patch * HALF + pairs, pairs < HALF)
    across = tl.load(sin + patch * HALF + pairs, pairs < HALF)
    tl.store(lows, low * along - high * across, inside)
    tl.store(lows + HALF, high * along + low * across, inside)


def rotate_patches(qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
    patches, _, heads, head_dim = qkv.shape
    _rotate[(patches,)](qkv, cos, sin, heads, head_dim // 2)


@triton.jit
def _norm_and_rotate(qkv, gains, cos, sin, eps, HEADS: tl.constexpr, HALF: tl.constexpr):
    patch, part = tl.program_id(0).to(tl.int64), tl.program_id(1)  # queries, keys or values
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    QUARTER: tl.constexpr = HALF // 2
    columns = tl.where(pairs < QUARTER, HALF + pairs, pairs - QUARTER)
    lows = qkv + ((patch * 3 + part) * HEADS + heads) * 2 * HALF + columns
    inside, turns = (heads < HEADS) & (pairs < HALF), (part < 2) & (pairs < HALF)
    low = tl.load(lows, inside, 0.0).to(tl.float32)
    high = tl.load(lows + QUARTER, inside, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
    gains += part * 2 * HALF + columns
    low *= inverse * tl.load(gains, turns, 1.0)
    high *= inverse * tl.load(gains + QUARTER, turns, 1.0)
    along = tl.load(cos + patch * HALF + pairs, turns, 1.0)
    across = tl.load(sin + patch * HALF + pairs, turns, 0.0)
    tl.store(lows, low * along - high * across, inside)
    tl.store(lows + QUARTER, high * along + low * across, inside)


def norm_and_rotate_patches(
    qkv: Tensor, gains: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> None:
    patches, _, heads, head_dim = qkv.shape
    _norm_and_rotate[(patches, 3)](qkv, gains, cos, sin, eps, heads, head_dim // 2)


@triton.jit
def _load(rows, real, FIRST: tl.constexpr, COUNT: tl.constexpr, D: tl.constexpr):
    columns = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(rows[:, None] + columns, real[:, None] & (columns < D), 0.0)


@triton.jit
def _absorb(
    sums,
    query,
    keys,
    first,
    last,
    starts,
    ends,
    scale,
    MASKED: tl.constexpr,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Add the keys from `first` to `last` to a running softmax."""
    softmax, main, rest = sums
    for start in range(first, last, BLOCK_K):
        at = start + tl.arange(0, BLOCK_K)
        rows = keys + at.to(tl.int64) * 3 * WIDTH
        real = at < last if MASKED else tl.full((BLOCK_K,), True, tl.int1)
        scores = tl.dot(query[0], tl.trans(_load(rows, real, 0, MAIN, D)), input_precision="ieee")
        if D > MAIN:
            others = tl.trans(_load(rows, real, MAIN, REST, D))
            scores = tl.dot(query[1], others, scores, input_precision="ieee")
        if MASKED:
            seen = (at[None, :] >= starts[:, None]) & (at[None, :] < ends[:, None])
            scores = tl.where(seen, scores, -float("inf"))
        softmax, weights, decay = update_softmax(softmax, scores, scale)
        weights = weights.to(query[0].dtype)
        values = _load(rows + WIDTH, real, 0, MAIN, D)
        main = tl.dot(weights, values, main * decay, input_precision="ieee")
        if D > MAIN:
            values = _load(rows + WIDTH, real, MAIN, REST, D)
            rest = tl.dot(weights, values, rest * decay, input_precision="ieee")
    return softmax, main, rest


@triton.jit(do_not_specialize=["patches"])
def _attend(
    out,
    qkv,
    spans,
    patches,
    scale,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Attend for a block of patches in one head.

    The head is taken in two parts, since sizes such as 72 and 80 would be padded to 128.
    """
    at, head = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q), tl.program_id(1) * D
    real = at < patches
    starts, ends = tl.load(spans + 2 * at, real, 0), tl.load(spans + 2 * at + 1, real, 0)
    last = tl.max(ends)
    first = tl.min(tl.where(ends > 0, starts, last))
    # Where all these queries share a span, whole blocks of keys need no mask.
    plain = first + tl.where(tl.max(starts) == first, (last - first) // BLOCK_K * BLOCK_K, 0)
    rows = qkv + at.to(tl.int64) * 3 * WIDTH + head
    query = _load(rows, real, 0, MAIN, D), _load(rows, real, MAIN, REST, D)
    sums = (
        start_softmax(BLOCK_Q),
        tl.zeros((BLOCK_Q, MAIN), tl.float32),
        tl.zeros((BLOCK_Q, REST), tl.float32),
    )
    keys = qkv + WIDTH + head
    sums = _absorb(
        sums, query, keys, first, plain, starts, ends, scale, False, WIDTH, D, MAIN, REST, BLOCK_K
    )
    softmax, main, rest = _absorb(
        sums, query, keys, plain, last, starts, ends, scale, True, WIDTH, D, MAIN, REST, BLOCK_K
    )
    share = tl.where(ends > 0, 1 / tl.maximum(softmax[1], 1e-30), 0.0)[:, None]
    rows, columns = out + at.to(tl.int64)[:, None] * WIDTH + head, tl.arange(0, MAIN)[None, :]
    tl.store(rows + columns, main * share, real[:, None] & (columns < D))
    if D > MAIN:
        others = MAIN + tl.arange(0, REST)[None, :]
        tl.store(rows + others, rest * share, real[:, None] & (others < D))


def span_attention(out: Tensor, qkv: Tensor, spans: Tensor, scale: float | None = None) -> None:
    patches, heads, head_dim = out.shape
    main = max(1 << (head_dim.bit_length() - 1), 16)
    rest = triton.next_power_of_2(max(head_dim - main, 16))
    scale = (scale or head_dim**-0.5) * LOG2_E
    block_k = 64 if out.element_size() == 2 else 32
    _attend[(triton.cdiv(patches, 64), heads)](
        out, qkv, spans, patches, scale, heads * head_dim, head_dim, main, rest, 64, block_k
    )
