"""Reads the JSON files of a model's folder. A broken one is a StartupError."""

import json
from pathlib import Path
from typing import Any

from moesaic.core.errors import StartupError


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # from bytes, so that a BOM or UTF-16 is read too
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(values := read_json_value(path), dict):
        raise StartupError(f"{path} must hold a JSON object")
    return values


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
