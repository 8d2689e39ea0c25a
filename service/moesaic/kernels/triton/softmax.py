"""The online softmax of all attention kernels, which takes the keys a block at a time.

It works in base 2, which the hardware computes directly. So a launch's scale includes LOG2_E.
"""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)
_LOG2_E = tl.constexpr(LOG2_E)


@triton.jit
def start_softmax(QUERIES: tl.constexpr):
    """Return each query's peak score and its total weight, before any key."""
    # Finite, so that a block whose scores are all -inf weighs nothing and makes no NaN.
    return tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)


@triton.jit
def softmax_of_sinks(sinks, heads, counted):
    """Start a softmax whose `counted` queries have seen their head's sink. Its value is zero."""
    peak = tl.load(sinks + heads, counted, -1e30) * _LOG2_E
    return tl.maximum(peak, -1e30), counted.to(tl.float32)


@triton.jit
def update_softmax(softmax, scores, scale=1.0):
    """Take in `scores`, [queries, keys].

    Return the new peaks and totals, these keys' weights, and the factor that shrinks the weighted
    sum of earlier values. In the end that sum is divided by the total.
    """
    peak, total = softmax
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    return (new_peak, total * decay + tl.sum(weights, 1)), weights, decay[:, None]
