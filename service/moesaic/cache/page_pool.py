"""A pool of KV cache pages: who holds them, and which prefixes they can serve again."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse, islice, takewhile


class PagePool:
    """Reference-counted pages. A published one that nobody holds stays cached until evicted."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.on_allocate: Callable[[list[int]], None] | None = None
        self._holders = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))
        # Cached pages are evicted from these three in turn, each least recently used first.
        self._disposable: OrderedDict[int, float] = OrderedDict()  # on the host too, or of no use
        self._ordinary: OrderedDict[int, float] = OrderedDict()
        self._kept: OrderedDict[int, float] = OrderedDict()  # for a chat, until this time
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._disposable) + len(self._ordinary) + len(self._kept)

    @property
    def num_blank(self) -> int:
        return len(self._blank)

    @property
    def num_cached(self) -> int:
        return len(self._page_by_key)

    @property
    def num_disposable(self) -> int:
        """How many can be allocated before one is evicted that might be missed."""
        return len(self._blank) + len(self._disposable)

    @property
    def num_kept(self) -> int:
        return len(self._kept)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_by_key

    def match(self, keys: Iterable[bytes]) -> int:
        """Return how many of `keys` are published, up to the first that is not."""
        return len(list(takewhile(self._page_by_key.__contains__, keys)))

    def missing(self, keys: Iterable[bytes]) -> Iterator[bytes]:
        return filterfalse(self._page_by_key.__contains__, keys)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Return the pages of those `keys` that are published, without holding them."""
        pages = self._page_by_key
        return list(map(pages.__getitem__, filter(pages.__contains__, keys)))

    def count_held(self, pages: list[int]) -> int:
        return sum(map(bool, map(self._holders.__getitem__, pages)))

    def share(self, pages: Iterable[int]) -> None:
        holders, ordinary = self._holders, self._ordinary
        for page in pages:
            if page in ordinary:
                del ordinary[page]
            elif not holders[page]:
                del self._queue_of(page)[page]
            holders[page] += 1

    def allocate(self, count: int, *, for_copy: bool = False) -> list[int]:
        """Take pages for a step to write, or for a copy, of which `on_allocate` is not told."""
        pages = self._blank[: -count - 1 : -1]
        del self._blank[len(self._blank) - len(pages) :]
        while len(pages) < count:
            queue = self._disposable or self._ordinary or self._kept
            assert queue
            pages += (evicted := list(islice(queue, count - len(pages))))
            for page in evicted:
                del queue[page], self._page_by_key[self._key_by_page.pop(page)]
        for page in pages:
            self._holders[page] = 1
        if self.on_allocate and not for_copy:
            self.on_allocate(pages)
        return pages

    def publish(self, pages: list[int], keys: list[bytes]) -> None:
        if len(keys) > 1 and self._page_by_key.keys().isdisjoint(keys):
            self._page_by_key.update(zip(keys, pages, strict=True))
            self._key_by_page.update(zip(pages, keys, strict=True))
            return
        for page, key in zip(pages, keys, strict=True):
            if key in self._page_by_key:
                if self._holders[self._page_by_key[key]]:
                    continue
                # The twin would be evicted first, and cut off every page that follows this one.
                self.forget([key])
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def forget(self, keys: Iterable[bytes] | None = None) -> None:
        """Blank the pages of these keys, or of all. One that is held follows at its release."""
        for page in self.find(self._page_by_key if keys is None else keys):
            del self._page_by_key[self._key_by_page.pop(page)]
            if not self._holders[page]:
                del self._queue_of(page)[page]
                self._blank.append(page)

    def clear(self) -> None:
        """Blank every cached page that nobody holds."""
        self.forget([key for page, key in self._key_by_page.items() if not self._holders[page]])

    def release(self, pages: list[int], *, until: float = 0, evict_first: bool = False) -> None:
        """Let go of pages. With `until`, they outlast all ordinary ones up to that time."""
        holders, cached = self._holders, self._key_by_page
        queue = self._disposable if evict_first else self._kept if until else self._ordinary
        # Last page first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            holders[page] -= 1
            if holders[page]:
                continue
            if page in cached:
                queue[page] = until
                if evict_first:
                    queue.move_to_end(page, last=False)
            else:
                self._blank.append(page)

    def expire(self, now: float) -> None:
        """Make ordinary pages of those that were kept for a chat which has not returned."""
        while self._kept and next(iter(self._kept.values())) <= now:
            self._ordinary[self._kept.popitem(False)[0]] = 0

    def retire(self, count: int) -> Iterator[tuple[list[int], list[bytes], float]]:
        """Make the next `count` to be evicted disposable. Yield runs of pages, keys and `until`."""
        for queue in (self._ordinary, self._kept):
            if pages := list(islice(queue, count)):
                count, until = count - len(pages), max(map(queue.pop, pages))
                self._disposable.update(dict.fromkeys(pages, 0))
                yield pages, list(map(self._key_by_page.__getitem__, pages)), until

    def grow(self, num_pages: int) -> None:
        self._blank += reversed(range(self.num_pages, num_pages))
        self._holders += [0] * (num_pages - self.num_pages)
        self.num_pages = len(self._holders)

    def _queue_of(self, page: int) -> OrderedDict[int, float]:
        if page in self._ordinary:
            return self._ordinary
        return self._kept if page in self._kept else self._disposable
