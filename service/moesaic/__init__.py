"""Moesaic: an inference service for mixture-of-experts language models."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from moesaic.llm import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Import `LLM` and its types at their first use, so that the commands start quickly."""
        if name[:1].isupper() and name in (public := import_module("moesaic.llm")).__all__:
            return getattr(public, name)
        raise AttributeError(f"module 'moesaic' has no attribute {name!r}")
