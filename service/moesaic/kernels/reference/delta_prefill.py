"""Gated DeltaNet, KDA and Mamba-2 over a prompt, token by token."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.kernels.delta_inputs import UNIT_EPS, Chunks, DeltaState, DeltaWeights


class TokenUpdate(NamedTuple):
    """What one token did."""

    decay: Tensor
    key: Tensor
    change: Tensor
    matrix: Tensor


def delta_prefill(
    out: Tensor,
    state: DeltaState,
    projected: Tensor,
    weights: DeltaWeights,
    chunks: Chunks,
    eps: float,
) -> None:
    """Run the chunks' tokens, and keep their state. `out` is [tokens, value_heads, value_dim]."""
    columns = chunks.starts, chunks.lens, chunks.positions, chunks.states, chunks.snapshots
    for start, length, position, index, snapshot in zip(*map(Tensor.tolist, columns), strict=True):
        tokens, own = slice(start, start + length), state.at(index)
        steps = run_tokens(out[tokens], own, projected[tokens], position, weights, eps)
        [last] = deque(steps, maxlen=1)
        own.matrices[:], own.applied[:] = last.matrix, position + length
        if snapshot >= 0:
            state.matrices[snapshot], state.recent[snapshot] = own.matrices, own.recent


def run_tokens(
    out: Tensor, own: DeltaState, projected: Tensor, first: int, weights: DeltaWeights, eps: float
) -> Iterator[TokenUpdate]:
    """Run one sequence from position `first`. It fills the ring, and leaves the matrices alone."""
    heads, key_dim, value_dim = own.matrices.shape
    (ring, channels), width = own.recent.shape, weights.conv.shape[1]
    raw, gate, inner, last = projected.float().tensor_split(
        [channels, channels + heads * value_dim, projected.shape[1] - heads], 1
    )

    earlier = range(first - width + 1, first)
    history = [own.recent[at % ring] if at >= 0 else torch.zeros_like(raw[0]) for at in earlier]
    windows = torch.cat([torch.stack(history).float(), raw]).unfold(0, width, 1)
    mixed = (windows * weights.conv.float()).sum(2)
    mixed = F.silu(mixed if weights.conv_bias is None else mixed + weights.conv_bias)
    both = mixed[:, : -heads * value_dim].unflatten(1, (2, -1, key_dim))
    if delta_rule := weights.skip is None:
        both = both * (both.square().sum(3, keepdim=True) + UNIT_EPS).rsqrt()
    queries, keys = both.unbind(1)
    values = mixed[:, -heads * value_dim :].unflatten(1, (heads, value_dim))
    if weights.floor is None:
        rate, time_steps = inner, F.softplus(last + weights.decay_bias)
        decays = (-weights.log_decay_rate.exp() * time_steps).exp()
    else:
        rate, pace = last, inner[:, : heads * key_dim]
        pace = (pace + weights.decay_bias).unflatten(1, (heads, key_dim))
        decays = (weights.floor * (weights.log_decay_rate.exp()[:, None] * pace).sigmoid()).exp()
    rate, group = rate.sigmoid() if delta_rule else time_steps, heads // keys.shape[1]

    matrix = own.matrices if first else torch.zeros_like(own.matrices)
    answers = torch.empty_like(values)
    for token in range(len(projected)):
        query, key = (x[token].repeat_interleave(group, 0)[:, None] for x in (queries, keys))
        matrix = matrix * decays[token].view(heads, -1, 1)
        held = (key @ matrix)[:, 0] if delta_rule else 0
        change = rate[token, :, None] * (values[token] - held)
        matrix.addcmul_(key.mT, change[:, None])
        answers[token] = (query @ matrix)[:, 0]
        own.recent[(first + token) % ring] = raw[token]
        yield TokenUpdate(decays[token], key[:, 0], change, matrix)
    if weights.skip is None:
        normed = F.rms_norm(answers * key_dim**-0.5, (value_dim,), weights.norm, eps)
        gate = F.silu(gate) if weights.floor is None else gate.sigmoid()
        out.copy_(normed * gate.view_as(normed))
    else:
        out.copy_(answers + weights.skip[:, None] * values)
