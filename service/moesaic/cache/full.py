"""The cache group of full attention, whose pages live as long as their sequence."""

from dataclasses import dataclass

from moesaic.cache.group import CachePlan
from moesaic.cache.page_pool import PagePool
from moesaic.cache.sequence import Sequence
from moesaic.core.step import PAGE_SIZE, PageGrant, pages_for


@dataclass(slots=True)
class PageTable:
    """A sequence's pages in one cache group."""

    pages: list[int]  # page n has the tokens from n * PAGE_SIZE on
    published: int  # how many of them were offered to the prefix cache
    first: int = 0  # the entries before this one are stale, and not held


class FullGroup:
    """Full attention's pages. A sequence takes those for its known tokens at once, then grows."""

    def __init__(
        self, number: int, num_pages: int, plan: CachePlan, *, prefix_caching: bool
    ) -> None:
        self.pool = PagePool(num_pages)
        self.tables: dict[Sequence, PageTable] = {}
        self._number, self._plan, self._prefix_caching = number, plan, prefix_caching

    @property
    def room(self) -> int:
        # A spare page for each running sequence, or the newcomer would be preempted at once.
        return self.pool.num_free - len(self.tables)

    def usable_prefix(self, sequence: Sequence, at_most: int, host: PagePool | None) -> int:
        end = at_most // PAGE_SIZE
        if host is None:
            return self.pool.match(sequence.each_key(end)) * PAGE_SIZE
        gap = next(self.pool.missing(host.missing(sequence.each_key(end))), None)
        return (end if gap is None else sequence.page_of(gap)) * PAGE_SIZE

    def hit_keys(self, sequence: Sequence, start: int) -> list[bytes]:
        """Return the keys of the pages that it needs to resume at `start`."""
        return sequence.keys(0, start // PAGE_SIZE)

    def demand(self, sequence: Sequence, start: int) -> int:
        hits = self.pool.find(self.hit_keys(sequence, start))
        return pages_for(len(sequence.token_ids)) - self.pool.count_held(hits)

    def admit(self, sequence: Sequence, matched: int) -> None:
        pages = self.pool.find(self.hit_keys(sequence, sequence.planned))
        self.pool.share(pages)
        self.tables[sequence] = PageTable(pages, published=len(pages))
        pages += self.pool.allocate(pages_for(len(sequence.token_ids)) - len(pages))
        self._plan.grants.append(PageGrant(sequence.slot, 0, tuple(pages), self._number))

    def reach(self, sequence: Sequence, end: int) -> int:
        return min(end, (len(self.tables[sequence].pages) + self.pool.num_free) * PAGE_SIZE)

    def extend(self, sequence: Sequence, end: int) -> bool:
        table = self.tables[sequence]
        if end > len(table.pages) * PAGE_SIZE:
            # Drafts past a sequence's end get no page. The device treats them as padding.
            missing = pages_for(min(end, sequence.final_length)) - len(table.pages)
            if missing > self.pool.num_free:
                return False
            if fresh := tuple(self.pool.allocate(missing)):
                grant = PageGrant(sequence.slot, len(table.pages), fresh, self._number)
                self._plan.grants.append(grant)
                table.pages += fresh
        if not sequence.decoding:
            self._publish(sequence, table, end)
        return True

    def end_plan(self) -> None:
        pass

    def commit(self, sequence: Sequence) -> None:
        table, known = self.tables[sequence], len(sequence.token_ids)
        if known // PAGE_SIZE > table.published:
            self._publish(sequence, table, min(sequence.planned, known))

    def release(self, sequence: Sequence) -> None:
        table = self.tables.pop(sequence)
        kept, until = sequence.keep
        self.pool.release(table.pages[max(kept, table.first) :])
        if kept:
            self.pool.release(table.pages[table.first : kept], until=until)

    def _publish(self, sequence: Sequence, table: PageTable, length: int) -> None:
        """Offer the full pages among `length` tokens that are all known and all planned."""
        first, end = table.published, length // PAGE_SIZE
        table.published = end
        if self._prefix_caching and first < end:
            self.pool.publish(table.pages[first:end], sequence.keys(first, end))
