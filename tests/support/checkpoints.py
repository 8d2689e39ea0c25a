"""Tiny random checkpoints of the families in tests/families/, by name."""

from tests.families import deepseek, grouped, qwen3_5
from tests.support.family import SHARED, randomize, tiny_families
from tests.support.plain_head import save_with_head as save_hybrid

__all__ = ["SHARED", "randomize", "save_hybrid"]

FAMILIES, HYBRIDS, LATENTS = (
    tuple(map(str, each.FAMILIES)) for each in (grouped, qwen3_5, deepseek)
)


def tiny_model(family, tower=None, **overrides):
    return tiny_families()[family].model(**overrides | ({"tower": tower} if tower else {}))


def save_tiny_checkpoint(family, folder, **overrides):
    tiny_families()[family].save(tiny_model(family, **overrides), folder)
    return folder
