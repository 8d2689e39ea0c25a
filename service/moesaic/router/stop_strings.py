"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Holds back the end of the text for as long as it could begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.held = ""
        self._stops = stops
        self._initials = {stop[0] for stop in stops}

    def scan(self, text: str) -> tuple[str, bool]:
        """Return the text that is now safe to send, and whether a stop string follows it."""
        text, self.held = self.held + text, ""
        if self._initials.isdisjoint(text):
            return text, False
        # The first to end wins, so the answer is the same wherever the pieces were cut.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            return text[: min(found)[1]], True
        for at, character in enumerate(text):
            if character in self._initials:
                tail = text[at:]
                if any(stop.startswith(tail) for stop in self._stops):
                    self.held = tail
                    return text[:at], False
        return text, False
