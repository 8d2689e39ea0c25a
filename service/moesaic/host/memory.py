"""The host's memory, within the limits of this process's container."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

GIB = 2**30
# For a limit that no cgroup states, such as a pod's request.
LIMIT_VARIABLE = "MOESAIC_MEMORY_BYTES"
_ROOT = Path("/")
_SERVICE_BYTES = 12 * GIB  # for each GPU: its rank, and a share of Ray and the routers
MOST_USE = 0.85  # Ray's memory monitor starts killing at 0.95
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class Limit(NamedTuple):
    total: int
    used: int  # without the page cache, which gives way


def container_limits() -> Iterator[Limit]:
    """Yield the limit of each cgroup, v2 or v1, that has this process in it."""
    own = {}
    with suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            own[controllers] = place
    for controller, limits, usage, prefix in (
        ("", ("memory.max", "memory.high"), "memory.current", ""),
        ("memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
    ):
        # A container may have its own cgroup at the root, whatever its path says.
        path = Path(own.get(controller, "").lstrip("/"))
        for folder in (
            _ROOT / "sys/fs/cgroup" / controller / each for each in (path, *path.parents)
        ):
            for name in limits:
                with suppress(OSError, ValueError):  # absent, or "max"
                    if (total := int((folder / name).read_text())) < 2**62:
                        yield Limit(total, _used(folder, usage, prefix))


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(each.total for each in container_limits())])


def has_room_for(nbytes: int) -> bool:
    """Whether the machine and the container would stay well below their limits."""
    machine = psutil.virtual_memory()
    limits = [Limit(machine.total, machine.total - machine.available), *container_limits()]
    return all(used + nbytes <= MOST_USE * total for total, used in limits)


def spare_for_each_gpu(ranks: int) -> int:
    """Return what a rank may pin unasked, if a rank on every other GPU does the same.

    `ranks` of its own group are on this node. Other groups, and other containers, may come later.
    """
    gpus = max(len(list(_ROOT.glob("dev/nvidia[0-9]*"))), ranks)
    limits = [each.total for each in container_limits()]
    if (stated := os.environ.get(LIMIT_VARIABLE, "")).isdecimal() and int(stated):
        limits.append(int(stated))
    machine = psutil.virtual_memory().total
    share = min(*limits, machine) // gpus if limits else machine // max(gpus, _machines_gpus())
    return max(min(share // 2, share - _SERVICE_BYTES), 0)


def _used(folder: Path, usage: str, prefix: str) -> int:
    used = 0
    with suppress(OSError):
        used = int((folder / usage).read_text())
        stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        used -= sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return used


def _machines_gpus() -> int:
    """Count those of other containers too."""
    return sum(
        (device / "vendor").read_text().startswith(_NVIDIA)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in _ROOT.glob("sys/bus/pci/devices/*")
        if (device / "vendor").exists() and (device / "class").exists()
    )
