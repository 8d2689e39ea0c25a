"""Joins each token's patches by their mean."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moesaic.core.vision_config import Pooling, VisionConfig
from moesaic.layers.linear import parameter


class Pooler(nn.Module):
    """It works in float32, since the scaled means can pass the range of float16."""

    def __init__(self, pooling: Pooling, config: VisionConfig) -> None:
        super().__init__()
        self._scale, self._config = pooling.scale, config

        def vector(wanted: bool) -> nn.Parameter | None:
            return parameter(config.width, float32=True) if wanted else None

        self.centre, self.spread = vector(pooling.standardized), vector(pooling.standardized)
        self.gains = vector(pooling.gains)

    def forward(self, x: Tensor) -> Tensor:
        each, width = self._config.patches_per_token, self._config.width
        tokens = x.view(-1, each, width).mean(1, dtype=torch.float32) * self._scale
        if self.centre is not None and self.spread is not None:
            tokens = (tokens - self.centre) * self.spread
        return F.rms_norm(tokens, (width,), self.gains, self._config.norm_eps).to(x.dtype)
