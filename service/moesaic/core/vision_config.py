"""A vision tower's shape, and how images are cut up for it."""

from dataclasses import dataclass, replace
from math import isqrt
from typing import Self


@dataclass(frozen=True, slots=True)
class Scaling:
    """Image sizing that keeps the shape, and scales only an area outside these bounds."""

    min_pixels: int
    max_pixels: int


@dataclass(frozen=True, slots=True)
class Tiling:
    """Image sizing that scales to a longest edge and cuts squares. One of the whole follows."""

    longest_edge: int
    side: int
    splits: bool


@dataclass(frozen=True, slots=True)
class Square:
    """Image sizing that stretches every image to one square."""

    side: int


@dataclass(frozen=True, slots=True)
class Budget:
    """Image sizing that keeps the shape, and scales up or down to just within so many tokens."""

    tokens: int
    trained: tuple[int, ...] = ()  # the budgets that the model knows


Sizing = Scaling | Tiling | Square | Budget


@dataclass(frozen=True, slots=True, kw_only=True)
class Pooling:
    """A token is the mean of its patches, under an RMS norm, and not their concatenation."""

    scale: float = 1.0  # of the mean
    standardized: bool = False  # it then has a learnt centre and spread
    gains: bool = False  # the norm has them


@dataclass(frozen=True, slots=True, kw_only=True)
class Frame:
    """What stands around an image's tokens, in place of the token that a chat template writes."""

    placeholder_id: int
    begin_id: int
    end_id: int
    gap: str = ""  # before the one and after the other


@dataclass(frozen=True, slots=True)
class VisionConfig:
    """A vision tower's shape, and the preprocessing of its images."""

    image_token_id: int
    patch_size: int
    merge: int  # a token stands for a square of this many patches a side
    sizing: Sizing
    resample: int  # Pillow's number for the filter
    mean: tuple[float, float, float]  # of each channel's 8-bit values
    std: tuple[float, float, float]
    depth: int
    width: int
    heads: int
    intermediate_size: int
    norm_eps: float = 1e-6
    frames: int = 1  # a patch spans this many, and a still image repeats
    gated: bool = False  # RMS norms and a gated MLP, not layer norms and GELU
    rope_theta: float | None = None
    position_side: int = 0  # of the square of learned positions
    window: int = 0  # tokens a side
    windowed_layers: frozenset[int] = frozenset()
    projector_layers: int = 2
    # The nth of these layers' results is projected too, and added after the language model's nth.
    tapped_layers: tuple[int, ...] = ()
    # Its layers are `SandwichLayer`s, and no norm follows them.
    sandwich: bool = False
    clipped: bool = False  # their products' inputs and outputs are, to learnt bounds
    channels_last: bool = False  # in what the patch embedding reads
    axis_positions: int = 0  # learned positions for columns, and as many for rows
    pooling: Pooling | None = None
    frame: Frame | None = None
    seen_whole: bool = False  # the language model lets an image's tokens see each other both ways

    @property
    def patches_per_token(self) -> int:
        return self.merge**2

    @property
    def patch_bytes(self) -> int:
        return 3 * self.patch_size**2

    @property
    def token_side(self) -> int:
        """The side of a token's square, in pixels."""
        return self.patch_size * self.merge

    @property
    def max_tokens(self) -> int:
        """The most tokens that the tower sees at once: an image's, or one of its squares'."""
        if isinstance(self.sizing, Tiling | Square):
            return (self.sizing.side // self.token_side) ** 2
        if isinstance(self.sizing, Budget):
            return self.sizing.tokens
        return max(self.sizing.max_pixels // self.token_side**2, 1)

    @property
    def sees_squares(self) -> bool:
        """Whether all that the tower sees has `max_tokens`."""
        return isinstance(self.sizing, Tiling | Square)

    def within(self, tokens: int) -> Self:
        """Scale images to at most this many tokens, or to one square. A budget may also rise."""
        if isinstance(sizing := self.sizing, Square):
            return self
        if isinstance(sizing, Budget):
            best = max((each for each in sizing.trained if each <= tokens), default=tokens)
            return replace(self, sizing=replace(sizing, tokens=best))
        if isinstance(sizing, Scaling):
            pixels = min(tokens * self.token_side**2, sizing.max_pixels)
            return replace(self, sizing=Scaling(min(sizing.min_pixels, pixels), pixels))
        squares = max(tokens // self.max_tokens - 1, 1)  # beside the one of the whole
        edge = min(isqrt(squares) * sizing.side, sizing.longest_edge)
        return replace(self, sizing=replace(sizing, longest_edge=edge))

    def layer_cost(self, layer: int, patches: int) -> float:
        """Return a layer's arithmetic, with one patch's matrix products as the unit."""
        return patches * (1 + (layer not in self.windowed_layers) * patches / (6 * self.width))
