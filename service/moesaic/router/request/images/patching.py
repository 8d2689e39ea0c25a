"""Scales an image as the model's processor does, and cuts it into patches."""

import math
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from PIL import Image as Pillow

from moesaic.core.sequence import Image
from moesaic.core.vision_config import Budget, Scaling, Square, Tiling, VisionConfig
from moesaic.router.request.images.decoding import BadImageError

MAX_ASPECT = 200
Size = tuple[int, int]  # width and height


class Picture(NamedTuple):
    """A client's image as patches, in one part or several, with no place in a prompt yet."""

    parts: tuple[Image, ...]
    grid: Size = (0, 0)  # of the squares that come before the one of the whole


def count_tokens(size: Size, config: VisionConfig, bounds: Scaling | None = None) -> int:
    """The tokens of an image of this size. `bounds` are a request's, within the model's."""
    if not isinstance(sizing := bounds or config.sizing, Tiling):
        return math.prod(_whole_size(size, sizing, config)) // config.token_side**2
    return (math.prod(_grid(_to_longest_edge(size, sizing), sizing)) + 1) * config.max_tokens


def cut_up(rgb: Pillow.Image, config: VisionConfig, bounds: Scaling | None = None) -> Picture:
    def resized(image: Pillow.Image, size: Size) -> Pillow.Image:
        return image.resize(size, config.resample)

    if not isinstance(sizing := bounds or config.sizing, Tiling):
        whole = resized(rgb, _whole_size(rgb.size, sizing, config))
        return Picture((_patches(whole, config),))
    # Each of these rounds the pixels, so they cannot be joined without changing the result.
    whole, side = resized(rgb, _to_longest_edge(rgb.size, sizing)), sizing.side
    across, down = grid = _grid(whole.size, sizing)
    if across:
        whole = resized(whole, (across * side, down * side))
    corners = [(x * side, y * side) for y in range(down) for x in range(across)]
    squares = [whole.crop((x, y, x + side, y + side)) for x, y in corners]
    squares.append(resized(whole, (side, side)))
    return Picture(tuple(_patches(square, config) for square in squares), grid)


def _whole_size(size: Size, sizing: Scaling | Square | Budget, config: VisionConfig) -> Size:
    if isinstance(sizing, Square):
        return sizing.side, sizing.side
    if isinstance(sizing, Budget):
        return _filling(size, sizing.tokens, config.token_side)
    return _scaled(size, sizing, config)


def _filling(size: Size, tokens: int, unit: int) -> Size:
    """The size of the same shape that just fits these tokens, or one row or column of them."""
    growth = math.sqrt(tokens * unit**2 / math.prod(size))
    across, down = (math.floor(side * growth / unit) for side in size)
    if not across or not down:
        across, down = _oriented(size, min(max(size) // min(size), tokens), 1)
    return across * unit, down * unit


def _scaled(size: Size, bounds: Scaling, config: VisionConfig) -> Size:
    if max(size) > MAX_ASPECT * min(size):
        raise BadImageError(
            f"has {size[0]} by {size[1]} pixels; this model needs a side to be at most "
            f"{MAX_ASPECT} times the other"
        )
    unit = config.token_side
    area, sides = math.prod(size), [round(side / unit) for side in size]
    if math.prod(sides) * unit**2 > bounds.max_pixels:
        shrink = math.sqrt(area / bounds.max_pixels)
        sides = [max(math.floor(side / shrink / unit), 1) for side in size]
    elif math.prod(sides) * unit**2 < bounds.min_pixels:
        growth = math.sqrt(bounds.min_pixels / area)
        sides = [math.ceil(side * growth / unit) for side in size]
    sides = [max(side, 1) for side in sides]
    # Rounding up can pass a tight upper bound, which the memory plan relies on.
    while math.prod(sides) > config.max_tokens:
        sides[sides.index(max(sides))] -= 1
    return sides[0] * unit, sides[1] * unit


def _to_longest_edge(size: Size, tiling: Tiling) -> Size:
    short = _short_side(size, tiling.longest_edge)
    return _oriented(size, tiling.longest_edge, max(short + short % 2, 1))


def _grid(size: Size, tiling: Tiling) -> Size:
    """The squares across and down, or (0, 0) if one square is enough."""
    long = math.ceil(max(size) / tiling.side)
    if long == 1 or not tiling.splits:
        return 0, 0
    short = math.ceil(_short_side(size, long * tiling.side) / tiling.side)
    return _oriented(size, long, max(short, 1))


def _short_side(size: Size, long: int) -> int:
    """The short side for this long one, rounded down exactly as the processor does."""
    aspect = size[0] / size[1]
    return int(long / aspect if aspect >= 1 else long * aspect)


def _oriented(like: Size, long: int, short: int) -> Size:
    return (long, short) if like[0] >= like[1] else (short, long)


def _patches(rgb: Pillow.Image, config: VisionConfig) -> Image:
    """Cut an image into patches. Values travel as one byte each, and the rank normalises them."""
    side, inner = config.token_side, (config.merge, config.patch_size)
    rows, columns = rgb.height // side, rgb.width // side
    pixels = np.asarray(rgb)[: rows * side, : columns * side]
    patches = pixels.reshape(rows, *inner, columns, *inner, 3).transpose(0, 3, 1, 4, 6, 2, 5)
    data = patches.tobytes()
    # A cryptographic hash, because a collision would show one user another's image.
    digest = blake2b(data, digest_size=16, salt=f"{rows}x{columns}".encode()).digest()
    return Image(0, rows, columns, digest, data)
