"""Replaces the marker that a chat template leaves for each image with that image's tokens.

Users' own text is quoted by then, so every marker stands for an image part.
"""

from collections.abc import Callable, Sequence

import numpy as np

from moesaic.core.errors import InvalidRequestError
from moesaic.core.packed_ids import PackedIds
from moesaic.core.sequence import Image
from moesaic.core.vision_config import Tiling, VisionConfig
from moesaic.router.request.images.patching import Picture

_EDGE = "<fake_token_around_image>"


def mark_parts(
    text: str,
    token_text: Callable[[int], str | None],
    pictures: Sequence[Picture],
    config: VisionConfig,
) -> str:
    """Return the text with one marker for each part of each picture, and what belongs around it."""

    def token(id_: int) -> str:
        if (found := token_text(id_)) is None:
            raise InvalidRequestError(
                "messages", f"the tokenizer lacks the token {id_}, for images"
            )
        return found

    marker, frame = token(config.image_token_id), config.frame
    first, *rest = text.split(token(frame.placeholder_id) if frame else marker)
    if len(rest) != len(pictures):
        raise InvalidRequestError(
            "messages", f"the model's chat template placed {len(rest)} of {len(pictures)} images"
        )
    if frame:
        begin, end = token(frame.begin_id), token(frame.end_id)
        return f"{frame.gap}{begin}{marker}{end}{frame.gap}".join([first, *rest])
    if not isinstance(config.sizing, Tiling):
        return text
    pairs = zip(pictures, rest, strict=True)
    return first + "".join(_squares(picture, marker) + after for picture, after in pairs)


def expand_markers(
    ids: Sequence[int], marker_id: int, pictures: Sequence[Picture]
) -> tuple[Sequence[int], tuple[Image, ...]]:
    """Return the prompt's ids, and each part with its place among them."""
    values, parts = np.asarray(ids, np.int32), [part for each in pictures for part in each.parts]
    places = np.flatnonzero(values == marker_id)[: len(parts)].tolist()
    repeats, images, added = np.ones(len(values), np.intp), [], 0
    for at, part in zip(places, parts, strict=True):
        images.append(part._replace(start=at + added))
        repeats[at] = part.tokens
        added += part.tokens - 1
    return PackedIds(values.repeat(repeats).tobytes()), tuple(images)


def _squares(picture: Picture, marker: str) -> str:
    """The text for Idefics3's squares: each with its label, row by row, then the whole image."""
    across, down = picture.grid
    rows = [
        "".join(f"{_EDGE}<row_{y + 1}_col_{x + 1}>{marker}" for x in range(across)) + "\n"
        for y in range(down)
    ]
    return "".join(rows) + "\n" * bool(rows) + f"{_EDGE}<global-img>{marker}{_EDGE}"
