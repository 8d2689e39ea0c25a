"""Ends every process that this one started, however deep, and no other."""

import ctypes
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GIVE_UP_S = 60  # a process inside a stuck driver call ignores even SIGKILL


def adopt_orphans() -> None:
    """Stay the ancestor of a process whose parent dies, as HAProxy's and a compiler's can."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants() -> None:
    """Return once they are gone, so that their ports and GPU memory are free."""
    deadline = time.monotonic() + _GIVE_UP_S
    while (alive := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(alive, timeout=0.1)
