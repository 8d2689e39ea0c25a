"""Tunes the C allocator, for processes that hold many images."""

import ctypes
from contextlib import suppress

_M_MMAP_THRESHOLD = -3


def return_large_blocks_when_freed() -> None:
    """glibc would come to put them on the threads' heaps, which fragment and seldom shrink."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 512 * 2**10)
