"""What follows the pooling: a classifier's head, or an embedding model's dense layers."""

import torch
from torch import Tensor, nn

from moesaic.layers.linear import parameter
from moesaic.models.spec import ModelSpec
from moesaic.models.spec.pooling import PoolingSpec


class PoolingHead(nn.Module):
    """Every rank holds all of it, in float32. It sees one vector an input, so it costs little."""

    def __init__(self, own: PoolingSpec, model: ModelSpec) -> None:
        super().__init__()
        self.spec, self._cap, self._scale = own, model.logit_cap, model.logit_scale
        self.score = parameter(own.labels, model.hidden_size, float32=True) if own.labels else None
        # Weights and biases. They are no parameters, since the checkpoint does not hold them.
        self.dense: list[tuple[Tensor, Tensor | None]] = []
        self._activations = [getattr(nn, layer.activation)() for layer in own.dense]

    def forward(self, x: Tensor) -> Tensor:
        for (weight, bias), activation in zip(self.dense, self._activations, strict=True):
            x = activation(nn.functional.linear(x, weight, bias))
        if self.score is None:
            return x
        x = x @ self.score.T
        if self.spec.label_tokens:
            x = self._scale * (self._cap * torch.tanh(x / self._cap) if self._cap else x)
        return x.diff() if self.spec.contrasts else x
