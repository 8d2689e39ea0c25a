"""The host tier's memory, which a thread of its own makes ready piece by piece.

Pinning takes over half a second a GiB. Touching the pages needs no CUDA, so it runs during warm-up.
Registering them could spoil a graph's capture, so it waits for readiness.
"""

import ctypes
import logging
import mmap
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from moesaic.host.memory import GIB, has_room_for

logger = logging.getLogger(__name__)

PIECE_BYTES = 32 * 2**20
_PORTABLE_AND_MAPPED = 3


class HostMemory:
    """For each pool, a row of bytes for each page. Only the first `ready` rows may be used."""

    def __init__(self, shapes: Sequence[tuple[int, int]], device: torch.device) -> None:
        self.ready = (0,) * len(shapes)
        self.growing = True
        self._device, self._may_pin = device, threading.Event()
        try:
            self._maps = [_reserve(rows * size) for rows, size in shapes]
        except OSError as error:  # where the kernel does not overcommit
            logger.warning("The host tier stays empty: %s.", error)
            self._maps, shapes = [_reserve(1) for _ in shapes], [(0, size) for _, size in shapes]
        self._bytes = [torch.frombuffer(each, dtype=torch.uint8) for each in self._maps]
        self.pools = [
            memory[: rows * size].view(rows, size)
            for memory, (rows, size) in zip(self._bytes, shapes, strict=True)
        ]
        self._pinned: list[Tensor] = []
        if device.type == "cuda":  # the list keeps them mapped until then
            weakref.finalize(self, _unregister, self._pinned).atexit = False
        self._thread = threading.Thread(target=self._grow, name="pinning", daemon=True)
        self._thread.start()

    def start_pinning(self, is_serving: Callable[[], bool]) -> None:
        """Call this once no more graphs will be captured."""
        self._is_serving = is_serving
        self._may_pin.set()

    def wait(self) -> None:
        self._thread.join()

    def _grow(self) -> None:
        starts = [range(0, len(each), PIECE_BYTES) for each in self._maps]
        pieces = [(pool, start) for pool, own in enumerate(starts) for start in own]
        pieces.sort(key=lambda piece: piece[1] / len(self._maps[piece[0]]))  # all grow alike
        touched = 0
        try:
            with suppress(MemoryError):  # there may be room again after warm-up
                while touched < len(pieces) and not self._may_pin.is_set():
                    self._touch(*pieces[touched])
                    touched += 1
            self._may_pin.wait()
            for number, piece in enumerate(pieces):
                if number >= touched:
                    self._touch(*piece)
                self._pin(*piece)
        except (MemoryError, OSError, RuntimeError) as error:
            for pool, start in pieces[len(self._pinned) : touched]:
                self._maps[pool].madvise(mmap.MADV_DONTNEED, start, PIECE_BYTES)
            size = sum(map(len, self._pinned)) / GIB
            logger.warning("The host tier stays at %.2f GiB on this rank: %s.", size, error)
        finally:
            self.growing = False

    def _touch(self, pool: int, start: int) -> None:
        _touch(self._bytes[pool], start, room=PIECE_BYTES)

    def _pin(self, pool: int, start: int) -> None:
        piece, rows = self._bytes[pool][start : start + PIECE_BYTES], self.pools[pool]
        began = time.monotonic()
        _register(piece, self._device)
        self._pinned.append(piece)
        ready = min((start + len(piece)) // rows.shape[1], len(rows))
        self.ready = (*self.ready[:pool], ready, *self.ready[pool + 1 :])
        if self._is_serving():  # the driver may have held up launches, so they get half the time
            time.sleep(time.monotonic() - began)


def pinned_bytes(nbytes: int, device: torch.device) -> Tensor:
    """Return memory that is pinned if it can be. It is only slower if not.

    Raise MemoryError if the host has no room, which other ranks may be taking meanwhile.
    """
    memory = torch.frombuffer(_reserve(nbytes), dtype=torch.uint8)
    for start in range(0, nbytes, PIECE_BYTES):
        _touch(memory, start, room=nbytes - start)
    view = memory[:nbytes]
    # CUDA keeps a thread's last error, and torch would raise it at that thread's next launch.
    with suppress(OSError), ThreadPoolExecutor(1) as aside:
        aside.submit(_register, memory, device).result()
        if device.type == "cuda":
            weakref.finalize(view, _unregister, [memory]).atexit = False
    return view


def _reserve(nbytes: int) -> mmap.mmap:
    """Map memory that costs nothing until it is touched. torch's would round up to a power of 2."""
    size = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages pin sooner. Users' contexts belong in no core dump. A fork would copy pinned pages.
    for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTDUMP, mmap.MADV_DONTFORK):
        with suppress(OSError):
            memory.madvise(advice)
    return memory


def _touch(memory: Tensor, start: int, *, room: int) -> None:
    """Make a piece real, if the host has this much room."""
    if not has_room_for(room):
        raise MemoryError("the host's memory is nearly full")
    memory.numpy()[start : start + PIECE_BYTES : mmap.PAGESIZE] = 0


def _register(piece: Tensor, device: torch.device) -> None:
    """Pin a piece, so that kernels can use its address."""
    if device.type != "cuda":
        return
    torch.cuda.set_device(device)
    runtime, address = torch.cuda.cudart(), piece.data_ptr()
    if error := int(runtime.cudaHostRegister(address, len(piece), _PORTABLE_AND_MAPPED)):
        raise OSError(f"CUDA could not pin memory (error {error})")
    seen_at, driver = ctypes.c_void_p(), ctypes.CDLL("libcuda.so.1")
    driver.cuMemHostGetDevicePointer_v2(ctypes.byref(seen_at), ctypes.c_void_p(address), 0)
    if seen_at.value != address:  # as under WSL
        _unregister([piece])
        raise OSError("the GPU cannot use the host's addresses")


def _unregister(pieces: list[Tensor]) -> None:
    for piece in pieces:
        torch.cuda.cudart().cudaHostUnregister(piece.data_ptr())
