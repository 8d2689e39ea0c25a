"""Times agree() and the plan's broadcast, between real processes on loopback.

A step's cost runs from the moment when the last leader has its plan to the moment when the last
rank could launch. Ranks sleep between steps, as they would while a GPU works.
"""

import multiprocessing
import os
import time
from multiprocessing.queues import Queue
from socket import socket

import numpy as np

from moesaic.core.layout import Layout
from moesaic.core.rank_info import RankInfo
from moesaic.core.step import Capacity, DecodeRow, PageGrant, PageGroup, StepPlan
from moesaic.graphs.buckets import Buckets
from moesaic.parallel.agree import agree, announce, await_step
from moesaic.parallel.links import connect, listen

STEPS, PERIOD_S, ROWS = 1000, 0.005, 256
PLAN = StepPlan(
    decodes=tuple(map(DecodeRow, range(ROWS))),
    grants=tuple(PageGrant(slot, 64, (1000 + slot,)) for slot in range(ROWS // 16)),
)


def run_rank(
    rank: int, layout: Layout, listeners: list[socket], first_tick: float, results: Queue
) -> None:
    leader, buckets = (
        rank - rank % layout.tp,
        Buckets.covering(Capacity(ROWS, 2048, 2048, (PageGroup(1),))),
    )
    addresses = [listener.getsockname() for listener in listeners]
    shard, leaders = range(leader, leader + layout.tp), range(0, layout.size, layout.tp)
    links = connect(RankInfo(rank), listeners[rank], addresses, shard, leaders)
    times = []
    for step in range(STEPS):
        began = 0
        if links.leader:
            await_step(links.leader.receive)
        else:
            time.sleep(max(first_tick + step * PERIOD_S - time.monotonic(), 0))
            began = time.monotonic()
            announce(PLAN, agree(PLAN, buckets, links.peers), links.followers)
        times.append((began, time.monotonic()))
    results.put(times)


def main() -> None:
    context = multiprocessing.get_context("fork")
    print(f"{len(os.sched_getaffinity(0))} cores, {ROWS} decodes a shard")
    for layout in (Layout(8, 1), Layout(4, 2), Layout(2, 4), Layout(1, 8)):
        listeners, results = [listen("127.0.0.1") for _ in range(layout.size)], context.Queue()
        shared = (layout, listeners, time.monotonic() + 1, results)
        for rank in range(layout.size):
            context.Process(target=run_rank, args=(rank, *shared), daemon=True).start()
        began, ended = np.max([results.get(timeout=120) for _ in listeners], axis=0).T
        median, p99 = np.percentile(1e6 * (ended - began), (50, 99))
        print(f"{layout!s:8} median {median:4.0f} µs, p99 {p99:4.0f} µs")


if __name__ == "__main__":
    main()
