"""Replaces the marker that a chat template leaves for each image with that image's tokens.

Users' own text is quoted by then, so every marker stands for an image part.
"""

from collections.abc import Callable, Sequence

from moesaic.core.errors import InvalidRequestError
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
) -> tuple[tuple[int, ...], tuple[Image, ...]]:
    """Return the prompt's ids, and each part with its place among them."""
    expanded: list[int] = []
    images, done = [], 0
    for part in (part for picture in pictures for part in picture.parts):
        at = ids.index(marker_id, done)
        expanded += ids[done:at]
        images.append(part._replace(start=len(expanded)))
        expanded += [marker_id] * part.tokens
        done = at + 1
    return (*expanded, *ids[done:]), tuple(images)


def _squares(picture: Picture, marker: str) -> str:
    """The text for Idefics3's squares: each with its label, row by row, then the whole image."""
    across, down = picture.grid
    rows = [
        "".join(f"{_EDGE}<row_{y + 1}_col_{x + 1}>{marker}" for x in range(across)) + "\n"
        for y in range(down)
    ]
    return "".join(rows) + "\n" * bool(rows) + f"{_EDGE}<global-img>{marker}{_EDGE}"
