"""The cache manager: all of a model's cache groups, as one cache for the scheduler."""

from moesaic.cache.full import FullGroup
from moesaic.cache.group import CacheGroup, CachePlan
from moesaic.cache.sequence import Sequence
from moesaic.cache.state import StateGroup
from moesaic.cache.window import WindowGroup
from moesaic.core.step import PAGE_SIZE, Capacity


class CacheManager:
    """All the cache groups behind one interface like theirs. It also moves `Sequence.planned`."""

    def __init__(self, capacity: Capacity, *, prefix_caching: bool) -> None:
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
        # The last sequence to find no room, and its demand of each group. Only a prompt's chunk is
        # likely to lower that, and matching a long prefix takes as long as a step.
        self._refused: dict[Sequence, list[int]] = {}

    def admit(self, sequence: Sequence, slot: int) -> bool:
        """Start it in the slot after its longest prefix hit, if every group has room for it."""
        if sequence in self._refused and not self._has_room(self._refused[sequence]):
            return False
        reusable = sequence.first_needed // PAGE_SIZE * PAGE_SIZE if self._prefix_caching else 0
        matched = self.page_groups[0].usable_prefix(sequence, reusable)
        if (start := self._shorten(sequence, matched)) is None:
            return False
        demands = [group.demand(sequence, start) for group in self._groups]
        if not self._has_room(demands):
            self._refused = {sequence: demands}
            return False
        sequence.slot, sequence.planned = slot, start
        for group in self._groups:
            group.admit(sequence, matched)
        return True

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
        for group in self._groups:
            if not group.extend(sequence, end):
                return False
        if not sequence.decoding:
            self._refused = {}
        sequence.planned = end
        return True

    def end_plan(self) -> CachePlan:
        for group in self._groups:
            group.end_plan()
        plan = self._plan
        finished = CachePlan(plan.grants, plan.snapshots, plan.commands)
        plan.grants, plan.snapshots, plan.commands = [], [], []
        return finished

    def commit(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.commit(sequence)

    def release(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.release(sequence)
        sequence.planned = 0

    def forget(self, sequence: Sequence) -> None:
        """Drop a sequence that ends while it waits."""
        self._refused.pop(sequence, None)

    def _has_room(self, demands: list[int]) -> bool:
        return all(need <= group.room for group, need in zip(self._groups, demands, strict=True))

    def _shorten(self, sequence: Sequence, length: int) -> int | None:
        """Cut the first group's hit until all accept it. A cut may undo an earlier group's yes."""
        groups, turn, accepting = self._groups, 0, 1
        while accepting < len(groups):
            turn += 1
            usable = groups[turn % len(groups)].usable_prefix(sequence, length)
            if usable is None:
                return None
            length, accepting = usable, accepting + 1 if usable == length else 1
        return length
