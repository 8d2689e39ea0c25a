"""A checkpoint's table of indices, such as each token id's experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.errors import StartupError
from moesaic.core.quantization import PLAIN, Scheme
from moesaic.quant.interface import Index, Shape


class StoredIndices(NamedTuple):
    files: Checkpoint
    name: str
    shape: Shape
    limit: int

    @property
    def scheme(self) -> Scheme:
        return PLAIN

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    def check(self) -> None:
        """Kernels follow these unchecked, so one that is out of range must not load."""
        self.files.require(self.name, self.shape, ("I64", "I32"))
        values = self.files.read(self.name, ())
        if len(outside := values[(values < 0) | (values >= self.limit)]):
            raise StartupError(
                f"The tensor {self.files.stored_names[self.name]} holds the index "
                f"{int(outside[0])}, but config.json implies 0 to {self.limit - 1}."
            )

    def read(self, index: Index, device: torch.device) -> Tensor:
        return self.files.read(self.name, index)
