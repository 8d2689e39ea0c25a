"""Writes the tensors that a trainer broadcasts to safetensors files."""

import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from torch import Tensor

from moesaic.checkpoint.safetensors import TYPES
from moesaic.core.errors import InvalidRequestError, MoesaicError
from moesaic.core.updates import TensorInfo

_FILE_BYTES = 512 * 2**20
_WRITERS = 3  # each keeps a file's bytes on the device
_TYPES = {str(dtype).removeprefix("torch."): (name, dtype) for name, dtype in TYPES.items()}


def save_broadcasts(
    stem: Path,
    tensors: Sequence[TensorInfo],
    packed_bytes: int | None,
    device: torch.device,
    receive: Callable[[Tensor], None],
) -> None:
    """Receive all the tensors, even if they cannot be written, or the trainer would be stuck.

    Every rank does this, and a file is written by the first that gets to it. So each node has all
    of them once, whether or not nodes share the folder.
    """
    if unknown := {each.dtype for each in tensors} - _TYPES.keys():
        raise InvalidRequestError("update_info.dtype_names", f"{min(unknown)} is not supported")
    written: list[Future[None]] = []
    writing: deque[Future[None]] = deque()
    with ThreadPoolExecutor(_WRITERS) as writers:
        for number, chunk in enumerate(_chunks(tensors, packed_bytes or _FILE_BYTES)):
            if len(writing) == _WRITERS:
                writing.popleft().exception()
            ends = list(accumulate(map(_size, chunk), initial=0))
            data = torch.empty(ends[-1], dtype=torch.uint8, device=device)
            for first, end in [(0, ends[-1])] if packed_bytes else pairwise(ends):
                receive(data[first:end])
            path = stem.with_name(f"{stem.name}-{number:05}.safetensors")
            writing.append(writers.submit(_write, path, _header(chunk, ends), data))
            written.append(writing[-1])
    for each in written:
        each.result()


def _size(tensor: TensorInfo) -> int:
    return math.prod(tensor.shape) * _TYPES[tensor.dtype][1].itemsize


def _chunks(tensors: Sequence[TensorInfo], limit: int) -> Iterator[Sequence[TensorInfo]]:
    """A chunk ends with the tensor that takes it over the limit, as a packed broadcast does."""
    first = size = 0
    for end, tensor in enumerate(tensors, 1):
        if (size := size + _size(tensor)) > limit or end == len(tensors):
            yield tensors[first:end]
            first, size = end, 0


def _header(chunk: Sequence[TensorInfo], ends: Sequence[int]) -> bytes:
    entries = {
        each.name: {"dtype": _TYPES[each.dtype][0], "shape": each.shape, "data_offsets": offsets}
        for each, offsets in zip(chunk, pairwise(ends), strict=True)
    }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write(path: Path, header: bytes, data: Tensor) -> None:
    try:
        os.makedirs(path.parent, mode=0o700, exist_ok=True)
        with path.open("xb") as file:
            file.write(header)
            file.write(data.cpu().numpy().data)
    except OSError as error:
        if not (isinstance(error, FileExistsError) and path.is_file()):
            raise MoesaicError(
                f"Cannot write {path}: {error.strerror}. See --received-weights-dir."
            ) from None
