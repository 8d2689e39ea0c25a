"""Device memory that can be given back, and taken again at the addresses that graphs hold.

On a GPU, torch allocates a region's tensors through CUDA's virtual memory calls. A sleep unmaps
their segments, and keeps on the host whatever was not declared unneeded.
"""

import ctypes
import mmap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from moesaic.runner.host_memory import pinned_bytes

Span = tuple[int, int]  # an address and a size

_PINNED = _ON_DEVICE = 1
_READ_AND_WRITE = 3
_Allocate = ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
_Free = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)
_ALLOCATORS: list[object] = []  # torch may call one until the process ends


class Region:
    """Some tensors' memory. On the CPU the needed ones are on the host already, and stay."""

    device_bytes = 0  # that `restore` takes

    def allocating(self) -> AbstractContextManager[None]:
        """Meanwhile, this thread's new tensors belong to the region."""
        return nullcontext()

    def backup_for(self, unneeded: Sequence[Tensor]) -> Tensor:
        """Return the host memory that `release` needs for the rest, or raise MemoryError."""
        return torch.empty(0, dtype=torch.uint8)

    def release(self, unneeded: Sequence[Tensor], backup: Tensor) -> None:
        """Give the memory back, while the device is idle. These tensors' contents are lost."""
        madvise = ctypes.CDLL(None).madvise
        for address, size in _spans(unneeded):
            first = address + -address % mmap.PAGESIZE
            if (whole := (address + size - first) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
                madvise(c_void_p(first), c_size_t(whole), mmap.MADV_DONTNEED)

    def restore(self) -> None:
        """Take it again. On a GPU, what was lost is zeros."""


class MappedRegion(Region):
    def __init__(self, segments: "Segments", device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._pool: Any = None
        self._backup = torch.empty(0, dtype=torch.uint8)  # kept, since pinning is slow
        self._saved: list[tuple[Span, int]] = []  # each with its address on the host

    @property
    def device_bytes(self) -> int:  # type: ignore[override]
        return sum(self._segments.sizes.values())

    def allocating(self) -> AbstractContextManager[None]:
        if self._pool is None:
            calls = _Allocate(self._segments.allocate), _Free(self._segments.free)
            # What `CUDAPluggableAllocator` does with a compiled library's two functions.
            addresses = (ctypes.cast(call, c_void_p).value for call in calls)
            allocator = torch._C._cuda_customAllocator(*addresses)  # type: ignore[arg-type]
            _ALLOCATORS.append((calls, allocator))
            self._pool = torch.cuda.MemPool(allocator)
        return torch.cuda.use_mem_pool(self._pool)

    def backup_for(self, unneeded: Sequence[Tensor]) -> Tensor:
        size = sum(size for _, size in self._needed(unneeded))
        return pinned_bytes(size, self._device) if size > len(self._backup) else self._backup

    def release(self, unneeded: Sequence[Tensor], backup: Tensor) -> None:
        self._backup, self._saved = backup, []
        segments, place = self._segments, backup.data_ptr()
        for address, size in self._needed(unneeded):
            segments.call("cuMemcpyDtoH_v2", c_void_p(place), c_uint64(address), c_size_t(size))
            self._saved.append(((address, size), place))
            place += size
        segments.unmap()

    def restore(self) -> None:
        segments = self._segments
        segments.map_as_zeros()
        for (address, size), place in self._saved:
            segments.call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(place), c_size_t(size))
        segments.call("cuCtxSynchronize")

    def _needed(self, unneeded: Sequence[Tensor]) -> Iterator[Span]:
        holes = sorted(_spans(unneeded))
        for start, length in self._segments.sizes.items():
            at, end = start, start + length
            for address, size in [*(each for each in holes if start <= each[0] < end), (end, 0)]:
                if address > at:
                    yield at, address - at
                at = max(at, address + size)


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(ctypes.Structure):  # CUmemAllocationProp
    _fields_ = (
        *(("type", c_int), ("handle_types", c_int), ("location", _Location)),
        *(("win32_metadata", c_void_p), ("flags", c_uint64)),
    )


class _Access(ctypes.Structure):  # CUmemAccessDesc
    _fields_ = (("location", _Location), ("flags", c_int))


class Segments:
    """The blocks that torch's allocator has asked for. Each is a multiple of 2 MiB."""

    def __init__(self, driver: Any, device_index: int) -> None:
        self.sizes: dict[int, int] = {}  # by address
        self._driver, self._location = driver, _Location(_ON_DEVICE, device_index)
        self._mapped = True

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA's error {code}")

    def allocate(self, size: int, *_: object) -> int | None:
        """Return None if there is no room, which torch reports as usual."""
        address, anywhere = c_uint64(), (c_size_t(0), c_uint64(0), c_uint64(0))
        try:
            self.call("cuMemAddressReserve", byref(address), c_size_t(size), *anywhere)
            self._map(address.value, size)
        except RuntimeError:
            self._driver.cuMemAddressFree(address, c_size_t(size))
            return None
        self.sizes[address.value] = size
        return address.value

    def free(self, address: int, *_: object) -> None:
        span = c_uint64(address), c_size_t(self.sizes.pop(address))
        if self._mapped:
            self._driver.cuCtxSynchronize()
            self._driver.cuMemUnmap(*span)
        self._driver.cuMemAddressFree(*span)

    def unmap(self) -> None:
        self._mapped = False
        for address, size in self.sizes.items():
            self.call("cuMemUnmap", c_uint64(address), c_size_t(size))

    def map_as_zeros(self) -> None:
        for address, size in self.sizes.items():
            self._map(address, size)
            self.call("cuMemsetD8_v2", c_uint64(address), 0, c_size_t(size))
        self._mapped = True

    def _map(self, address: int, size: int) -> None:
        handle, span, no_flags = c_uint64(), (c_uint64(address), c_size_t(size)), c_uint64(0)
        properties = _Properties(type=_PINNED, location=self._location)
        self.call("cuMemCreate", byref(handle), span[1], byref(properties), no_flags)
        try:
            self.call("cuMemMap", *span, c_size_t(0), handle, no_flags)
        finally:
            self.call("cuMemRelease", handle)  # so the memory lives as long as its mapping
        access = _Access(self._location, _READ_AND_WRITE)
        self.call("cuMemSetAccess", *span, byref(access), c_size_t(1))


def new_region(device: torch.device) -> Region:
    if device.type != "cuda":
        return Region()
    return MappedRegion(Segments(ctypes.CDLL("libcuda.so.1"), device.index), device)


def _spans(tensors: Iterable[Tensor]) -> list[Span]:
    return [(each.data_ptr(), each.nbytes) for each in tensors if each.is_contiguous()]
