"""Reads pages from another shard's host tier into this rank's, through NIXL.

Pages land in a buffer first. There they are cut for this rank's heads, and a read that was given up
can do no harm by ending late.
"""

import logging
import mmap
import os
import secrets
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from ipaddress import ip_address
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moesaic.core.errors import StartupError
from moesaic.core.loans import Loan, RankMemory
from moesaic.models.spec import Part
from moesaic.runner.host_memory import HostMemory
from moesaic.runner.page_layout import Gather, Piece, gather

logger = logging.getLogger(__name__)

BUFFER_BYTES = 32 * 2**20
READ_TIMEOUT_S = 10.0  # for one buffer
_MOST_PEERS = 4096  # groups come and go, and nothing says when one has gone
_POLL_S = 0.0005
_IDLE_WAKE_US = 100_000  # NIXL's thread also wakes for any work


class Transport:
    """A rank's end of transfers. Its reads run in order, on a thread of their own."""

    def __init__(
        self, memory: HostMemory, pieces: Sequence[Sequence[Piece]], part: Part, host: str
    ) -> None:
        """`memory` must have stopped growing. `host` is where other ranks reach this one."""
        self._agent = agent = _start_agent(host)
        self._pools = [p[:n].numpy() for p, n in zip(memory.pools, memory.ready, strict=True)]
        if not all(map(len, self._pools)):
            raise StartupError("Prefill groups need a host tier, and it could get no memory.")
        try:
            agent.register_memory([_region(pool) for pool in self._pools], "DRAM")
        except Exception as error:
            raise StartupError(
                f"NIXL could not register the host tier ({error}). "
                "RDMA locks it: raise `ulimit -l`, or lower --kv-offloading-size."
            ) from error
        self.memory = RankMemory(agent.get_agent_metadata(), [p.ctypes.data for p in self._pools])
        self._gather = cache(lambda pool, their_tp: gather(pieces[pool], part, their_tp))
        self._peers: dict[bytes, bytes] = {}  # NIXL's names, by metadata
        self._failure: tuple[Sequence[RankMemory], float] = (), 0.0  # the last: whose, and when
        self._abandoned: list[mmap.mmap] = []  # empty, and mapped so that nothing else gets there
        self._make_buffer(BUFFER_BYTES)
        self._reader = ThreadPoolExecutor(1, "transfers")
        self._running: deque[Future[bool]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def start(self, loan: Loan, places: Sequence[Sequence[int]]) -> None:
        """Begin to read a loan into these places of each pool."""
        self._running.append(self._reader.submit(self._read_loan, loan, places, time.monotonic()))

    def outcomes(self) -> list[bool]:
        """Return whether each read that has ended since the last call succeeded."""
        ended = []
        while self._running and self._running[0].done():
            ended.append(self._running.popleft().result())
        return ended

    def _read_loan(self, loan: Loan, places: Sequence[Sequence[int]], asked_at: float) -> bool:
        lender, failed_at = self._failure
        if loan.ranks == lender and asked_at < failed_at:  # each would hold up all later reads
            return False
        if len(self._peers) > _MOST_PEERS:
            self._disconnect(list(self._peers))
        try:
            for pool, (theirs, ours) in enumerate(zip(loan.places, places, strict=True)):
                plan = self._gather(pool, len(loan.ranks))
                if (row_bytes := len(plan.ranks) * plan.page_bytes) > len(self._buffer) and ours:
                    self._replace_buffer(row_bytes)
                most = max(len(self._buffer) // row_bytes, 1)
                for at in range(0, len(ours), most):
                    rows = self._read_rows(loan, pool, plan, theirs[at : at + most])
                    if plan.units is not None:
                        rows = rows.reshape(len(rows), -1, plan.unit).take(plan.units, axis=1)
                    self._pools[pool][list(ours[at : at + most])] = rows.reshape(len(rows), -1)
        except Exception as error:  # NIXL's have no common base
            logger.warning("Reading pages from another group failed: %r", error)
            self._failure = loan.ranks, time.monotonic()
            self._disconnect([rank.agent for rank in loan.ranks])
            self._replace_buffer(len(self._buffer))
            return False
        return True

    def _read_rows(
        self, loan: Loan, pool: int, plan: Gather, places: Sequence[int]
    ) -> NDArray[np.uint8]:
        """Return a row for each place, which has the pages of the plan's ranks side by side."""
        agent, size, handles = self._agent, plan.page_bytes, []
        rows = self._buffer[: len(places) * len(plan.ranks) * size].reshape(len(places), -1)
        starts = rows.ctypes.data + rows.shape[1] * np.arange(len(places))
        for column, rank in enumerate(loan.ranks[n] for n in plan.ranks):
            if rank.agent not in self._peers:
                self._peers[rank.agent] = agent.add_remote_agent(rank.agent)
            ours = self._ranges(starts + column * size, size)
            theirs = self._ranges(rank.addresses[pool] + np.array(places) * size, size)
            handles.append(agent.initialize_xfer("READ", ours, theirs, self._peers[rank.agent]))
        try:
            states = list(map(agent.transfer, handles))
            deadline = time.monotonic() + READ_TIMEOUT_S
            for handle, state in zip(handles, states, strict=True):
                while state == "PROC" and time.monotonic() < deadline:
                    time.sleep(_POLL_S)
                    state = agent.check_xfer_state(handle)
                if state != "DONE":
                    raise OSError("a read timed out" if state == "PROC" else "a read failed")
        finally:
            for handle in handles:
                handle.release()
        return rows

    def _disconnect(self, agents: list[bytes]) -> None:
        for agent in self._peers.keys() & agents:
            with suppress(Exception):  # NIXL has dropped one whose link broke
                self._agent.remove_remote_agent(self._peers.pop(agent))

    def _ranges(self, starts: NDArray[np.int64], size: int) -> Any:
        table = np.zeros((len(starts), 3), np.uint64)
        table[:, 0], table[:, 1] = starts, size
        return self._agent.get_xfer_descs(table, "DRAM")

    def _make_buffer(self, nbytes: int) -> None:
        self._map = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._buffer = np.frombuffer(self._map, np.uint8)
        self._registered = self._agent.register_memory([_region(self._buffer)], "DRAM")

    def _replace_buffer(self, nbytes: int) -> None:
        self._agent.deregister_memory(self._registered)
        self._map.madvise(mmap.MADV_DONTNEED)
        self._abandoned.append(self._map)
        self._make_buffer(nbytes)


def _region(array: NDArray[np.uint8]) -> tuple[int, int, int, str]:
    return array.ctypes.data, array.nbytes, 0, ""


def require_nixl() -> None:
    if find_spec("nixl") is None:
        raise StartupError("Prefill groups need NIXL, on Linux: pip install nixl.")


def _start_agent(host: str) -> Any:
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    # Whoever reaches UCX's TCP port can use this process's memory, so one machine opens none.
    if not host or ip_address(host).is_loopback:
        os.environ.setdefault("UCX_TLS", "^tcp")
    os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")  # or NIXL could not use shared memory
    import nixl

    config = nixl.nixl_agent_config(prog_thread_delay_us=_IDLE_WAKE_US)
    return nixl.nixl_agent(secrets.token_hex(8), config)
