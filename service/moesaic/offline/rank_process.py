"""A rank as a plain child process: `python -m ... PIPE`. It ends when its parent does.

It gets one `Order`. It then sends log records, heartbeats, and one `Ready` or an error.
"""

import asyncio
import logging
import math
import os
import shutil
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, cast

from moesaic.cluster.rank_host import RankHost, share_cores
from moesaic.cluster.timing import HEARTBEAT_PERIOD_S
from moesaic.core.errors import StartupError
from moesaic.offline.messages import Order, Ready


class _Outbox(NamedTuple):
    """The pipe, as a queue that any thread may write to."""

    pipe: Connection
    lock: threading.Lock

    def put_nowait(self, message: object) -> None:
        with self.lock, suppress(OSError):  # the parent has gone
            self.pipe.send(message)


async def _serve(order: Order, outbox: _Outbox) -> None:
    store = None if order.store_fd is None else socket.socket(fileno=order.store_fd)
    host = RankHost(order.settings, store)
    try:
        device = _choose_device(order)
        outbox.put_nowait(Ready(await host.serve(order.rank_info, order.shard_secret), device))
    except StartupError as error:
        outbox.put_nowait(error)
    except Exception:  # not every exception can be pickled
        outbox.put_nowait(RuntimeError(f"Rank {order.rank_info.rank}: {traceback.format_exc()}"))
    while True:
        await asyncio.sleep(HEARTBEAT_PERIOD_S)
        outbox.put_nowait(await host.heartbeat())


def _choose_device(order: Order) -> str:
    settings = order.settings
    may_have_gpus = settings.device != "cpu" and bool(shutil.which("nvidia-smi"))
    share_cores(_container_cpus(), order.rank_info.ranks_on_node, on_gpu=may_have_gpus)
    import torch

    if settings.device == "cpu" or not torch.cuda.is_available():
        return "cpu"
    if (found := torch.cuda.device_count()) < (needed := settings.groups * settings.layout.size):
        raise StartupError(
            f"These settings need {needed} GPUs, and this machine shows {found}. "
            "Check CUDA_VISIBLE_DEVICES, or choose a smaller layout or fewer groups."
        )
    return "cuda"


def _container_cpus() -> float:
    with suppress(OSError, ValueError):  # absent, or "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    return math.inf


def _end_with(parent: int, pipe: Connection) -> None:
    """Watch the process too: a fork of the parent would keep the pipe open."""
    while os.getppid() == parent and not pipe.poll(HEARTBEAT_PERIOD_S):
        pass
    os.killpg(0, signal.SIGKILL)  # with any compilers that it has started


def main(pipe: Connection) -> None:
    order: Order = pipe.recv()
    threading.Thread(target=_end_with, args=(order.parent, pipe), daemon=True).start()
    outbox, logger = _Outbox(pipe, threading.Lock()), logging.getLogger("moesaic")
    logger.addHandler(QueueHandler(cast(Any, outbox)))
    logger.setLevel(order.settings.log_level.upper())
    logger.propagate = False
    asyncio.run(_serve(order, outbox))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
