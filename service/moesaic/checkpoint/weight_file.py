"""One safetensors file: where its tensors lie, and its bytes."""

import json
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moesaic.core.errors import StartupError


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            safe_open(path, framework="numpy")  # checks the header against the file's length
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is not a whole safetensors file: {error}") from None
        status = os.fstat(self._descriptor)
        self._size, self._written_at = status.st_size, status.st_mtime_ns
        self.data_start = 8 + int.from_bytes(os.pread(self._descriptor, 8, 0), "little")

    def header(self) -> dict[str, Any]:
        """Return each tensor's `dtype`, `shape` and `data_offsets`, which count from the data."""
        header: dict[str, Any] = json.loads(os.pread(self._descriptor, self.data_start - 8, 8))
        header.pop("__metadata__", None)
        return header

    def require_whole(self) -> None:
        """Call this before a read. Past a file's end, a mapping would kill the process."""
        if os.fstat(self._descriptor).st_size < self._size:
            raise StartupError(f"{self.path} was cut short while it was being read.")

    def require_unchanged(self) -> None:
        if os.fstat(self._descriptor).st_mtime_ns != self._written_at:
            raise StartupError(f"{self.path} was written to while it was being read.")

    def map(self) -> Tensor:
        """Return all its bytes. They stay mapped as long as the tensor lives."""
        try:  # privately, since torch takes no memory that it cannot write
            mapped = mmap.mmap(self._descriptor, self._size, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise StartupError(f"Cannot map {self.path}: {error.strerror}") from None
        return torch.frombuffer(mapped, dtype=torch.uint8)
