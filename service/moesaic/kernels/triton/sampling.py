"""The sampler, with no sort. Each row pays only for the options that it uses.

Many programs score the vocabulary, and note the top score of each small group of tokens. Those tell
one program which few groups hold all that a filter can keep, and it reads no others.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.kernels.inputs import SlotState, StepInputs
from moesaic.kernels.reference.sampling import LOGIT_LIMIT
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier

_SCORE_BLOCK = 2048
_GROUP = tl.constexpr(64)  # tokens
_TILE = tl.constexpr(64)  # the groups that a filter reads at once
_LOW = tl.constexpr(-1e38)  # below any score, and finite so that midpoints are too


class _Notes(NamedTuple):
    """What the first kernel leaves for the second, by row. All are float32 but the ids."""

    block_draws: Tensor  # each block's best score with its noise
    block_ids: Tensor
    # Only of filtered rows:
    scores: Tensor
    tops: Tensor  # of each group
    masses: Tensor  # of each group, relative to its top, for top-p without top-k
    group_ids: Tensor  # room for the second kernel's list


@triton.jit
def _mix(word):
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@triton.jit
def _gumbel_noise(key, position, ids):
    first = _mix(key.to(tl.uint32) ^ _mix(position.to(tl.uint32)))
    second = _mix((key >> 32).to(tl.uint32) + first)
    bits = _mix(_mix(ids.to(tl.uint32) ^ first) + second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u), by its series where the subtraction would lose u's digits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    return -tl.log(tl.where(u < 0.03, series, -tl.log(1 - u)))


@triton.jit
def _is_filtered(inputs, row):
    narrowed = (tl.load(inputs.top_k + row) > 0) | (tl.load(inputs.top_p + row) < 1)
    narrowed |= tl.load(inputs.min_p + row) > 0
    return narrowed & (tl.load(inputs.temperature + row) > 0)


@triton.jit
def _has_top_k(inputs, row, VOCAB: tl.constexpr):
    top_k = tl.load(inputs.top_k + row)
    return (top_k > 0) & (top_k < VOCAB)


@overlapping
@triton.jit
def _score(
    notes,
    logits,
    logits_stride,
    scale,
    inputs,
    state,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    LIMIT: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Score one block of a row, add its noise, and note the block's winner."""
    wait_for_earlier()
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(inputs.slots + row)
    if slot < 0:
        return
    ids = block * BLOCK + tl.arange(0, BLOCK)
    inside = ids < VOCAB
    x = tl.load(logits + row * logits_stride + ids, inside, 0.0).to(tl.float32) * scale
    x = tl.minimum(tl.where(x > -LIMIT, x, -LIMIT), LIMIT)
    if tl.load(inputs.biased + row) == 1:
        x += tl.load(state.biases + slot * VOCAB + ids, inside, 0.0)
    if tl.load(inputs.penalized + row) == 1:
        occurrences = tl.load(state.occurrences + slot * VOCAB + ids, inside, 0)
        for index in range(tl.load(inputs.draft_index + row)):
            draft = tl.load(state.next_tokens + slot * SPAN + 1 + index)
            occurrences += tl.where(ids == draft, 2, 0)
        repetition = tl.load(inputs.repetition_penalty + row)
        x = tl.where(occurrences > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        counts = occurrences >> 1
        presence = tl.where(counts > 0, tl.load(inputs.presence_penalty + row), 0.0)
        x -= tl.load(inputs.frequency_penalty + row) * counts + presence
    position = tl.load(inputs.seq_lens + row)
    if position < tl.load(inputs.masked_below + row):
        mask = state.masks + tl.load(inputs.mask_rows + row) * ((VOCAB + 31) // 32)
        inside &= ((tl.load(mask + (ids >> 5), inside, 0) >> (ids & 31)) & 1) == 1
    temperature, has_top_k = tl.load(inputs.temperature + row), _has_top_k(inputs, row, VOCAB)
    draw = x
    if temperature > 0:
        x /= temperature
        if not has_top_k:  # which leaves so few tokens that `_pick` draws among them
            draw = x + _gumbel_noise(tl.load(inputs.noise_key + row), position, ids)
    x, draw = tl.where(inside, x, _LOW), tl.where(inside, draw, _LOW)

    at = row * tl.num_programs(1) + block
    if _is_filtered(inputs, row):
        tl.store(notes.scores + row * STRIDE + ids, x)
        grouped = x.reshape(BLOCK // _GROUP, _GROUP)
        tops, groups = tl.max(grouped, 1), at * (BLOCK // _GROUP) + tl.arange(0, BLOCK // _GROUP)
        tl.store(notes.tops + groups, tops)
        if not has_top_k:
            tl.store(notes.masses + groups, tl.sum(tl.exp(grouped - tops[:, None]), 1))
    best, index = tl.max(draw, 0, return_indices=True)
    tl.store(notes.block_draws + at, best)
    tl.store(notes.block_ids + at, block * BLOCK + index)


@triton.jit
def _read(scores, group_ids, count, start):
    """Return the ids and scores of a tile of `count` groups: those listed, or else the first."""
    groups = start + tl.arange(0, _TILE)[:, None]
    real = groups < count
    if group_ids is not None:
        groups = tl.load(group_ids + groups, real, 0)
    ids = groups * _GROUP + tl.arange(0, _GROUP)[None, :]
    return ids, tl.load(scores + ids, real, _LOW)


@triton.jit
def _kth_score(scores, group_ids, count, k, enough, low, high):
    """Find the kth best score by bisection, or settle for one down to the rank `enough`.

    Bounds land on real scores, so ties cost no passes.
    """
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        ranks = tl.zeros((_TILE, _GROUP), tl.int32)
        above = tl.full(ranks.shape, -_LOW, tl.float32)
        below = tl.full(ranks.shape, _LOW, tl.float32)
        for start in range(0, count, _TILE):
            _, x = _read(scores, group_ids, count, start)
            ranks += (x >= middle).to(tl.int32)
            above = tl.minimum(above, tl.where(x >= middle, x, -_LOW))
            below = tl.maximum(below, tl.where(x < middle, x, _LOW))
        rank = tl.sum(ranks)
        if rank >= k:
            low = tl.min(above)
            high = tl.where(rank <= enough, low, high)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _mass(scores, group_ids, count, top, least, beaten):
    """Return the weight, relative to `top`'s, of the scores from `least` up that beat `beaten`."""
    mass = tl.zeros((_TILE, _GROUP), tl.float32)
    for start in range(0, count, _TILE):
        _, x = _read(scores, group_ids, count, start)
        mass += tl.where((x >= least) & (x > beaten), tl.exp(x - top), 0.0)
    return tl.sum(mass)


@triton.jit
def _best_draw(scores, group_ids, count, least, beaten, key, position):
    """Return the token with the best draw, of those that `_mass` would weigh."""
    best = tl.full((_TILE, _GROUP), _LOW, tl.float32)
    best_ids = tl.zeros(best.shape, tl.int32)
    for start in range(0, count, _TILE):
        ids, x = _read(scores, group_ids, count, start)
        draw = x + _gumbel_noise(key, position, ids)
        better = (x >= least) & (x > beaten) & (draw > best)
        best, best_ids = tl.where(better, draw, best), tl.where(better, ids, best_ids)
    return tl.min(tl.where(best == tl.max(best), best_ids, 2**31 - 1))


@triton.jit
def _filter(token, notes, inputs, row, VOCAB: tl.constexpr, GROUPS: tl.constexpr):
    """Return the best draw that the filters keep. Without top-k, `token` is the best of all."""
    scores, group_ids = notes.scores + row * GROUPS * _GROUP, notes.group_ids + row * GROUPS
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))
    tops = tl.load(notes.tops + row * GROUPS + groups, groups < GROUPS, _LOW)
    top, score, none = tl.max(tops), tl.load(scores + token), tl.full((), _LOW, tl.float32)
    top_k, has_top_k = tl.load(inputs.top_k + row), _has_top_k(inputs, row, VOCAB)
    top_p, min_p = tl.load(inputs.top_p + row), tl.load(inputs.min_p + row)
    least = tl.where(min_p > 0, top + tl.log(tl.maximum(min_p, 1e-37)), _LOW)
    redraw = has_top_k | (score < least)
    if (top > _LOW) & (redraw | ((score < top) & (top_p < 1))):
        bound = tl.maximum(score, least)  # a token below it can neither win nor outweigh one
        if has_top_k:  # k groups have a top of at least the bound, so k tokens do
            own_tops, enough = notes.tops + row * GROUPS, top_k + top_k // 2
            bound = _kth_score(own_tops, None, GROUPS // _GROUP, top_k, enough, none, top)
        listed = ((tops >= bound) & (tops > _LOW)).to(tl.int32)
        tl.store(group_ids + tl.cumsum(listed, 0) - 1, groups, listed == 1)
        count = tl.sum(listed)
        tl.debug_barrier()  # other threads read the list
        if has_top_k:
            kth = _kth_score(scores, group_ids, count, top_k, top_k, bound, top)
            least, mass = tl.maximum(least, kth), _mass(scores, group_ids, count, top, kth, none)
        else:
            masses = tl.load(notes.masses + row * GROUPS + groups, groups < GROUPS, 0.0)
            mass = tl.sum(masses * tl.exp(tops - top))

        # While top-p drops the best draw, take the best among the higher scores.
        key, position = tl.load(inputs.noise_key + row), tl.load(inputs.seq_lens + row)
        score, unsettled = tl.where(redraw, none, score), top > _LOW
        while unsettled:
            if redraw:
                token = _best_draw(scores, group_ids, count, least, score, key, position)
                score = tl.load(scores + token)
            redraw = (score < top) & (top_p < 1)
            if redraw:
                redraw = _mass(scores, group_ids, count, top, none, score) >= top_p * mass
            unsettled = redraw
    return token


@overlapping
@triton.jit
def _pick(sampled, notes, inputs, VOCAB: tl.constexpr, GROUPS: tl.constexpr, BLOCKS: tl.constexpr):
    wait_for_earlier()
    row = tl.program_id(0).to(tl.int64)
    if tl.load(inputs.slots + row) < 0:
        tl.store(sampled + row, 0)
        return
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    winners = tl.load(notes.block_draws + row * BLOCKS + blocks, blocks < BLOCKS, _LOW)
    token = tl.load(notes.block_ids + row * BLOCKS + tl.argmax(winners, 0))
    if _is_filtered(inputs, row):
        token = _filter(token, notes, inputs, row, VOCAB, GROUPS)
    tl.store(sampled + row, token)


def sample(
    sampled: Tensor, logits: Tensor, scale: float, inputs: StepInputs, state: SlotState
) -> None:
    (rows, vocab), group = logits.shape, _GROUP.value
    groups = triton.cdiv(vocab, group * group) * group  # so that their tops fill groups too
    stride = groups * group
    blocks = stride // _SCORE_BLOCK

    def room(size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return logits.new_empty((rows, size), dtype=dtype)

    notes = _Notes(
        *(room(blocks), room(blocks, torch.int32), room(stride)),
        *(room(groups), room(groups), room(groups, torch.int32)),
    )
    source, span = (logits, logits.stride(0), scale), state.next_tokens.shape[1]
    _score[(rows, blocks)](
        notes, *source, inputs, state, vocab, stride, LOGIT_LIMIT, span, _SCORE_BLOCK
    )
    # Left to itself, ptxas takes half the registers, and spills.
    _pick[(rows,)](sampled, notes, inputs, vocab, groups, blocks, num_warps=16, maxnreg=128)
