"""The host tier's places that are held while another shard reads them, or while they are filled.

No copy knows of a transfer. So a transfer starts only after the copies that use its places.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from moesaic.cache.manager import LENDING_S, CacheManager
from moesaic.cache.sequence import Sequence
from moesaic.core.loans import Keys


@dataclass(slots=True, eq=False)
class Hold:
    """Places on the host. Its lists are by pool."""

    keys: Keys = ()
    places: list[list[int]] = field(default_factory=list)  # one for each key
    known: list[list[int]] = field(default_factory=list)  # of the same hit, and here already
    waiting: list[Callable[[], None]] = field(default_factory=list)  # for its release


class Loans:
    def __init__(self, cache: CacheManager) -> None:
        assert cache.tier is not None
        self._cache, self._tier, self._pools = cache, cache.tier, cache.tier.pools
        self._incoming: dict[Hold, set[bytes]] = {}

    def lend(self, hold: Hold, keys: Keys, then: Callable[[bool], None]) -> None:
        """Hold these pages, and say whether all are here once their copies have ended."""
        hold.keys, hold.places = keys, self._find(keys)
        for pool, places in zip(self._pools, hold.places, strict=True):
            pool.share(places)
        whole = list(map(len, hold.places)) == list(map(len, keys))
        # If a copy fails or is raced, the host forgets what it wrote.
        self._tier.after_copies(hold.places, lambda: then(whole and self._is_intact(hold)))

    def reserve(
        self, hold: Hold, hits: list[tuple[Sequence, int]], then: Callable[[bool], None]
    ) -> None:
        """Make room for what is in neither tier of these hits, and say whether there was any.

        It waits for a transfer that brings some of that, or that has the room.
        """
        needed, lacking = self._cache.lacks(hits)
        wanted, known = {key for keys in lacking for key in keys}, self._find(needed)
        fits = all(
            len(keys) + len(places) - pool.count_held(places) <= pool.num_free
            for pool, keys, places in zip(self._pools, lacking, known, strict=True)
        )
        for other, coming in self._incoming.items():
            if wanted and not (fits and coming.isdisjoint(wanted)):
                return other.waiting.append(lambda: self.reserve(hold, hits, then))
        if not wanted or not fits:
            return then(not wanted)
        self._cache.expire(time.monotonic())
        self._incoming[hold], hold.keys, hold.known = wanted, lacking, known
        for pool, keys, places in zip(self._pools, lacking, known, strict=True):
            pool.share(places)
            hold.places.append(pool.allocate(len(keys)))
        self._tier.after_copies(hold.places, lambda: then(True))

    def release(self, hold: Hold, *, filled: bool = False) -> None:
        """Let go of its places. If they were `filled`, sequences can now hit them."""
        until = time.monotonic() + LENDING_S
        for pool, keys, places in zip(self._pools, hold.keys, hold.places, strict=False):
            if filled:
                pool.publish(places, list(keys))
            pool.release(places, until=until)
        for pool, places in zip(self._pools, hold.known, strict=False):
            pool.release(places, until=until)
        self._incoming.pop(hold, None)
        hold.keys, hold.places = (), []
        for resume in hold.waiting:
            resume()

    def _find(self, keys: Keys) -> list[list[int]]:
        return [pool.find(own) for pool, own in zip(self._pools, keys, strict=True)]

    def _is_intact(self, hold: Hold) -> bool:
        return bool(hold.places) and self._find(hold.keys) == hold.places
