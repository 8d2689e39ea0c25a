"""Imports `speculators` from where `make tools` puts it, for its torch models of drafters."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

FOLDER = Path(__file__).parents[1] / ".tools/data/python"


def import_speculators() -> ModuleType:
    # Its models take one type alias from the data loader, which would import `datasets`.
    loader = ModuleType("speculators.train.data")
    loader.BatchType = dict
    sys.modules.setdefault(loader.__name__, loader)
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    return import_module("speculators")
