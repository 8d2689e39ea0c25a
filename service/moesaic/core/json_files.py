"""Reads the JSON files of a model's folder. A broken one is a StartupError."""

import json
from pathlib import Path
from typing import Any

from moesaic.core.errors import StartupError


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())  # from bytes, so that a BOM or UTF-16 is read too
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return values


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
