"""How many pages each group needs and should get. The memory plan prices them."""

from collections.abc import Iterable

from moesaic.core.step import PAGE_SIZE, PageGroup, pages_for


def most_pages_held(window: int, step_tokens: int) -> int:
    """Return what one sequence may hold: its window and a chunk, which can begin inside a page."""
    return pages_for(window) + pages_for(step_tokens) + 1


def size_groups(
    windows: Iterable[int | None],
    num_pages: int,
    max_sequences: int,
    step_tokens: int,
    window_pages: int | None = None,
) -> tuple[PageGroup, ...]:
    """Give the longest-lived group `num_pages`, and each other window what it can use of as many.

    That is a window for each running sequence and a step, and as much again for prefix hits.
    `window_pages` limits it further, though never below what one sequence needs.
    """
    distinct = set(windows)
    bounded = sorted((window for window in distinct if window is not None), reverse=True)
    groups = [PageGroup(num_pages, None if None in distinct else bounded.pop(0))]
    for window in bounded:
        running = max_sequences * most_pages_held(window, PAGE_SIZE) + pages_for(step_tokens)
        most = min(num_pages, 2 * running)
        if window_pages is not None:
            most = min(most, max(window_pages, most_pages_held(window, step_tokens)))
        groups.append(PageGroup(most, window))
    return tuple(groups)


def longest_context(groups: Iterable[PageGroup], step_tokens: int, at_most: int) -> int:
    """Return the longest sequence that these groups could run alone."""
    limits = [
        group.num_pages * PAGE_SIZE
        for group in groups
        if group.window is None or group.num_pages < most_pages_held(group.window, step_tokens)
    ]
    return min([at_most, *limits])
