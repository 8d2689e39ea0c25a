"""The residual stream, with the norms around each sublayer."""

from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.kernels import ops
from moesaic.parallel import collectives
from moesaic.parallel.collectives import Unsummed

Tensors = Tensor | tuple[Tensor, ...]  # several, for sublayers side by side
Update = Tensors | Unsummed


class Closing(NamedTuple):
    """The weights that follow a sublayer, if it has a post-norm."""

    norms: tuple[Tensor, ...]  # one for each result. Two results have a third, for their sum.
    stream_scale: Tensor | None


class Residual:
    """One pass's stream. It owns the norms' arithmetic, since each fuses with the sum before it."""

    def __init__(self, out: Tensor, scale: float, eps: float) -> None:
        """`out` is scratch until `leave` writes the hidden states to it."""
        self._out = self._normed = out
        self._scale, self._eps = scale, eps
        self._kept: Tensor | None = None

    def enter(self, x: Tensor, pre_norm: Tensors | None) -> Tensor:
        """Return the first sublayer's input. `x` is never changed."""
        self._stream, self._summed = x, torch.empty_like(x)
        if pre_norm is None:
            return x
        assert not isinstance(pre_norm, tuple)
        ops.rms_norm(self._normed, x, pre_norm, self._eps)
        return self._normed

    def between(self, update: Update, closing: Closing | None, pre_norm: Tensors | None) -> Tensor:
        """Add one sublayer's result, and return the next one's input, or a stack of its inputs."""
        stream, self._stream = self._stream, self._summed
        normed, summed, scale = self._normed, self._summed, self._scale
        if isinstance(update, Unsummed):
            if closing is None and scale == 1 and isinstance(pre_norm, Tensor):
                update.ranks.add_rms_norm(
                    normed, summed, stream, update.addend, pre_norm, self._eps
                )
                return normed
            update = collectives.summed(update)
        if closing is not None:
            if isinstance(pre_norm, tuple):
                normed = summed.new_empty((len(pre_norm), *summed.shape))
            updates, norms = _as_tuple(update), _as_tuple(pre_norm)
            after, factor = closing
            ops.add_normed(normed, summed, stream, updates, after, scale, factor, norms, self._eps)
            return normed if norms else summed
        assert not isinstance(update, tuple)
        if pre_norm is None:
            return torch.add(stream, update, alpha=scale, out=summed)
        assert not isinstance(pre_norm, tuple)
        ops.add_rms_norm(normed, summed, stream, update, scale, pre_norm, self._eps)
        return normed

    def copy_to(self, out: Tensor) -> None:
        """Copy the stream, as the next sublayer reads it, to the first rows of `out`."""
        out[: len(self._stream)].copy_(self._stream)

    def keep_only(self, tokens: Tensor, x: Tensor) -> Tensor:
        """Go on with only these tokens. Return their rows of `x`, the next sublayer's input."""
        self._kept = tokens
        self._stream = self._summed = self._stream[tokens]
        self._normed = torch.empty_like(self._stream)
        return x.index_select(-2, tokens)

    def leave(self, update: Update, closing: Closing | None, final_norm: Tensor) -> None:
        """Add the last sublayer's result, and write the hidden states."""
        hidden = self.between(update, closing, final_norm)
        if self._kept is not None:
            self._out.index_copy_(0, self._kept, hidden)


def _as_tuple(tensors: Tensors | None) -> tuple[Tensor, ...]:
    return () if tensors is None else tensors if isinstance(tensors, tuple) else (tensors,)
