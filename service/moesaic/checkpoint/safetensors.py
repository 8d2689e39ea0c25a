"""Reads the tensors of a folder of safetensors files."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.checkpoint.files import INDEX_FILE, present, weight_names
from moesaic.checkpoint.other_formats import refuse_lfs_pointers, refuse_other_formats
from moesaic.checkpoint.prefixes import usual_name
from moesaic.checkpoint.transfer import GpuTransfer, Job, Place, Runs, Transfer
from moesaic.checkpoint.weight_file import WeightFile
from moesaic.core.errors import StartupError
from moesaic.host.heap import collections_paused
from moesaic.quant.config import QUANTISATIONS
from moesaic.quant.interface import Index, Shape

TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_EXPERT = re.compile(r"(.*\.experts\.)(0|[1-9]\d*)(\..*)")


class _Entry(NamedTuple):
    dtype: str
    shape: Shape
    places: Sequence[Place]  # one, or in a folded stack one for each expert
    folded: bool = False


class Checkpoint:
    """A folder's tensors, by their usual names. Opening it reads only the files' headers.

    If a layer's experts are stored one by one and are all alike, they are folded into stacks:
    `experts.0.up_proj.weight`, `experts.1.up_proj.weight` and so on appear as one tensor,
    `experts.*.up_proj.weight`. So no later step spends Python on each expert.
    """

    def __init__(self, folder: Path) -> None:
        self._entries: dict[str, _Entry] = {}
        self.stored_names: dict[str, str] = {}
        self.names = self._entries.keys()
        self._transfer = Transfer()
        with collections_paused():
            self._read_headers(folder)

    def _read_headers(self, folder: Path) -> None:
        # By the name of a layer's experts, then by what follows the number, then by number.
        experts: dict[str, dict[str, dict[int, _Entry]]] = defaultdict(lambda: defaultdict(dict))
        self._files = list(map(WeightFile, _weight_files(folder)))
        for file in self._files:
            for stored, header in file.header().items():
                place = file, file.data_start + header["data_offsets"][0]
                entry = _Entry(header["dtype"], tuple(header["shape"]), (place,))
                if not (match := _EXPERT.fullmatch(stored)):
                    self._add(stored, entry)
                elif experts[match[1]][match[3]].setdefault(int(match[2]), entry) is not entry:
                    raise _stored_twice(stored, stored, entry)
        for prefix, tensors in experts.items():
            self._add_experts(prefix, tensors)

    def _add_experts(self, prefix: str, tensors: dict[str, dict[int, _Entry]]) -> None:
        numbers = set(range(max(map(len, tensors.values()))))
        alike = all(
            each.keys() == numbers and len({entry[:2] for entry in each.values()}) == 1
            for each in tensors.values()
        )
        for suffix, each in tensors.items():
            if alike:
                places = [each[n].places[0] for n in range(len(each))]
                stack = _Entry(each[0].dtype, (len(each), *each[0].shape), places, folded=True)
                self._add(f"{prefix}*{suffix}", stack)
            else:
                for n, entry in each.items():
                    self._add(f"{prefix}{n}{suffix}", entry)

    def _add(self, stored: str, entry: _Entry) -> None:
        if (name := usual_name(stored)) in self._entries:
            raise _stored_twice(self.stored_names[name], stored, entry)
        self._entries[name], self.stored_names[name] = entry, stored

    def dtype(self, name: str) -> str | None:
        return self._entries[name].dtype if name in self._entries else None

    def shape(self, name: str) -> Shape:
        return self._entries[name].shape

    def require(self, name: str, shape: Shape, dtypes: Collection[str]) -> None:
        entry, stored = self._entries[name], self.stored_names[name]
        if entry.shape != shape:
            raise StartupError(
                f"The tensor {stored} has the shape {entry.shape}, but config.json implies {shape}"
                + ". The first size counts the experts." * entry.folded
            )
        if entry.dtype not in dtypes:
            raise StartupError(f"The tensor {stored} has the type {entry.dtype}. {QUANTISATIONS}")

    def require_unchanged(self) -> None:
        for file in self._files:
            file.require_unchanged()

    def run_on(self, device: torch.device, jobs: Iterator[Job]) -> None:
        """Run jobs for which `read` returns tensors on this device. They may overlap."""
        self._transfer = GpuTransfer(device) if device.type == "cuda" else Transfer()
        try:
            self._transfer.run(jobs)
        finally:
            self._transfer = Transfer()

    def read(self, name: str, index: Index) -> Tensor:
        """Return a contiguous copy of a slice of a tensor. Only that part is fetched."""
        type_name, shape, places, folded = self._entries[name]
        dtype = TYPES[type_name]
        parts = (*index, *[slice(None)] * (len(shape) - len(index)))
        taken = [range(size)[part] for size, part in zip(shape, parts, strict=True)]
        kept = [len(each) for each in taken if isinstance(each, range)]
        spans = [each if isinstance(each, range) else range(each, each + 1) for each in taken]
        if folded:
            places, shape = [places[n] for n in spans.pop(0)], shape[1:]
        data = self._transfer.read(places, Runs.of(spans, shape, dtype.itemsize))
        return data.view(-1).view(dtype).reshape(kept)


def _stored_twice(first: str, second: str, entry: _Entry) -> StartupError:
    file = entry.places[0][0].path.name
    return StartupError(f"The tensor {first} is stored twice, once as {second} in {file}")


def _weight_files(folder: Path) -> list[Path]:
    if not (names := weight_names(folder)):
        refuse_other_formats(str(folder), folder, present(folder, ["*"]))
        raise StartupError(
            f"{folder} holds no .safetensors file. "
            "Only a start with --load-format dummy, on random weights, needs none."
        )
    for name in names:
        if not (folder / name).is_file():
            raise StartupError(f"{INDEX_FILE} names {name}, which is not in {folder}")
    refuse_lfs_pointers(folder, names)
    return [folder / name for name in names]
