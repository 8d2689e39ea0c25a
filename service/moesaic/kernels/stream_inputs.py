"""What the kernels of the residual streams read, besides the streams."""

from typing import NamedTuple

from torch import Tensor


class Mixer(NamedTuple):
    """The float32 weights that turn a token's streams into a sublayer's shares.

    The shares are those that it reads, those of its result, and those between streams, by source
    and then by target. A head has only the first.
    """

    projection: Tensor  # [shares, STREAMS * hidden]
    bias: Tensor  # [shares]
    scales: Tensor  # one for each kind of share
