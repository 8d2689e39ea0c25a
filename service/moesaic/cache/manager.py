"""The cache manager: all of a model's cache groups, as one cache for the scheduler."""

import time
from enum import Enum, auto

from moesaic.cache.full import FullGroup
from moesaic.cache.group import CacheGroup, CachePlan
from moesaic.cache.host_tier import HostTier, Transfer
from moesaic.cache.page_pool import PagePool
from moesaic.cache.sequence import NEVER, Sequence
from moesaic.cache.state import StateGroup
from moesaic.cache.state_pool import StatePool
from moesaic.cache.window import WindowGroup
from moesaic.core.loans import Keys
from moesaic.core.step import PAGE_SIZE, Capacity, pages_for

LENDING_S = 30.0  # pages on their way between two shards outlast others for this long
_LONGEST_OPENING = 64  # tokens that a chat template puts before a reply, and may later rewrite


class Admission(Enum):
    STARTED = auto()
    COPYING = auto()  # it holds its room, and may ask again once `has_arrived`
    REFUSED = auto()


class CacheManager:
    """All the cache groups behind one interface like theirs. It also moves `Sequence.planned`."""

    def __init__(
        self, capacity: Capacity, *, prefix_caching: bool, host_tier: bool = False
    ) -> None:
        self._prefix_caching, self._whole_images = prefix_caching, capacity.longest_block > 1
        self._plan = plan = CachePlan()
        self.page_groups = [
            FullGroup(number, group.num_pages, plan, prefix_caching=prefix_caching)
            if group.window is None
            else WindowGroup(number, capacity, plan, prefix_caching=prefix_caching)
            for number, group in enumerate(capacity.page_groups)
        ]
        # Pages come first, since only they can refuse to extend a sequence.
        self._groups: list[CacheGroup] = [*self.page_groups]
        self.states: StateGroup | None = None
        if capacity.num_states:
            self.states = StateGroup(capacity.num_states, plan, prefix_caching=prefix_caching)
            self._groups.append(self.states)
        self.tier = HostTier(self.page_groups, self.states, capacity) if host_tier else None
        self._device_only: list[PagePool | None] = [None] * len(self._groups)
        self._fetches: dict[Sequence, Transfer] = {}
        # Fewer tokens than this are computed sooner than a copy is reported.
        self.least_worth = max(capacity.max_step_tokens // 32, PAGE_SIZE)
        # The pools of the longest-lived group, on the device and on the host.
        self.tiers = [self.page_groups[0].pool, *(self.tier.pools[:1] if self.tier else ())]
        # The last sequence to find no room, and its demand of each group. Only a prompt's chunk is
        # likely to lower that, and matching a long prefix takes as long as a step.
        self._refused: dict[Sequence, list[int]] = {}

    def admit(self, sequence: Sequence, slot: int) -> Admission:
        """Start it in the slot after its longest prefix hit, if every group has room for it."""
        if sequence in self._refused and not self._has_room(self._refused[sequence]):
            return Admission.REFUSED
        if self.tier is None:
            return self._admit(sequence, slot, None)
        if (fetch := self._fetches.pop(sequence, None)) is None or not fetch.hits:
            return self._admit(sequence, slot, self.tier)
        self.tier.free_spares(fetch)
        outcome = self._admit(sequence, slot, None, reserved=True)
        self.tier.let_go(fetch)
        return outcome

    def has_arrived(self, sequence: Sequence) -> bool:
        return self._fetches[sequence].ended

    def reach(self, sequence: Sequence, end: int) -> int:
        """Return how far towards `end` its next chunk has room to run.

        If an image's keys depend on all of it, a chunk may not end within one. It may begin there,
        after a prefix hit, since those keys were made with the whole image in view.
        """
        for group in self._groups:
            end = group.reach(sequence, end)
        for image in sequence.request.images if self._whole_images else ():
            if image.start < end < image.end:
                return max(image.start, sequence.planned)
        return end

    def extend(self, sequence: Sequence, end: int) -> bool:
        """Plan it up to `end`. If a group has no room, make some and call again."""
        if end > sequence.covered:
            for group in self._groups:
                if not group.extend(sequence, end):
                    return False
            if not sequence.decoding:
                self._refused = {}
            elif not self.states or sequence not in self.states.saving:
                sequence.covered = pages_for(end) * PAGE_SIZE - 1
        sequence.planned = end
        return True

    def end_plan(self) -> CachePlan:
        if self.tier:  # first, since the groups now free pages that this step has yet to write
            self.tier.store_ahead()
        for group in self._groups:
            group.end_plan()
        plan = self._plan
        finished = CachePlan(plan.grants, plan.snapshots, plan.commands)
        plan.grants, plan.snapshots, plan.commands = [], [], []
        return finished

    def commit(self, sequence: Sequence) -> None:
        if (known := len(sequence.token_ids)) < sequence.next_commit:
            return
        for group in self._groups:
            group.commit(sequence)
        sequence.next_commit = pages_for(known) * PAGE_SIZE

    def release(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.release(sequence)
        sequence.planned = sequence.covered = sequence.next_commit = 0

    def forget(self, sequence: Sequence) -> None:
        """Drop a sequence that ends while it waits."""
        self._refused.pop(sequence, None)
        if self.tier and sequence in self._fetches:
            self.tier.let_go(self._fetches.pop(sequence))

    def clear(self) -> None:
        """Empty the prefix cache, in both tiers."""
        for group in self.page_groups:
            group.pool.clear()
        if self.states:
            self.states.pool.clear()
        for pool in self.tier.pools if self.tier else ():
            pool.clear()

    def offer(self, sequence: Sequence) -> int:
        """Put a running sequence's prompt in the host tier, to be lent. Returns its length."""
        if self.tier is None:
            return 0
        self.expire(now := time.monotonic())
        hosts: list[PagePool | None] = [*self.tier.pools]
        start = self._hit(sequence, hosts)[1] or 0
        # With only a later window or snapshot, the borrower would compute a chat's next turn whole.
        turn = sequence.resumes_at // PAGE_SIZE * PAGE_SIZE
        if turn < start <= turn + _LONGEST_OPENING and self._hit(sequence, hosts, turn)[1] == turn:
            start = turn
        self.tier.store_hit(self._hit_keys(sequence, start), now + LENDING_S)
        return start

    def lacks(self, hits: list[tuple[Sequence, int]]) -> tuple[Keys, Keys]:
        """Return the keys that they need to resume at these lengths, and those in neither tier.

        One that is nearly there needs none.
        """
        assert self.tier is not None
        hosts = self.tier.pools
        needed: list[dict[bytes, None]] = [{} for _ in hosts]
        for sequence, start in hits:
            near = self._hit(sequence, [*hosts])[1] or 0
            if near + self.least_worth <= start <= sequence.first_needed:
                for keys, own in zip(needed, self._hit_keys(sequence, start), strict=True):
                    keys.update(dict.fromkeys(own))
        devices: list[PagePool | StatePool] = [group.pool for group in self.page_groups]
        devices += [self.states.pool] if self.states else []
        return [list(keys) for keys in needed], [
            [key for key in host.missing(keys) if key not in device]
            for keys, host, device in zip(needed, hosts, devices, strict=True)
        ]

    def expire(self, now: float) -> None:
        """Stop keeping pages for the chats that were due by now."""
        for group in self.page_groups:
            group.pool.expire(now)
        for pool in self.tier.pools if self.tier else ():
            pool.expire(now)

    def _admit(
        self, sequence: Sequence, slot: int, tier: HostTier | None, *, reserved: bool = False
    ) -> Admission:
        """With `tier`, it may wait for a copy. If its room was `reserved`, it needs none spare."""
        matched, start = self._hit(sequence, self._device_only)
        if start is None:
            return Admission.REFUSED
        near = start
        if tier and sequence.first_needed >= (least := near + self.least_worth):
            far = self._hit(sequence, [*tier.pools])[1] or 0
            start = far if far >= least else near
        demands = [group.demand(sequence, start) for group in self._groups]
        for number, pages in enumerate(self.page_groups if reserved else ()):
            demands[number] -= len(pages.tables)
        if not self._has_room(demands):
            self._refused = {sequence: demands}
            return Admission.REFUSED
        if tier and (start > near or tier.would_lose(demands)):
            if self._plan.commands:  # the copy could overwrite a snapshot that they have to read
                return Admission.REFUSED
            self._refused = {}
            self._fetches[sequence] = fetch = tier.fetch(sequence, start, demands)
            if fetch.writes:
                sequence.device_hit = min(sequence.device_hit, near)
            return Admission.COPYING
        sequence.slot, sequence.planned = slot, start
        for group in self._groups:
            group.admit(sequence, matched)
        return Admission.STARTED

    def _hit_keys(self, sequence: Sequence, start: int) -> list[list[bytes]]:
        keys = [group.hit_keys(sequence, start) for group in self.page_groups]
        return [*keys, [sequence.key_at(start)] if start else []] if self.states else keys

    def _has_room(self, demands: list[int]) -> bool:
        return all(need <= group.room for group, need in zip(self._groups, demands, strict=True))

    def _hit(
        self, sequence: Sequence, hosts: list[PagePool | None], at_most: int = NEVER
    ) -> tuple[int, int | None]:
        """Return the first group's hit, and that cut until all accept it, or None to wait a step.

        A cut may undo an earlier group's yes.
        """
        end = min(sequence.first_needed, at_most)
        reusable = end // PAGE_SIZE * PAGE_SIZE if self._prefix_caching else 0
        length = matched = self.page_groups[0].usable_prefix(sequence, reusable, hosts[0])
        groups, turn, accepting = self._groups, 0, 1
        while accepting < len(groups):
            turn = (turn + 1) % len(groups)
            usable = groups[turn].usable_prefix(sequence, length, hosts[turn])
            if usable is None:
                return matched, None
            length, accepting = usable, accepting + 1 if usable == length else 1
        return matched, length
