"""Chooses each token's experts."""

import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier
from moesaic.models.spec import RoutingSpec


@triton.jit
def _within_best_groups(scores, TOP_GROUPS: tl.constexpr, BEST_TWO: tl.constexpr):
    """Set the scores outside the best groups to -inf. `scores` has a row for each group."""
    leaders = tl.max(scores, 1)
    if BEST_TWO:
        best = tl.arange(0, scores.shape[1])[None, :] == tl.argmax(scores, 1)[:, None]
        leaders += tl.max(tl.where(best, -float("inf"), scores), 1)
    groups = tl.arange(0, scores.shape[0])
    earlier = groups[None, :] < groups[:, None]
    ahead = tl.where(
        earlier, leaders[None, :] >= leaders[:, None], leaders[None, :] > leaders[:, None]
    )
    return tl.where(tl.sum(ahead.to(tl.int32), 1)[:, None] < TOP_GROUPS, scores, -float("inf"))


@triton.jit
def _own_scores(logits, ROOT_SOFTPLUS: tl.constexpr):
    if ROOT_SOFTPLUS:
        small = tl.exp(-tl.abs(logits))
        # 1 + small would round away the digits of a low score.
        series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
        scores = tl.sqrt(
            tl.maximum(logits, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
        )
    else:
        scores = tl.sigmoid(logits)
    return scores


@overlapping
@triton.jit
def _route(
    expert_ids,
    weights,
    logits,
    bias,
    token_rows,
    expert_scales,
    scale,
    LOGIT_SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROOT_SOFTPLUS: tl.constexpr,
):
    token = tl.program_id(0)
    ROWS: tl.constexpr = triton.next_power_of_2(GROUPS)
    WIDTH: tl.constexpr = triton.next_power_of_2(MEMBERS)
    places = tl.arange(0, ROWS * WIDTH)
    experts = places // WIDTH * MEMBERS + places % WIDTH
    exists = (places // WIDTH < GROUPS) & (places % WIDTH < MEMBERS)
    real = tl.load(token_rows + token) >= 0
    if expert_scales is not None:
        scale *= tl.load(expert_scales + experts, exists, 0.0)
    wait_for_earlier()
    scores = tl.load(logits + token * GROUPS * MEMBERS + experts, exists).to(tl.float32)
    if LOGIT_SCALE != 1:
        scores *= LOGIT_SCALE
    # Even NaN must give distinct experts that exist.
    scores = tl.where(exists, tl.where(scores > -1e30, scores, -1e30), -float("inf"))
    if bias is None:
        shares = tl.exp(scores - tl.max(scores))
        if not RENORMALIZE:
            shares /= tl.sum(shares)
    else:
        shares = _own_scores(scores, ROOT_SOFTPLUS)
        scores = shares + tl.load(bias + experts, exists, -float("inf"))
    if TOP_GROUPS < GROUPS:
        scores = _within_best_groups(scores.reshape(ROWS, WIDTH), TOP_GROUPS, bias is not None)
        scores = scores.reshape(ROWS * WIDTH)
    ranks = tl.full(places.shape, TOP_K, tl.int32)
    # As integers in the same order, since a warp finds their largest in one instruction.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    for rank in tl.static_range(TOP_K):
        best = places == tl.min(tl.where(keys == tl.max(keys), places, ROWS * WIDTH))
        ranks = tl.where(best, rank, ranks)
        keys = tl.where(best, -0x7FFFFFFF, keys)
    chosen = ranks < TOP_K
    if RENORMALIZE:
        shares /= tl.sum(tl.where(chosen, shares, 0.0)) + 1e-20
    tl.store(expert_ids + token * TOP_K + ranks, tl.where(real, experts, -1), chosen)
    tl.store(weights + token * TOP_K + ranks, tl.where(real, shares * scale, 0.0), chosen)


def route(
    expert_ids: Tensor,
    weights: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    token_rows: Tensor,
    spec: RoutingSpec,
    expert_scales: Tensor | None = None,
) -> None:
    groups = (spec.groups, spec.experts // spec.groups, spec.top_groups)
    _route[(len(logits),)](
        *(expert_ids, weights, logits, bias, token_rows, expert_scales, float(spec.scale)),
        *(spec.logit_scale, *groups, spec.top_k, spec.renormalize, spec.root_softplus),
        num_warps=1,
    )


@overlapping
@triton.jit
def _route_by_token(
    expert_ids,
    weights,
    logits,
    table,
    token_ids,
    token_rows,
    scale,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROOT_SOFTPLUS: tl.constexpr,
):
    wait_for_earlier()
    token, ranks = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TOP_K))
    listed = ranks < TOP_K
    chosen = tl.load(table + tl.maximum(tl.load(token_ids + token), 0) * TOP_K + ranks, listed, -1)
    own = tl.load(logits + token * EXPERTS + chosen, listed, 0.0).to(tl.float32)
    scores = tl.where(listed, _own_scores(own, ROOT_SOFTPLUS), 0.0)
    same = (chosen[:, None] == chosen[None, :]).to(tl.int32)
    shares = scores / (tl.sum(scores) + 1e-20) * tl.sum(same, 1) * scale
    repeats = tl.sum(tl.where(ranks[None, :] < ranks[:, None], same, 0), 1)
    real = (tl.load(token_rows + token) >= 0) & (repeats == 0)
    tl.store(expert_ids + token * TOP_K + ranks, tl.where(real, chosen, -1), listed)
    tl.store(weights + token * TOP_K + ranks, tl.where(real, shares, 0.0), listed)


def route_by_token(
    expert_ids: Tensor,
    weights: Tensor,
    logits: Tensor,
    table: Tensor,
    token_ids: Tensor,
    token_rows: Tensor,
    spec: RoutingSpec,
) -> None:
    _route_by_token[(len(logits),)](
        *(expert_ids, weights, logits, table, token_ids, token_rows, float(spec.scale)),
        *(spec.experts, spec.top_k, spec.root_softplus),
        num_warps=1,
    )
