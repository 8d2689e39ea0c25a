"""What a rank's process and its parent tell each other at the start."""

from typing import NamedTuple

from moesaic.core.rank_info import RankInfo
from moesaic.core.settings import Settings


class Order(NamedTuple):
    settings: Settings
    rank_info: RankInfo
    shard_secret: str
    store_fd: int | None  # rank 0's socket, which listens at `rank_info.store`
    parent: int


class Ready(NamedTuple):
    address: str | None  # of its shard, if it is that shard's first rank
    device: str
