"""Turns what a Python program passes into what a client or a command line would have sent."""

import base64
import dataclasses
import io
import json
import os
from collections.abc import Mapping, Set
from typing import Any

from PIL.Image import Image
from pydantic import BaseModel

from moesaic.core.errors import InvalidRequestError


def as_json(name: str, value: object) -> str:
    """Write tuples, sets and arrays as lists, and an image as a URL."""
    try:
        return _encode(value)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(name, str(error)) from None


def plain(name: str, value: object) -> Any:
    """Return a copy that has only JSON's types."""
    return json.loads(as_json(name, value))


def image_file(image: Image) -> bytes:
    """Return a file with the same pixels. Compressing them would only cost time."""
    kept = image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else image.convert("RGB")
    kept.save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def _simpler(value: Any) -> object:
    if hasattr(value, "tolist"):  # numpy's, pandas's and torch's arrays and numbers
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set | range):
        return list(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_none=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Image):
        return "data:image/png;base64," + base64.b64encode(image_file(value)).decode()
    raise TypeError(f"cannot be or hold a {type(value).__name__}")


_encode = json.JSONEncoder(default=_simpler, ensure_ascii=False).encode
