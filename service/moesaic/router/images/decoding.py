"""The one decoder. Every image becomes upright 8-bit RGB, as a person would see it."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image

from moesaic.core.errors import MoesaicError

MAX_PIXELS = 2**27  # above a phone's 108 megapixels
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
Image.MAX_IMAGE_PIXELS = None  # `open_image` has its own limit, and a clearer message


class BadImageError(MoesaicError):
    """Its message completes a sentence about the image. The caller knows which image that is."""


def open_image(file: bytes) -> Image.Image:
    """Read only the header."""
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
    except Exception:  # Pillow's parsers raise many kinds
        raise BadImageError("is not a JPEG, PNG, WebP or GIF file") from None
    if image.width * image.height > MAX_PIXELS:
        raise BadImageError(
            f"has {image.width} by {image.height} pixels; the limit is {MAX_PIXELS:,} in all"
        )
    return image


def decode(image: Image.Image) -> Image.Image:
    """Of an animation, take the first frame."""
    try:
        image.load()
    except Exception as error:
        raise BadImageError(f"is a broken {image.format} file: {error}") from None
    turn = None
    with suppress(Exception):  # viewers show an image whose EXIF is broken as it is stored
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    rgb = _on_white(_to_8_bits(image) if image.mode.startswith("I") else image)
    return rgb if turn is None else rgb.transpose(turn)


def _to_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit values, not scale them."""
    values = np.asarray(grey)
    scaled = (values >> 8).astype(np.uint8)
    scaled[values == grey.info.get("transparency", -1)] = 255
    return Image.fromarray(scaled)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    page, rgba = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(rgba, mask=rgba)
    return page
