"""Finds the prefixes that decoding sequences have in common, so that attention reads them once."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

from moesaic.core.step import PAGE_SIZE, SHARED_LEVELS, SharedPrefix

# Below this many tokens saved in all, sharing's two further launches cost more than the reads.
LEAST_SAVING = 8192
_LEAST_PAGES = 16  # that a prefix must add to the one around it
_MOST_DEPTH = 64  # of the tree, which bounds the search


@dataclass(eq=False, slots=True)
class _Fork:
    """The sequences from `first` to `end` in the sorted order, which share so many pages."""

    pages: int
    first: int
    end: int = 0
    inner: list["_Fork"] = field(default_factory=list)


class SharedPrefixes:
    """Keeps the decoding sequences sorted by their pages, which puts those that share side by side.

    What two sequences share cannot change while both run. So pages are compared only when one
    joins, and a step with the same sequences as the last gets the same answer.
    """

    def __init__(self) -> None:
        self._slots: dict[int, int] = {}  # by the id of a page table
        self._sorted: list[list[int]] = []
        self._common = [0]  # the pages that each shares with the one before it, and a last 0
        self._found: tuple[SharedPrefix, ...] = ()

    def find(self, tables: Mapping[int, list[int]]) -> tuple[SharedPrefix, ...]:
        """Return the prefixes that save most, each before those within it.

        `tables` has each slot's pages: the same list, for as long as a sequence stays there.
        """
        slots = dict(zip(map(id, tables.values()), tables, strict=True))
        if slots != self._slots:
            if self._slots.keys() - slots.keys():
                self._keep_only(slots)
            for key in slots.keys() - self._slots.keys():
                self._insert(tables[slots[key]])
            self._slots, self._found = slots, ()
            if sum(self._common) * PAGE_SIZE >= LEAST_SAVING:
                self._found = self._choose()
        return self._found

    def _keep_only(self, slots: Mapping[int, int]) -> None:
        for place in reversed([n for n, each in enumerate(self._sorted) if id(each) not in slots]):
            del self._sorted[place]
            self._common[place : place + 2] = [min(self._common[place : place + 2])]

    def _insert(self, pages: list[int]) -> None:
        others = self._sorted
        place = bisect_left(others, pages)
        before = _in_common(others[place - 1], pages) if place else 0
        after = _in_common(others[place], pages) if place < len(others) else 0
        others.insert(place, pages)
        self._common[place : place + 1] = before, after

    def _choose(self) -> tuple[SharedPrefix, ...]:
        least = max(_LEAST_PAGES, max(self._common) // _MOST_DEPTH)

        @cache
        def best(fork: _Fork, shared: int, levels: int) -> tuple[int, tuple[_Fork, ...]]:
            """Return the most pages saved past those already `shared`, and by which forks."""
            saved, forks = together(fork.inner, shared, levels)
            within, inner = together(fork.inner, fork.pages, levels - 1)
            within += (fork.end - fork.first - 1) * (fork.pages - shared)
            return (within, (fork, *inner)) if within > saved else (saved, forks)

        def together(forks: list[_Fork], shared: int, levels: int) -> tuple[int, tuple[_Fork, ...]]:
            each = [best(fork, shared, levels) for fork in forks] if levels else []
            return sum(saved for saved, _ in each), tuple(f for _, some in each for f in some)

        saved, forks = together(list(_pruned(_tree(self._common), least)), 0, SHARED_LEVELS)
        if saved * PAGE_SIZE < LEAST_SAVING:
            return ()
        slots = [self._slots[id(pages)] for pages in self._sorted]
        return tuple(
            SharedPrefix(tuple(slots[fork.first : fork.end]), fork.pages * PAGE_SIZE)
            for fork in forks
        )


def _in_common(one: list[int], other: list[int]) -> int:
    sizes = range(1, min(len(one), len(other)) + 1)
    if one[0] != other[0]:
        return 0
    return bisect_left(sizes, True, key=lambda size: one[:size] != other[:size])


def _tree(common: list[int]) -> _Fork:
    """Return the root of all forks, from what each sequence shares with the one before it."""
    path = [_Fork(0, 0)]
    for end, pages in enumerate(common[1:], 1):
        while pages < path[-1].pages:
            done = path.pop()
            done.end = end
            if pages > path[-1].pages:
                path.append(_Fork(pages, done.first))
            path[-1].inner.append(done)
        if pages > path[-1].pages:
            path.append(_Fork(pages, end - 1))
    return path[0]


def _pruned(outer: _Fork, least: int) -> Iterator[_Fork]:
    """Yield the nearest forks within `outer` that add `least` pages to it, each pruned alike."""
    pending = outer.inner[::-1]
    while pending:
        fork = pending.pop()
        if fork.pages - outer.pages < least:
            pending += reversed(fork.inner)
        else:
            yield _Fork(fork.pages, fork.first, fork.end, list(_pruned(fork, least)))
