"""The KV cache's pages: who holds them, and which prefixes they can serve again."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b


def page_key(parent: bytes, token_ids: Sequence[int], images: bytes = b"") -> bytes:
    """Name a full page by its content and, through its parent's key, by all before it."""
    # A cryptographic hash, because a collision would serve one user another's context.
    content = parent.ljust(16) + array("i", token_ids).tobytes() + images
    return blake2b(content, digest_size=16).digest()


class PagePool:
    """Counts each page's holders. A published page that nobody holds stays until it is needed."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._holders = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """Return the published pages for the longest run of `keys`, without holding them."""
        pages = []
        for key in keys:
            if (page := self._page_by_key.get(key)) is None:
                break
            pages.append(page)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self._holders[page] += 1

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_by_key[self._key_by_page.pop(page)]
        self._holders[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        if (twin := self._page_by_key.get(key)) is not None:
            if self._holders[twin]:
                return
            # The twin would be evicted first, and cut off every page that follows this one.
            del self._evictable[twin], self._key_by_page[twin]
            self._blank.append(twin)
        self._page_by_key[key] = page
        self._key_by_page[page] = key

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._key_by_page:
                self._evictable[page] = None
            else:
                self._blank.append(page)
