"""A rank's place in a trainer's process group: NCCL on a GPU, and gloo on the CPU.

The protocol is that of vLLM's weight transfer: a sum of one float, then broadcasts.
"""

import base64
import os
import pickletools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic.core.errors import MoesaicError
from moesaic.core.updates import Trainer

_c10d: Any = dist
# Where a store holds NCCL's unique id: as torch writes it, and as vLLM's trainer pickles it.
_TORCH_KEY, _VLLM_KEY = "0", "broadcast_from/0/0"
_ID_BYTES = 128
_POLL_S = 0.01


class TrainerGroup:
    """Any error leaves it broken. Nothing waits for longer than the trainer's `timeout_s`."""

    def __init__(self, trainer: Trainer, rank: int, device: torch.device) -> None:
        self.trainer, self._device = trainer, device
        self._timeout = timedelta(seconds=trainer.timeout_s)
        self._group = _within(trainer.timeout_s, lambda: self._connect(rank))

    def receive(self, out: Tensor, sender: int) -> None:
        options = _c10d.BroadcastOptions()
        options.rootRank = sender
        self._group.broadcast([out], options).wait(self._timeout)

    def close(self) -> None:
        self._group.abort()

    def _connect(self, rank: int) -> Any:
        device, size = self._device, self.trainer.world_size
        if device.type == "cuda":
            torch.cuda.set_device(device)
            own = _c10d.HashStore()  # where torch looks for the id
            own.set(_TORCH_KEY, self._unique_id())
            # No watchdog, which would end the process if the trainer failed. And one id for all.
            # The rank's own groups have read these long ago.
            os.environ.update(TORCH_NCCL_BLOCKING_WAIT="1", TORCH_NCCL_RANKS_PER_ROOT=str(size))
            group = _c10d.ProcessGroupNCCL(own, rank, size, _c10d.ProcessGroupNCCL.Options())
        else:
            group = _c10d.ProcessGroupGloo(self._store(), rank, size, self._timeout)
        group.allreduce([torch.zeros(1, device=device)]).wait(self._timeout)
        return group

    def _store(self) -> Any:
        if self.trainer.address is None:
            raise MoesaicError("on the CPU, it needs master_address and master_port")
        return _c10d.TCPStore(*self.trainer.address, self.trainer.world_size, timeout=self._timeout)

    def _unique_id(self) -> bytes:
        if self.trainer.unique_id is not None:
            return base64.b64decode(self.trainer.unique_id)
        return published_id(self._store(), self.trainer.timeout_s)


def published_id(store: Any, timeout_s: float) -> bytes:
    """Wait for NCCL's unique id. A pickle is only scanned, since loading it could run code."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        if store.check([_TORCH_KEY]):
            return bytes(store.get(_TORCH_KEY))
        if store.check([_VLLM_KEY]):
            for _, value, _ in pickletools.genops(store.get(_VLLM_KEY)):
                if isinstance(value, bytes) and len(value) == _ID_BYTES:
                    return value
            break
        time.sleep(_POLL_S)
    raise MoesaicError("its store holds no unique id of NCCL's")


def _within(seconds: float, work: Callable[[], Any]) -> Any:
    """Give up on a call that has no limit of its own, as NCCL's set-up has none."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="trainer", daemon=True).start()
    try:
        return outcome.result(seconds)
    except TimeoutError:
        raise MoesaicError(f"it did not join within {seconds:g} s") from None
