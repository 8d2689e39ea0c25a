"""Matches a weight's name against the modules that a quantiser's config lists."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

Value = TypeVar("Value")
REGEX = "re:"  # marks a regular expression, which matches from the start of a module's name

# The root of a name varies with the model and with the release of transformers.
_ROOT = re.compile(r"^((model|language_model|text_model|backbone)\.)+")
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_STACK = re.compile(r"\.experts\.(\*\.(?P<folded>\w+)|(?P<fused>gate|up|down)(_up)?_proj)$")


class ModulePatterns(Generic[Value]):
    """Patterns, each with a value. A path beats the others, and of those the first wins.

    A path names a module, or any run of the parts of its name. A pattern with `*` is a wildcard
    for a module and all within it.
    """

    def __init__(self, patterns: Iterable[tuple[str, Value]]) -> None:
        self._paths: dict[str, Value] = {}
        self._others: list[tuple[re.Pattern[str], Value]] = []
        for pattern, value in patterns:
            if pattern.startswith(REGEX):
                self._others.append((re.compile(pattern.removeprefix(REGEX)), value))
            elif "*" in pattern:
                either = "|".join(map(fnmatch.translate, (pattern, f"{pattern}.*")))
                self._others.append((re.compile(either), value))
            else:
                self._paths.setdefault(_marked(pattern).strip("."), value)

    def find(self, name: str) -> Value | None:
        """Return the value for a weight. A stack of experts also goes by its first one's name."""
        module = name.removesuffix(".weight")
        modules = dict.fromkeys((module, _STACK.sub(_first_expert, module)))
        for each in modules if self._paths else ():
            for run in _runs(_marked(f"{each}.weight").split(".")):
                if run in self._paths:
                    return self._paths[run]
        spelt = [spelling for each in modules for spelling in _spellings(each)]
        return next((value for regex, value in self._others if any(map(regex.match, spelt))), None)


def _marked(name: str) -> str:
    """Replace a name's root by one mark, which tells layer 0 from the MTP head's."""
    return _ROOT.sub("^.", name).replace("^.lm_head", "lm_head")


def _runs(parts: list[str]) -> Iterator[str]:
    """Yield the longest first."""
    for length in range(len(parts), 0, -1):
        for first in range(len(parts) - length + 1):
            yield ".".join(parts[first : first + length])


def _spellings(module: str) -> list[str]:
    if (bare := _ROOT.sub("", module)) == module:
        return [module, f"language_model.{module}"]
    return [root + bare for root in _ROOTS]


def _first_expert(stack: re.Match[str]) -> str:
    return f".experts.0.{stack['folded'] or stack['fused'] + '_proj'}"
