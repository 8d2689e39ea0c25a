"""The residual streams, between two sublayers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.kernels.reference.dense import rms_norm
from moesaic.kernels.stream_inputs import Mixer
from moesaic.models.spec import STREAMS, StreamsSpec


def mix_streams(
    out: Tensor,
    streams: Tensor,
    shares: Tensor,
    before: Tensor,
    update: Tensor | None,
    mixer: Mixer | None,
    gain: Tensor,
    spec: StreamsSpec,
    eps: float,
) -> None:
    """Add one sublayer's result to the streams, and write the next one's normed input to `out`.

    `before` and `streams` are [tokens, STREAMS, hidden], and may be one tensor. `shares` is float32
    [tokens, 1 + STREAMS, STREAMS]: what each stream gets of the result, and then of each stream.
    It is read for `update`, and rewritten for the next. Without a mixer, the input is the mean.
    """
    if update is not None:
        sources = torch.cat([update[:, None], before], dim=1)
        before = shares.transpose(1, 2) @ sources.float()
    streams.copy_(before)
    x = streams.float()
    if mixer is None:
        rms_norm(out, x.mean(dim=1).to(out.dtype), gain, eps)
        return
    flat = x.flatten(1)
    logits = F.rms_norm(flat, flat.shape[1:], eps=eps) @ mixer.projection.T
    logits, bias = logits.unflatten(1, (-1, STREAMS)), mixer.bias.view(-1, STREAMS)
    read = (logits[:, 0] * mixer.scales[0] + bias[0]).sigmoid() + spec.eps
    rms_norm(out, (read[..., None] * x).sum(dim=1).to(out.dtype), gain, eps)
    if len(bias) > 1:
        shares[:, 0] = 2 * (logits[:, 1] * mixer.scales[1] + bias[1]).sigmoid()
        shares[:, 1:] = _sinkhorn(logits[:, 2:] * mixer.scales[2] + bias[2:], spec)


def _sinkhorn(logits: Tensor, spec: StreamsSpec) -> Tensor:
    """Return matrices whose rows and columns each sum to nearly 1."""
    x = logits.softmax(dim=2) + spec.eps
    for dim in (1, *(2, 1) * (spec.sinkhorn_iterations - 1)):
        x /= x.sum(dim, keepdim=True).add_(spec.eps)
    return x
