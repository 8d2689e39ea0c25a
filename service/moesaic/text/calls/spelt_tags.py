"""Tells a control token from ordinary tokens that spell it, as when a model quotes its user."""

from collections.abc import Iterable

MARK = "\ufdd0"  # a noncharacter, which Unicode keeps for uses like this


class SpeltTags:
    """Breaks each spelt tag with `MARK`, so that no parser finds it. `PartWriter` mends it."""

    def __init__(self, tags: Iterable[str]) -> None:
        self._tags = tuple(tags)
        self._lasts = {tag[-1] for tag in self._tags}
        self._longest = max(map(len, self._tags), default=0)
        self._before = ""
        self.mark = MARK if self._tags else ""

    def marked(self, text: str) -> str:
        """Take one token's text. A tag that began in an earlier token is a spelt one."""
        if not self._tags:
            return text
        joined, seam = self._before + text, len(self._before)
        self._before = joined[-self._longest :]
        for tag in () if self._lasts.isdisjoint(text) else self._tags:
            reach = len(tag) - 1
            if (start := joined.find(tag, max(seam - reach, 0), seam + reach)) >= 0:
                return joined[seam : start + reach] + MARK + joined[start + reach :]
        return text
