"""Lays images out as the vision tower reads them, and places their tokens for rotary embedding."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moesaic.core.sequence import Image
from moesaic.core.step import PAGE_SIZE
from moesaic.core.vision_config import VisionConfig


def cache_rows(pages: Sequence[int], tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.array(pages, np.int64)[tokens // PAGE_SIZE] * PAGE_SIZE + tokens % PAGE_SIZE


def lay_out(
    out: dict[str, NDArray[np.generic]],
    first: int,
    image: Image,
    pages: Sequence[int],
    config: VisionConfig,
) -> None:
    """Write an image to the fields of `PatchInputs`, from patch `first` on."""
    merge, each = config.merge, config.patches_per_token
    own = slice(first, first + image.tokens * each)
    side = config.window or max(image.rows, image.columns)
    rows, columns = np.divmod(np.arange(image.tokens), image.columns)
    windows = rows // side * -(-image.columns // side) + columns // side
    order = np.argsort(windows, kind="stable")
    sizes = np.bincount(windows) * each
    ends = first + sizes.cumsum()

    pixels = np.frombuffer(image.patches, np.uint8).reshape(image.tokens, -1)
    np.take(pixels, order, 0, out["pixels"][own].reshape(pixels.shape), "clip")  # with no copy
    corners = np.stack([rows, columns], 1)[order, None] * merge
    out["places"][own] = (corners + np.stack(np.divmod(np.arange(each), merge), 1)).reshape(-1, 2)
    out["sizes"][own] = image.rows * merge, image.columns * merge
    out["image_spans"][own] = own.start, own.stop
    out["window_spans"][own] = np.stack([ends - sizes, ends], 1).repeat(sizes, 0)
    out["cache_rows"][own] = cache_rows(pages, order).repeat(each)


def position_shift(images: Sequence[Image]) -> int:
    """How far the text after these is ahead of its index. An image spans only its longer side."""
    return sum(max(image.rows, image.columns) - image.tokens for image in images)


def positions(images: Sequence[Image], start: int, end: int) -> NDArray[np.int64]:
    """Return the time, height and width of a sequence's tokens from `start` to `end`."""
    shift = position_shift([image for image in images if image.end <= start])
    out = np.tile(np.arange(start, end) + shift, (3, 1))
    for image in (each for each in images if start < each.end and each.start < end):
        tokens = np.arange(max(image.start, start), min(image.end, end))
        offsets = np.stack([0 * tokens, *np.divmod(tokens - image.start, image.columns)])
        out[:, tokens - start] = image.start + shift + offsets
        out[:, image.end - start :] += (own := position_shift([image]))
        shift += own
    return out


def image_ends(images: Sequence[Image], start: int, end: int) -> NDArray[np.int64]:
    """Return where each token's image ends, or 0 for text, from `start` to `end`."""
    out = np.zeros(end - start, np.int64)
    for image in images:
        out[max(image.start - start, 0) : max(image.end - start, 0)] = image.end
    return out
