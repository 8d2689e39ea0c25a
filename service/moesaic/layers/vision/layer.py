"""The layers of a vision tower."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moesaic.core.vision_config import VisionConfig
from moesaic.kernels import ops
from moesaic.layers.linear import Linear, parameter
from moesaic.models.spec import SWIGLU

_ALIGNMENT = 16  # cuBLAS is several times slower at a width such as Qwen2.5-VL's 3,420
MAX_MLP_ROWS = 8192  # at once, to bound a large image's scratch


def padded_inner(config: VisionConfig) -> int:
    return -(-config.intermediate_size // _ALIGNMENT) * _ALIGNMENT


class VisionLinear(Linear):
    """A linear layer that always uses cuBLAS, since warm-up builds no few-row kernel for it."""

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        product = F.linear(x, self.weight, self.bias)
        return product if out is None else out.copy_(product)


class VisionNorm(nn.Module):
    def __init__(self, config: VisionConfig, patches: int = 1) -> None:
        """It norms so many patches as one vector."""
        super().__init__()
        self.eps = config.norm_eps
        self.weight = parameter(patches * config.width)
        self.bias = None if config.gated else parameter(patches * config.width)

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is not None:
            return F.layer_norm(x, x.shape[1:], self.weight, self.bias, self.eps)
        out = torch.empty_like(x)
        ops.rms_norm(out, x, self.weight, self.eps)
        return out


class VisionLayer(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config, width, inner = config, config.width, padded_inner(config)
        self.attention_norm, self.mlp_norm = VisionNorm(config), VisionNorm(config)
        self.qkv = VisionLinear(width, 3 * width, bias=True)
        self.out = VisionLinear(width, width, bias=True)
        self.up = VisionLinear(width, (1 + config.gated) * inner, bias=True)
        self.down = VisionLinear(inner, width, bias=True)

    def forward(self, x: Tensor, angles: tuple[Tensor, Tensor] | None, spans: Tensor) -> None:
        """Update `x` in place. `angles` has each patch's cosines and sines."""
        x.add_(self.out(self._attend(x, angles, spans)))
        for part in x.split(MAX_MLP_ROWS):
            part.add_(self.down(self._activate(self.up(self.mlp_norm(part)))))

    def _attend(self, x: Tensor, angles: tuple[Tensor, Tensor] | None, spans: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).view(len(x), 3, self.config.heads, -1)
        if angles is not None:
            ops.rotate_patches(qkv, *angles)
        mixed = torch.empty_like(x)
        ops.span_attention(mixed.view(len(x), self.config.heads, -1), qkv, spans)
        return mixed

    def _activate(self, x: Tensor) -> Tensor:
        if not self.config.gated:
            return F.gelu(x, approximate="tanh")
        gated = x.new_empty((len(x), x.shape[1] // 2))
        ops.activate(gated, x, SWIGLU)
        return gated
