"""The vision tower. Those of all families differ only in its config."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moesaic.core.vision_config import VisionConfig
from moesaic.kernels.patch_inputs import PatchInputs
from moesaic.layers.linear import parameter
from moesaic.layers.vision.layer import MAX_MLP_ROWS, VisionLayer, VisionLinear, VisionNorm
from moesaic.layers.vision.pooler import Pooler
from moesaic.layers.vision.sandwich import SandwichLayer


class Tap(nn.Module):
    """The projector of an inner layer's result. Unlike the last one's, it norms whole tokens."""

    def __init__(self, config: VisionConfig, hidden: int) -> None:
        super().__init__()
        merged = config.patches_per_token * config.width
        self.norm = VisionNorm(config, config.patches_per_token)
        self.mix = VisionLinear(merged, merged, bias=True)
        self.out = VisionLinear(merged, hidden, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.out(F.gelu(self.mix(self.norm(x.view(-1, self.mix.shape[1])))))
        return features


class VisionTower(nn.Module):
    """A vision transformer and its projector. Every rank holds all of it."""

    def __init__(self, config: VisionConfig, hidden: int) -> None:
        super().__init__()
        self.config, width, side = config, config.width, config.position_side
        self.patch = VisionLinear(config.frames * config.patch_bytes, width, bias=not config.gated)
        self.positions = parameter(side * side, width) if side else None
        self.axes = parameter(2, config.axis_positions, width) if config.axis_positions else None
        layer = SandwichLayer if config.sandwich else VisionLayer
        self.layers = nn.ModuleList(layer(config) for _ in range(config.depth))
        self.final_norm = None if config.sandwich else VisionNorm(config)
        self.pooler = Pooler(config.pooling, config) if config.pooling else None
        merged = width if config.pooling else config.patches_per_token * width
        deep = config.projector_layers == 2
        self.mix = VisionLinear(merged, merged, bias=True) if deep else None
        self.out = VisionLinear(merged, hidden, bias=deep)
        self.taps = nn.ModuleList(Tap(config, hidden) for _ in config.tapped_layers)

    def prepare(self, device: torch.device) -> None:
        """Zero the MLPs' padding, and make the constants."""
        for weight in self.parameters():
            weight.zero_()
        config = self.config
        self._mean, self._std = torch.tensor([config.mean, config.std], device=device)[..., None]
        half = config.width // config.heads // 2
        self._frequencies = config.rope_theta and (
            1 / config.rope_theta ** (torch.arange(0, half, 2, device=device) / half)
        )

    def forward(self, cache: Tensor, x: Tensor, inputs: PatchInputs, layers: range) -> None:
        """Run some layers on `x`, in place. After the last, write the embeddings to `cache[0]`.

        Each tapped layer writes its features to one of the further planes of `cache`.
        """
        config, angles = self.config, None
        rows = inputs.cache_rows[:: config.patches_per_token]
        if layers.start == 0:
            for parts in zip(*(each.split(MAX_MLP_ROWS) for each in (x, *inputs[:3])), strict=True):
                self._embed(*parts)
        if self._frequencies is not None:
            turns = (inputs.places[..., None] * self._frequencies).flatten(1)
            angles = turns.cos(), turns.sin()
        for layer in layers:
            windowed = layer in config.windowed_layers
            self.layers[layer](x, angles, inputs.window_spans if windowed else inputs.image_spans)
            if layer in config.tapped_layers:
                number = config.tapped_layers.index(layer)
                cache[1 + number, rows] = self.taps[number](x)
        if layers.stop == config.depth:
            x = x if self.final_norm is None else self.final_norm(x)
            tokens = x.view(-1, self.out.shape[1]) if self.pooler is None else self.pooler(x)
            tokens = tokens if self.mix is None else F.gelu(self.mix(tokens))
            cache[0, rows] = self.out(tokens)

    def _embed(self, x: Tensor, pixels: Tensor, places: Tensor, sizes: Tensor) -> None:
        values = ((pixels.view(len(x), 3, -1) - self._mean) / self._std).to(x.dtype)
        values = values.mT if self.config.channels_last else values.repeat(1, 1, self.config.frames)
        x.copy_(self.patch(values.flatten(1)))
        if self.axes is not None:
            rows, columns = places.long().unbind(1)
            x.add_(self.axes[0, columns] + self.axes[1, rows])
        if self.positions is not None:
            x.add_(self._stretched_positions(self.positions, places, sizes))

    def _stretched_positions(self, table: Tensor, places: Tensor, sizes: Tensor) -> Tensor:
        """Interpolate the learned square, so that its corners lie on the image's."""
        side = self.config.position_side
        exact = places * (side - 1) / (sizes - 1).clamp(min=1)
        low, shares = exact.long(), exact.frac()
        high = (low + 1).clamp(max=side - 1)

        def along(rows: Tensor) -> Tensor:
            left, right = (table[rows * side + each[:, 1]].float() for each in (low, high))
            return left.lerp_(right, shares[:, 1:])

        return along(low[:, 0]).lerp_(along(high[:, 0]), shares[:, :1])
