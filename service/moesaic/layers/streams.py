"""Several residual streams, with the weights that mix them around each sublayer."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from moesaic.kernels import ops
from moesaic.kernels.stream_inputs import Mixer
from moesaic.layers.linear import parameter
from moesaic.layers.residual import Closing, Residual, Tensors, Update
from moesaic.models.spec import SHARES, STREAMS, StreamsSpec
from moesaic.parallel.collectives import summed


class StreamMixer(nn.Module):
    def __init__(self, hidden: int, *, head: bool = False) -> None:
        """A head only reads the streams."""
        super().__init__()
        shares = STREAMS if head else SHARES
        self.projection = parameter(shares, STREAMS * hidden, float32=True)
        self.bias = parameter(shares, float32=True)
        self.scales = parameter(1 if head else 3, float32=True)


class StreamResidual(Residual):
    """One pass's streams. A sublayer reads a weighted sum of them, and adds its result to each."""

    def __init__(
        self,
        out: Tensor,
        streams: Tensor | None,
        mixers: Iterable[StreamMixer | None],
        spec: StreamsSpec,
        eps: float,
    ) -> None:
        """`mixers` has each sublayer's, and then the head's. `streams` is where to keep them."""
        super().__init__(out, 1.0, eps)
        self._mixers, self._spec = iter(mixers), spec
        tokens, hidden = out.shape
        self._stream = (
            out.new_empty((tokens, STREAMS, hidden)) if streams is None else streams[:tokens]
        )
        self._shares = out.new_empty((tokens, 1 + STREAMS, STREAMS), dtype=torch.float32)

    def enter(self, x: Tensor, pre_norm: Tensors | None) -> Tensor:
        """`x` has each stream's start, or one for them all."""
        return self._mix(x.view(len(x), -1, x.shape[-1]).expand_as(self._stream), None, pre_norm)

    def between(self, update: Update, closing: Closing | None, pre_norm: Tensors | None) -> Tensor:
        assert closing is None, "streams take no post-norm"
        assert not isinstance(update, tuple)
        return self._mix(self._stream, summed(update), pre_norm)

    def keep_only(self, tokens: Tensor, x: Tensor) -> Tensor:
        self._kept, self._stream, self._shares = tokens, self._stream[tokens], self._shares[tokens]
        self._normed = x[tokens]
        return self._normed

    def _mix(self, before: Tensor, update: Tensor | None, gain: Tensors | None) -> Tensor:
        assert isinstance(gain, Tensor), "streams need one pre-norm"
        own = next(self._mixers)
        mixer = Mixer(own.projection, own.bias, own.scales) if own else None
        written = self._normed, self._stream, self._shares
        ops.mix_streams(*written, before, update, mixer, gain, self._spec, self._eps)
        return self._normed
