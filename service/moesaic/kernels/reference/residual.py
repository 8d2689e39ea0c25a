"""The residual sum of sublayers that have norms after them."""

import torch
from torch import Tensor

from moesaic.kernels.reference.dense import rms_norm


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
    """Norm an update, add it to `residual`, and write that sum to `summed` and its norms to `out`.

    Two updates have a post-norm each, and a third for their sum. `scale` multiplies the update,
    and `stream_scale` the sum. `out` has a [tokens, hidden] for each of `pre_norms`.
    """

    def normed(x: Tensor, gains: Tensor) -> Tensor:
        rms_norm(result := torch.empty_like(x), x, gains, eps)
        return result

    first, *others = map(normed, updates, post_norms)
    update = normed(first + others[0], post_norms[2]) if others else first
    summed.copy_(torch.add(residual, update, alpha=scale))
    if stream_scale is not None:
        summed.mul_(stream_scale)
    for each, gains in zip(out.view(-1, *summed.shape), pre_norms, strict=False):
        rms_norm(each, summed, gains, eps)
