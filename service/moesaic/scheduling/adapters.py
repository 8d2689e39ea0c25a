"""Decides which adapters are on the device. The one that has been idle longest leaves first."""

from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping
from itertools import islice

from moesaic.cache.sequence import Sequence
from moesaic.core.adapters import NO_ADAPTER, AdapterLoad

_LOOKED_AHEAD = 256  # waiting sequences


class AdapterSlots:
    """A shard's slots. A sequence holds its adapter's from its admission on."""

    def __init__(self, slots: range, digests: Mapping[str, str]) -> None:
        self.digests = digests  # of the adapters that new sequences may have, by name
        self.loaded = 0  # copies to the device
        self._blank = list(reversed(slots))
        self._slots: dict[str, int] = {}  # by digest
        self._holders: dict[str, set[Sequence]] = {}
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._loads: dict[int, str] = {}  # for the next plan
        self._draining = ""  # takes no more sequences, since the front of the queue needs its slot

    @property
    def in_use(self) -> bool:
        return bool(self._holders)

    def choose(self, front: Sequence, waiting: Iterable[Sequence]) -> Sequence | None:
        """Return what to admit, if `front` is next in turn.

        While it has no slot, others may pass it, but not into the slot that will be free first.
        """
        if not front.adapter or front.adapter in self._slots or self._blank or self._idle:
            self._draining = ""
            return front
        if self._draining not in self._holders:
            self._draining = min(self._holders, key=self._tokens_left)
        for each in islice(waiting, _LOOKED_AHEAD):
            has_slot = each.adapter in self._holders and each.adapter != self._draining
            if (has_slot or not each.adapter) and not each.samples_in_flight:
                return each
        return None

    def hold(self, sequence: Sequence) -> int:
        """Return the slot of a sequence that was chosen, and keep its adapter there."""
        if not (digest := sequence.adapter):
            return NO_ADAPTER
        if digest not in self._slots:
            if not self._blank:
                self._evict(next(iter(self._idle)))
            slot = self._blank.pop()
            self._slots[digest], self._loads[slot] = slot, digest
        self._idle.pop(digest, None)
        self._holders.setdefault(digest, set()).add(sequence)
        return self._slots[digest]

    def let_go(self, sequence: Sequence) -> None:
        if sequence in (holders := self._holders.get(sequence.adapter, set())):
            holders.remove(sequence)
            if not holders:
                del self._holders[sequence.adapter]
                self._idle[sequence.adapter] = None

    def follow(self, digests: Mapping[str, str], on_host: Container[str]) -> None:
        """Take note of a change. No sequence may hold an adapter that has left the host."""
        self.digests = digests
        for digest in [each for each in self._slots if each not in on_host]:
            self._evict(digest)

    def take_loads(self) -> tuple[AdapterLoad, ...]:
        if not self._loads:
            return ()
        loads, self._loads = tuple(map(AdapterLoad._make, self._loads.items())), {}
        self.loaded += len(loads)
        return loads

    def _evict(self, digest: str) -> None:
        del self._idle[digest]
        self._blank.append(slot := self._slots.pop(digest))
        self._loads.pop(slot, None)

    def _tokens_left(self, digest: str) -> int:
        return max(each.final_length - len(each.token_ids) for each in self._holders[digest])
