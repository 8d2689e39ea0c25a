"""The values that describe a copy between a device and its host tier."""

from collections.abc import Sequence
from typing import NamedTuple


class Move(NamedTuple):
    """Pages of one pool, and their places on the host.

    The pools are the page groups and then, if the model has them, the states.
    """

    pool: int
    to_host: bool
    pages: Sequence[int]
    places: Sequence[int]


# A copy starts once every earlier step and copy has ended, and runs its moves in order.
# Later steps do not wait for it.
Copy = Sequence[Move]


class Progress(NamedTuple):
    """What a rank reports of its host tier."""

    outcomes: Sequence[bool]  # whether each copy that has ended since the last report succeeded
    growing: bool
    places: Sequence[int]  # how many of each pool are ready
    reads: Sequence[bool] = ()  # like `outcomes`, for pages from other shards
