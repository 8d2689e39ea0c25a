"""A 4-bit copy of an output projection, for a drafter to sample from.

That projection is most of what a pass of a one-layer drafter reads. The copy keeps the whole
vocabulary, so it favours no language, and each rank copies its own rows. It changes only drafts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.core.quantization import int4
from moesaic.kernels import ops
from moesaic.layers.decoder import Decoder
from moesaic.quant.four_bit import FourBit
from moesaic.quant.interface import Index, Region, Shape

_SCHEME = int4(32, zero_points=False)
_ROWS_AT_ONCE = 8192  # in float32, while they are rounded


class _Rows(NamedTuple):
    """A matrix on the device, as a source to load."""

    values: Tensor

    @property
    def shape(self) -> Shape:
        return tuple(self.values.shape)

    def read(self, index: Index, device: torch.device) -> Tensor:
        return self.values[index]


class NarrowHead:
    """Rough logits from the copy, and exact ones for the likeliest tokens.

    Rounding alone would change one draft in seven, but it seldom moves the best token far down.
    """

    def __init__(self, whole: Tensor) -> None:
        """`whole` is [tokens, hidden], and unquantised."""
        self._whole, self._format = whole, FourBit(_SCHEME)
        declared = self._format.declare(tuple(whole.shape)).items()
        self.params = {name: torch.empty_like(x, device=whole.device) for name, x in declared}
        self.refresh()

    def refresh(self) -> None:
        """Round the projection as it now stands. The copy keeps its address, which graphs hold."""
        source = _Rows(self._whole)
        for first in range(0, len(self._whole), _ROWS_AT_ONCE):
            rows = Region.of((slice(first, first + _ROWS_AT_ONCE),), source.shape)
            self._format.load(self.params, rows, source, rows)

    def __call__(self, logits: Tensor, hidden: Tensor) -> None:
        self._format.linear(logits, hidden, self.params, None)
        ops.rescore_best(logits, hidden, self._whole)


def head_to_narrow(model: Decoder, itemsize: int, *, on_gpu: bool) -> Tensor | None:
    """Return the projection that the MTP head shares, if a copy of it would be quicker."""
    if model.draft_head is None or not on_gpu or itemsize != 2:  # the 4-bit kernel's terms
        return None
    if (head := model.own_head) and any(scheme.quantized for scheme in head.format.shares()):
        return None
    whole = model.embedding if head is None else head.weight
    return whole if len(whole) % 8 == whole.shape[1] % 32 == 0 else None


def narrow_bytes(whole: Tensor) -> int:
    """Count a copy and its kernel's scratch. `whole` need only be declared."""
    declared = FourBit(_SCHEME).declare(tuple(whole.shape))
    return sum(each.nbytes for each in declared.values()) + _SCHEME.scratch_bytes
