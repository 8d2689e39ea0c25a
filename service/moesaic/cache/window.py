"""The cache group of sliding-window attention, which frees the pages behind the window."""

from moesaic.cache.full import FullGroup, PageTable
from moesaic.cache.group import CachePlan
from moesaic.cache.page_pool import PagePool
from moesaic.cache.sequence import Sequence
from moesaic.cache.sizing import most_pages_held
from moesaic.core.step import PAGE_SIZE, Capacity, PageGrant, pages_for


class WindowGroup(FullGroup):
    """A sliding window's pages. Prompts take them by chunk, and a hit needs only one window's."""

    def __init__(
        self, number: int, capacity: Capacity, plan: CachePlan, *, prefix_caching: bool
    ) -> None:
        group = capacity.page_groups[number]
        assert group.window is not None
        super().__init__(number, group.num_pages, plan, prefix_caching=prefix_caching)
        self._window_pages = pages_for(group.window)
        self._most_held = most_pages_held(group.window, capacity.max_step_tokens)
        # A pool that is smaller than the first could be flushed by one long prompt.
        self._keeps_whole_texts = group.num_pages >= capacity.page_groups[0].num_pages
        self._resume_pages: dict[Sequence, set[int]] = {}  # where later requests may resume
        self._prefilling: list[Sequence] = []  # in the plan being made

    def usable_prefix(self, sequence: Sequence, at_most: int, host: PagePool | None) -> int:
        end = at_most // PAGE_SIZE
        for index in reversed(range(end)):
            if (key := sequence.key(index)) not in self.pool and (host is None or key not in host):
                end = index
            elif end - index == self._window_pages:
                break
        return end * PAGE_SIZE

    def hit_keys(self, sequence: Sequence, start: int) -> list[bytes]:
        return sequence.keys(self._first_needed(start), start // PAGE_SIZE)

    def demand(self, sequence: Sequence, start: int) -> int:
        first = self._first_needed(start)
        hits = self.pool.find(self.hit_keys(sequence, start))
        most = min(pages_for(len(sequence.token_ids)) - first, self._most_held)
        return most - self.pool.count_held(hits)

    def admit(self, sequence: Sequence, matched: int) -> None:
        start, request = sequence.planned, sequence.request
        first, end = self._first_needed(start), start // PAGE_SIZE
        hits = self.pool.find(sequence.keys(first, end))
        self.pool.share(hits)
        self.tables[sequence] = PageTable([0] * first + hits, published=end, first=first)
        self._plan.grants.append(PageGrant(sequence.slot, first, tuple(hits), self._number))
        # Other choices and the next turn resume at the prompt's end or its last message's, and
        # other texts at the system prompt's end or where this one parted from the cache.
        ends = *request.boundaries[:1], *request.boundaries[-1:], len(request.prompt_ids) - 1
        self._resume_pages[sequence] = {length // PAGE_SIZE for length in (*ends, start, matched)}

    def extend(self, sequence: Sequence, end: int) -> bool:
        if not sequence.decoding:
            self._prefilling.append(sequence)
        return super().extend(sequence, end)

    def end_plan(self) -> None:
        for sequence in self._prefilling:
            self._slide(sequence, sequence.planned)
        self._prefilling.clear()

    def commit(self, sequence: Sequence) -> None:
        super().commit(sequence)
        # Not by `planned`, which counts drafts that may be rejected.
        self._slide(sequence, len(sequence.token_ids) - 1)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        del self._resume_pages[sequence]
        kept, until = sequence.keep
        if kept:  # the window may have left the place where the next turn resumes
            start = min(sequence.resumes_at, kept * PAGE_SIZE)
            self.pool.share(pages := self.pool.find(self.hit_keys(sequence, start)))
            self.pool.release(pages, until=until)

    def _first_needed(self, position: int) -> int:
        """Return the first page that a row reads, if it starts anywhere in this position's page."""
        return max(position // PAGE_SIZE - self._window_pages, 0)

    def _slide(self, sequence: Sequence, position: int) -> None:
        """Free what lies behind the window, since no later plan starts before `position`."""
        table = self.tables[sequence]
        while table.first < self._first_needed(position):
            likely_hit = self._keeps_whole_texts or any(
                0 <= end - table.first <= self._window_pages for end in self._resume_pages[sequence]
            )
            self.pool.release([table.pages[table.first]], evict_first=not likely_hit)
            table.first += 1
