"""Puts a request's reasoning effort in the words that a chat template knows."""

import re
from collections.abc import Mapping
from typing import Any

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Efforts:
    """One template's levels. Given another, some refuse the chat, and some reason their longest."""

    def __init__(self, template: str) -> None:
        lines = "\n".join(line for line in template.splitlines() if "reasoning_effort" in line)
        named = [level for level in LEVELS if re.search(f"['\"]{level}['\"]", lines)]
        self._levels = named if len(named) > 1 else []  # one alone is only its default
        self._switches = [level for level in LEVELS if re.search(rf"\b{level}_effort\b", template)]

    def fitted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return a template's values, with the nearest effort that it has."""
        effort, is_on = values.get("reasoning_effort"), values.get("enable_thinking")
        if effort is None and is_on is False:
            effort = "none"
        elif is_on is True and (effort == "none" or (effort is None and "none" in self._levels)):
            effort = "medium"
        if effort not in LEVELS:
            return dict(values)
        switch = "low" if effort == "minimal" else effort
        switches = {f"{switch}_effort": True} if switch in self._switches else {}
        nearest = {"reasoning_effort": self._nearest(effort)} if self._levels else {}
        return {**switches, **values, **nearest}

    def _nearest(self, effort: str) -> str:
        """Of two that are as near, the higher. Only "none" itself turns reasoning off."""
        levels = [level for level in reversed(self._levels) if level != "none" or effort == "none"]
        return min(levels, key=lambda level: abs(LEVELS.index(level) - LEVELS.index(effort)))
