"""Reads the small files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from moesaic.core.errors import StartupError


def read_json_object(path: Path) -> dict[str, Any]:
    """An absent file counts as empty. A broken one is a StartupError."""
    if not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read: {error}") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return value
