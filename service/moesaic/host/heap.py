"""Tunes the C allocator and Python's garbage collector, for processes that serve."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_MMAP_THRESHOLD = -3
_STEP_OBJECTS = 50_000  # more than the steps in flight hold, at the most sequences


def return_large_blocks_when_freed() -> None:
    """Have glibc map large blocks apart, since its threads' heaps fragment and seldom shrink."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 512 * 2**10)


def return_freed_memory() -> None:
    """Give freed memory back to the system. glibc keeps what lies beneath a block in use."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def collections_paused() -> Iterator[None]:
    """For work that makes many objects and no cycles. Each collection would walk them all again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def keep_collections_out_of_steps() -> None:
    """Make garbage collections rare, since a full one walks every sequence's tokens."""
    gc.freeze()  # or they would walk all of torch too
    gc.set_threshold(_STEP_OBJECTS)
