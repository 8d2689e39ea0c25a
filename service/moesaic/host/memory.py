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
_SERVICE_BYTES = 12 * GIB  # for a rank itself, and its share of Ray and the routers
MOST_USE = 0.85  # Ray's memory monitor starts killing at 0.95
_NO_LIMIT = 2**62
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
        ("", ("max", "high"), "current", ""),
        # The second is the least of its ancestors', which a container cannot see.
        ("memory", ("limit_in_bytes", "hierarchical_memory_limit"), "usage_in_bytes", "total_"),
    ):
        # A container may have its own cgroup at the root, whatever its path says.
        path = Path(own.get(controller, "").lstrip("/"))
        for folder in (
            _ROOT / "sys/fs/cgroup" / controller / each for each in (path, *path.parents)
        ):
            numbers = _numbers_in(folder, (*limits, usage))
            files = sum(numbers.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            if (total := min(numbers.get(name, _NO_LIMIT) for name in limits)) < _NO_LIMIT:
                yield Limit(total, numbers.get(usage, 0) - files)


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(each.total for each in container_limits())])


def has_room_for(nbytes: int, *, spare: float = 0) -> bool:
    """Whether the machine and the container would stay well below their limits.

    What is small and needed may take a `spare` share more than caches, which grow to that line.
    """
    machine = psutil.virtual_memory()
    limits = [Limit(machine.total, machine.total - machine.available), *container_limits()]
    return all(used + nbytes <= (MOST_USE + spare) * total for total, used in limits)


def spare_for_each_rank(ranks: int, gpu_share: float) -> int:
    """Return what a rank may pin unasked, if all that could fit on this node's GPUs do the same.

    `ranks` of its own group are here. Other groups, and other containers, may come later.
    """
    on_a_gpu = int(1 / gpu_share)
    inside = max(len(list(_ROOT.glob("dev/nvidia[0-9]*"))) * on_a_gpu, ranks)
    limits = [each.total for each in container_limits()]
    if (stated := os.environ.get(LIMIT_VARIABLE, "")).isdecimal() and int(stated):
        limits.append(int(stated))
    # A limit reserves nothing: those of all containers may add up to more than the machine has.
    of_machine = psutil.virtual_memory().total // max(inside, _machines_gpus() * on_a_gpu)
    share = min([of_machine, *(limit // inside for limit in limits)])
    return max(min(share // 2, share - _SERVICE_BYTES), 0)


def _numbers_in(cgroup: Path, files: tuple[str, ...]) -> dict[str, int]:
    """Return its statistics, and the number in each of these files that has one."""
    numbers = {}
    with suppress(OSError):
        lines = (cgroup / "memory.stat").read_text().splitlines()
        numbers = {name: int(value) for name, value in map(str.split, lines)}
    for name in files:
        with suppress(OSError, ValueError):  # absent, or "max"
            numbers[name] = int((cgroup / f"memory.{name}").read_text())
    return numbers


def _machines_gpus() -> int:
    """Count those of other containers too."""
    return sum(
        (device / "vendor").read_text().startswith(_NVIDIA)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in _ROOT.glob("sys/bus/pci/devices/*")
        if (device / "vendor").exists() and (device / "class").exists()
    )
