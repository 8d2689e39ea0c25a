"""A guess at one shard's prefix cache, from the prompts that all routers have sent there."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

from moesaic.core.packed_ids import ID_BYTES, PackedIds
from moesaic.core.sequence import Image
from moesaic.core.shard import ShardInfo
from moesaic.core.step import PAGE_SIZE

# A block is at most a 16th of all before it, so 100,000 tokens have under 200.
BLOCK_TOKENS, _LONGEST_BLOCK = 2 * PAGE_SIZE, 1024
_HOST_SHARE = 0.75  # the rest of the host tier repeats what is on the device


def _block_after(length: int) -> int:
    return min(max(BLOCK_TOKENS, 1 << length.bit_length() >> 5), _LONGEST_BLOCK)


def block_keys(prompt: Sequence[int], images: Sequence[Image] = (), salt: bytes = b"") -> list[int]:
    """Name each full block by where it ends, and a checksum of all up to there.

    Keys are the same in every process. A collision only costs a miss.
    """
    data, ahead = memoryview(PackedIds.of(prompt).data), [*reversed(images)]
    keys, start, checksum, length = [], 0, crc32(salt), len(prompt)
    while (end := start + _block_after(start)) <= length:
        checksum = crc32(data[ID_BYTES * start : ID_BYTES * end], checksum)
        while ahead and ahead[-1].start < end:
            checksum = crc32(ahead.pop().digest, checksum)
        keys.append(end << 32 | checksum)
        start = end
    return keys


def _tokens_of(key: int) -> int:
    return _block_after((key >> 32) - 1)


class Match(NamedTuple):
    tokens: int = 0  # of a prompt, that the shard should have
    branches: int = 0  # earlier prompts that had the same hit, and went on in their own ways


class PrefixRecord:
    """The blocks of the prompts lately sent to a shard, as many as its two tiers hold."""

    def __init__(self, info: ShardInfo) -> None:
        self._room = info.cache_tokens + int(_HOST_SHARE * info.host_cache_tokens)
        self._branches: OrderedDict[int, int] = OrderedDict()  # least recently used first

    def match(self, keys: Sequence[int]) -> Match:
        if not (known := self._known(keys)):
            return Match()
        return Match(keys[known - 1] >> 32, self._branches[keys[known - 1]])

    def add(self, keys: Sequence[int]) -> None:
        branches = self._branches
        if 0 < (known := self._known(keys)) < len(keys):
            branches[keys[known - 1]] += 1
        # Last block first, so that a prefix is evicted from its end and `match` can bisect.
        for key in reversed(keys):
            if key in branches:
                branches.move_to_end(key)
            else:
                branches[key] = 0
                self._room -= _tokens_of(key)
        while self._room < 0:
            self._room += _tokens_of(branches.popitem(last=False)[0])

    def all_keys(self) -> list[int]:
        """Return what to `add` to an empty record, for it to hold the same blocks."""
        return [*reversed(self._branches)]

    def _known(self, keys: Sequence[int]) -> int:
        return bisect_left(keys, True, key=lambda key: key not in self._branches)
