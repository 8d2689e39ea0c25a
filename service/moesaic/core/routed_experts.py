"""The record of which experts each token was routed to, which a trainer can replay."""

import io
from typing import NamedTuple

import numpy as np


class RoutedShape(NamedTuple):
    """A token's record. The layers are the model's own that have experts, in order."""

    layers: int
    top_k: int
    itemsize: int

    @property
    def nbytes(self) -> int:
        return self.layers * self.top_k * self.itemsize

    def as_npy(self, records: bytes) -> bytes:
        """Return tokens' records as a NumPy file."""
        ids, file = np.frombuffer(records, f"<u{self.itemsize}"), io.BytesIO()
        np.save(file, ids.reshape(-1, self.layers, self.top_k))
        return file.getvalue()
