"""Runs many requests, a bounded number at a time, in an order that suits the prefix cache."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from zlib import crc32

_LEAST_BLOCK = 64  # bytes. A later block is an eighth of all before it.
_BYTES_A_SEQUENCE = 2**16

Job = Callable[[], Awaitable[None]]
Start = Callable[[Job, int], Awaitable[None]]  # takes a job and its weight


def prefix_key(prompt: bytes) -> bytes:
    """Return a short key. Sorted by it, prompts that begin alike are neighbours."""
    view, sums, start = memoryview(prompt), [], 0
    while (end := start + max(_LEAST_BLOCK, start // 8)) <= len(prompt):
        sums.append(crc32(view[start:end]).to_bytes(4))
        start = end
    return b"".join(sums)


def weight_of(sequences: int, size: int) -> int:
    """A request of many bytes counts as several sequences, which bounds the memory."""
    return max(1, sequences, size // _BYTES_A_SEQUENCE)


@asynccontextmanager
async def open_window(room: int) -> AsyncIterator[Start]:
    """Yield a function that starts a job once there is room. The first error ends all jobs."""
    held, freed = 0, asyncio.Event()

    async def run(job: Job, weight: int) -> None:
        nonlocal held
        await job()
        held -= weight
        freed.set()

    async def start(job: Job, weight: int) -> None:
        nonlocal held
        while held >= room:
            freed.clear()
            await freed.wait()
        held += weight
        tasks.create_task(run(job, weight))

    try:
        async with asyncio.TaskGroup() as tasks:
            yield start
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
