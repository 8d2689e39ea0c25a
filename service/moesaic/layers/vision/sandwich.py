"""A tower's layer with norms around each sublayer and on each head, GeGLU, and no bias."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moesaic.core.vision_config import VisionConfig
from moesaic.kernels import ops
from moesaic.layers.linear import parameter
from moesaic.layers.vision.layer import MAX_MLP_ROWS, VisionLinear, VisionNorm, padded_inner
from moesaic.models.spec import GEGLU


class SandwichLayer(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config, width, inner = config, config.width, padded_inner(config)
        self.attention_norm = VisionNorm(config)
        self.qkv, self.out = VisionLinear(width, 3 * width), VisionLinear(width, width)
        self.head_norms = parameter(2, width // config.heads)  # the queries', then the keys'
        self.after_attention, self.mlp_norm = parameter(width), parameter(width)
        self.up, self.down = VisionLinear(width, 2 * inner), VisionLinear(inner, width)
        self.after_mlp = parameter(width)
        # For q, k, v, out, gate, up and down: the input's least and most, then the output's.
        self.bounds = parameter(7, 4) if config.clipped else None

    def forward(self, x: Tensor, angles: tuple[Tensor, Tensor], spans: Tensor) -> None:
        """Update `x` in place. `angles` has each patch's cosines and sines."""
        eps, normed = self.config.norm_eps, self.attention_norm(x)
        update = self._product(self.out, self._attend(normed, angles, spans), 3, 4)
        after, before = (self.after_attention,), (self.mlp_norm,)
        ops.add_normed(normed, x, x, (update,), after, 1.0, None, before, eps)
        for part, inputs in zip(x.split(MAX_MLP_ROWS), normed.split(MAX_MLP_ROWS), strict=True):
            inner = x.new_empty((len(part), self.down.shape[1]))
            ops.activate(inner, self._product(self.up, inputs, 4, 6), GEGLU)
            update = self._product(self.down, inner, 6, 7)
            ops.add_normed(part, part, part, (update,), (self.after_mlp,), 1.0, None, (), eps)

    def _product(self, linear: VisionLinear, x: Tensor, first: int, end: int) -> Tensor:
        """`linear` fuses the projections whose `bounds` are these."""
        if self.bounds is None:
            return linear.forward(x)
        parts = zip(linear.weight.chunk(end - first), self.bounds[first:end], strict=True)
        return torch.cat(
            [F.linear(x.clamp(*bounds[:2]), part).clamp_(*bounds[2:]) for part, bounds in parts], 1
        )

    def _attend(self, x: Tensor, angles: tuple[Tensor, Tensor], spans: Tensor) -> Tensor:
        qkv = self._product(self.qkv, x, 0, 3).view(len(x), 3, self.config.heads, -1)
        ops.norm_and_rotate_patches(qkv, self.head_norms, *angles, self.config.norm_eps)
        mixed = torch.empty_like(x)
        ops.span_attention(mixed.view(len(x), self.config.heads, -1), qkv, spans, 1.0)
        return mixed
