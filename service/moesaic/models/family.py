"""The registry of families. Every module of this package is imported to fill it."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from moesaic.models.keys import Keys
from moesaic.models.spec import ModelSpec
from moesaic.models.tower_keys import Tower

K = TypeVar("K", bound=Keys)

CLASSIFIER = "ForSequenceClassification"
POOLING_ENDINGS = (CLASSIFIER, "EmbeddingModel", "Model")  # of architectures without an LM head


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    """A model family: its config keys, and the function that turns them into a spec."""

    keys: type[Keys]
    spec: Callable[[Any], ModelSpec]
    tower: Tower | None
    chat_template: str | None


_registered: dict[str, Family] = {}


def family(
    *architectures: str,
    keys: type[K],
    tower: Tower | None = None,
    chat_template: str | None = None,
) -> Callable[[Callable[[K], ModelSpec]], Callable[[K], ModelSpec]]:
    """Register the function that builds these architectures' spec from their config's keys.

    `chat_template` names one of the router's own, for checkpoints that bring none.
    """

    def register(spec: Callable[[K], ModelSpec]) -> Callable[[K], ModelSpec]:
        for name in architectures:
            assert name not in _registered, f"two families are called {name}"
            _registered[name] = Family(
                keys=keys, spec=spec, tower=tower, chat_template=chat_template
            )
        return spec

    return register


@cache
def families() -> dict[str, Family]:
    """Return the families by architecture, as config.json names it."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        import_module(f"{__package__}.{module.name}")
    return dict(sorted(_registered.items()))


def family_of(architecture: str) -> Family | None:
    """Find a family by any of its architectures, such as Qwen3ForCausalLM or Qwen3Model."""
    names = [architecture]
    for ending in filter(architecture.endswith, POOLING_ENDINGS):
        stem = architecture.removesuffix(ending)
        names += [f"{stem}ForConditionalGeneration", f"{stem.removesuffix('Text')}ForCausalLM"]
    return next(filter(None, map(families().get, names)), None)


def tower_roots() -> tuple[str, ...]:
    """Return the prefixes under which any family stores a vision tower."""
    towers = [each.tower for each in families().values() if each.tower]
    return tuple(sorted({root for tower in towers for root in tower.names.roots}))
