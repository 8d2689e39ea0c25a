"""Picks tokens by the Gumbel-max trick, with noise that is a pure function of its key."""

import torch
from torch import Tensor

from moesaic.kernels.inputs import SlotState, StepInputs

# Logits are held within this, so that no temperature or penalty makes an infinity.
LOGIT_LIMIT = 1e20
_WORD = 0xFFFFFFFF


def sample(
    sampled: Tensor, logits: Tensor, scale: float, inputs: StepInputs, state: SlotState
) -> None:
    """Pick a token from each row of `scale * logits`. Padding rows get 0.

    The order is bias, penalties, mask, temperature, top-k, top-p, min-p. A filter keeps or drops
    equal scores together. The drafts up to a row count as output.
    """
    sampled.zero_()
    for row, slot in enumerate(inputs.slots.tolist()):
        if slot < 0:
            continue
        scores = finite(logits[row].float() * scale)
        if inputs.biased[row]:
            scores += state.biases[slot]
        if inputs.penalized[row]:
            drafts = state.next_tokens[slot, 1 : 1 + int(inputs.draft_index[row])]
            drafted = drafts[drafts >= 0].bincount(minlength=len(scores))[: len(scores)]
            scores = _penalize(scores, state.occurrences[slot] + 2 * drafted, inputs, row)
        if inputs.seq_lens[row] < inputs.masked_below[row]:
            ids = torch.arange(len(scores), device=scores.device)
            allowed = state.masks[inputs.mask_rows[row]][ids >> 5] >> (ids & 31) & 1
            scores.masked_fill_(allowed == 0, -torch.inf)
        if inputs.temperature[row] > 0:
            scores /= inputs.temperature[row]
            kept = scores >= _lowest_kept(scores, inputs, row)
            noise = gumbel_noise(inputs.noise_key[row], inputs.seq_lens[row], len(scores))
            scores = torch.where(kept, scores + noise, -torch.inf)
        sampled[row] = scores.argmax()


def finite(logits: Tensor) -> Tensor:
    return logits.nan_to_num(-LOGIT_LIMIT).clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)


def gumbel_noise(key: Tensor, position: Tensor, size: int) -> Tensor:
    first = _mix((key & _WORD) ^ _mix(position))
    second = _mix(((key >> 32) + first) & _WORD)
    bits = _mix((_mix(torch.arange(size, device=key.device) ^ first) + second) & _WORD)
    # The winners come from the small values, where a float keeps all 32 bits.
    uniform = ((bits.float() + 0.5) * 2**-32).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix(word: Tensor) -> Tensor:
    """A bijection of 32-bit words: MurmurHash3's finaliser."""
    word = ((word ^ (word >> 16)) * 0x85EBCA6B) & _WORD
    word = ((word ^ (word >> 13)) * 0xC2B2AE35) & _WORD
    return word ^ (word >> 16)


def _penalize(scores: Tensor, occurrences: Tensor, inputs: StepInputs, row: int) -> Tensor:
    repetition = inputs.repetition_penalty[row]
    damped = torch.where(scores > 0, scores / repetition, scores * repetition)
    scores = torch.where(occurrences > 0, damped, scores)
    counts = occurrences >> 1
    penalty = inputs.frequency_penalty[row] * counts + inputs.presence_penalty[row] * (counts > 0)
    return scores - penalty


def _lowest_kept(scores: Tensor, inputs: StepInputs, row: int) -> Tensor:
    lowest = scores.max() + inputs.min_p[row].log()
    if 0 < (top_k := int(inputs.top_k[row])) < len(scores):
        kth = scores.topk(top_k).values[-1]
        scores, lowest = scores[scores >= kth], lowest.maximum(kth)
    if inputs.top_p[row] < 1:
        ranked = scores.sort(descending=True).values
        shares = ranked.double().softmax(dim=0)
        within = int((shares.cumsum(dim=0) - shares < inputs.top_p[row]).sum())
        lowest = lowest.maximum(ranked[max(within, 1) - 1])
    return lowest
