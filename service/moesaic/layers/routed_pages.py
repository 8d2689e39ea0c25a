"""Each token's routed experts. They lie in pages beside its keys, so a prefix hit has them too."""

import torch
from torch import Tensor

from moesaic.core.routed_experts import RoutedShape
from moesaic.core.step import PAGE_SIZE, Capacity
from moesaic.models.spec import ModelSpec


class RoutedPages:
    def __init__(
        self, shape: RoutedShape, spec: ModelSpec, capacity: Capacity, like: Tensor
    ) -> None:
        dtype = torch.uint8 if shape.itemsize == 1 else torch.int16
        tokens, size = capacity.cache_tokens, (shape.layers, shape.top_k)
        self.of_step = like.new_zeros((capacity.max_step_tokens, *size), dtype=dtype)
        self.by_token = like.new_zeros((tokens + 1, *size), dtype=dtype)  # padding's index is -1
        self.pages = self.by_token[:tokens].view(-1, PAGE_SIZE, *size)
        self._columns = dict(zip(spec.moe_layers, self.of_step.unbind(1), strict=False))

    def note(self, layer: int, expert_ids: Tensor, first_token: int) -> None:
        """Take a layer's choice for some of the step's tokens. An MTP head's is left out."""
        if (column := self._columns.get(layer)) is not None:
            column[first_token : first_token + len(expert_ids)].copy_(expert_ids)

    def keep(self, cache_indices: Tensor) -> None:
        """Write the step's records to their pages."""
        self.by_token.index_put_((cache_indices,), self.of_step[: len(cache_indices)])
