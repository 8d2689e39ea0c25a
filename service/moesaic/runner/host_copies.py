"""Copies between the host and the device, without making either wait."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class HostCopies:
    """Queues the copies at once, so later work may overwrite the tensors."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self.done = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[Tensor]:
        if self.done is not None:
            self.done.synchronize()
        return self._copies


def upload(target: Tensor, values: NDArray[np.generic]) -> None:
    source = torch.from_numpy(values)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
