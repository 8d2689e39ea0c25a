"""Files become the pixels that a person sees, and then the patches that transformers makes."""

import io
import random
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

from moesaic.checkpoint.config import read_vision
from moesaic.core.settings import Settings
from moesaic.router.request.images.decoding import BadImageError, decode, open_image
from moesaic.router.request.images.patching import count_tokens, cut_up
from tests.support.real_shapes import config_folder, vision_folder
from tests.support.vision import (
    GEMMAS,
    VISION_FAMILIES,
    as_file,
    image_processor,
    picture,
    save_vision_checkpoint,
)

WHITE = (255, 255, 255)


def chunk(kind, data):
    return struct.pack("!I", len(data)) + kind + data + struct.pack("!I", zlib.crc32(kind + data))


def seen(file):
    image = decode(open_image(file))
    assert image.mode == "RGB"
    return image


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_upright(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    file = as_file(picture(60, 40), kind, exif=exif)
    expected = ImageOps.exif_transpose(open_image(file))
    assert seen(file).size == ((40, 60) if orientation > 4 else (60, 40))
    assert np.array_equal(seen(file), expected)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *(("BMP", mode, {}) for mode in ("1", "L", "P", "RGB")),
        *(("PPM", mode, {}) for mode in ("1", "L", "RGB", "I;16")),
        *(("TIFF", mode, {}) for mode in ("1", "L", "P", "RGB", "RGBA", "I;16", "I;16B")),
        *(("TIFF", "RGB", {"compression": each}) for each in ("tiff_lzw", "tiff_adobe_deflate")),
        ("TIFF", "1", {"compression": "group4"}),
        ("TIFF", "RGB", {"big_tiff": True}),
        ("AVIF", "L", {"quality": 100}),  # only grey is stored without loss
    ],
    ids=str,
)
def test_a_lossless_file_gives_the_pixels_of_its_png(kind, mode, options):
    image = picture(61, 40).convert("L" if mode.startswith("I") else mode)
    if mode.startswith("I"):
        values = np.asarray(image).astype(">u2" if mode.endswith("B") else "<u2")
        image = Image.frombytes(mode, image.size, (values * 257).astype(values.dtype).tobytes())
    assert seen(as_file(image, kind, **options)).tobytes() == seen(as_file(image)).tobytes()


def test_an_avif_is_known_by_any_of_its_brands():
    file = as_file(picture(60, 40), "AVIF")
    png = as_file(Image.open(io.BytesIO(file)))
    assert seen(file[:8] + b"mif1" + file[12:]).tobytes() == seen(png).tobytes()


def run_length_bmp(width, height):
    """Each row has a white pixel, and then black."""
    rows = b"\x01\x01\0\0" * height
    header = struct.pack("<IiiHHIIiiII", 40, width, height, 1, 8, 1, len(rows), 0, 0, 2, 0)
    palette = bytes(4) + b"\xff\xff\xfe\0"
    return b"BM" + struct.pack("<III", 62 + len(rows), 0, 62) + header + palette + rows


def tiff_with_tiles(side):
    """Pillow writes no tiles, so a private tag becomes their width."""
    file = as_file(Image.new("L", (8, 8)), "TIFF", tiffinfo={65000: side})
    return file.replace(struct.pack("<H", 65000), struct.pack("<H", 322))


def test_what_python_decodes_has_a_lower_limit():
    assert seen(run_length_bmp(2, 1)).tobytes() == b"\xfe\xff\xff\0\0\0"
    assert seen(b"P2 2 1 15 0 15 ").tobytes() == b"\0\0\0\xff\xff\xff"
    for file in (run_length_bmp(60_000, 2_000), b"P2 1 1 15" + b" " * 2**22):
        with pytest.raises(BadImageError, match="at most 4,194,304 pixels and bytes"):
            open_image(file)
    assert open_image(as_file(Image.new("L", (3000, 2000)), "BMP")).size == (3000, 2000)


@pytest.mark.parametrize(
    ("file", "said"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is a HEIC file.*Send it as a PNG or JPEG"),
        (as_file(picture(8, 8), "PDF"), "is a PDF file"),
        (b'<?xml version="1.0"?>\n<svg width="8"/>', "is an SVG file"),
        (as_file(picture(8, 8), "EPS"), "is not a JPEG"),  # Pillow would run Ghostscript
        (b"BMW and other cars", "is not a JPEG"),
        (as_file(Image.new("F", (8, 8), 0.5), "TIFF"), "no fixed white"),
        (tiff_with_tiles(2**15), "tiles are far larger"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_read_is_named(file, said):
    with pytest.raises(BadImageError, match=said):
        open_image(file)


def test_broken_exif_leaves_an_image_as_it_is_stored():
    assert seen(as_file(picture(60, 40), "PNG", exif=b"Exif\0\0broken")).size == (60, 40)


@pytest.mark.parametrize(
    ("mode", "value", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, WHITE),
        ("RGBA", (0, 0, 0, 0), "WEBP", {}, WHITE),
        ("RGBA", (0, 0, 0, 0), "AVIF", {}, WHITE),
        ("CMYK", (255, 0, 0, 0), "TIFF", {}, (0, 255, 255)),
        ("RGBA", (0, 0, 255, 51), "PNG", {}, (204, 204, 255)),
        ("LA", (0, 0), "PNG", {}, WHITE),
        ("P", 0, "PNG", {"transparency": 0}, WHITE),
        ("P", 0, "GIF", {"transparency": 0}, WHITE),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, WHITE),
        ("P", (255, 0, 0), "GIF", {}, (255, 0, 0)),
        ("L", 77, "JPEG", {}, (77, 77, 77)),
        ("1", 1, "PNG", {}, WHITE),
        ("CMYK", (255, 0, 0, 0), "JPEG", {}, (0, 255, 255)),
        ("I;16", 32896, "PNG", {}, (128, 128, 128)),
        ("I;16", 5, "PNG", {"transparency": 5}, WHITE),
    ],
)
def test_colours_are_as_a_person_sees_them(mode, value, kind, options, expected):
    file = as_file(Image.new(mode, (8, 8), value), kind, **options)
    assert seen(file).getpixel((3, 3)) == expected


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "MPO", "AVIF", "TIFF"])
def test_an_animation_gives_its_first_frame(kind):
    black, white = (Image.new("RGB", (8, 8), colour) for colour in ("black", "white"))
    assert max(seen(as_file(black, kind, save_all=True, append_images=[white])).tobytes()) < 5


@pytest.mark.filterwarnings("ignore:Image size")
def test_too_many_pixels_are_refused_from_the_header():
    png, gif = as_file(picture(1, 1)), as_file(picture(1, 1), "GIF")

    def png_of(*size):
        return png[:8] + chunk(b"IHDR", struct.pack("!II", *size) + png[24:29]) + png[33:]

    for file in (png_of(20_000, 10_000), gif[:6] + b"\xff" * 4 + gif[10:]):
        with pytest.raises(BadImageError, match="has over 134,217,728 pixels"):
            open_image(file)
    with pytest.raises(BadImageError, match="a side of 70,000 pixels; the limit is 65,535"):
        open_image(png_of(70_000, 1))
    assert open_image(png_of(12_000, 9_000)).size == (12_000, 9_000)


def test_a_file_of_endless_pieces_is_refused():
    png, jpeg = as_file(picture(8, 8)), as_file(picture(8, 8), "JPEG", progressive=True)
    assert seen(jpeg).size == (8, 8)
    with pytest.raises(BadImageError, match="over 100 scans"):
        open_image(jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 100 + jpeg[-2:])
    with pytest.raises(BadImageError, match="over 200,000 chunks"):
        open_image(png[:33] + chunk(b"IDAT", b"") * 200_000 + png[33:])


def test_a_pngs_text_and_profile_cannot_spoil_it():
    png, large = as_file(picture(8, 8)), b"name\0\0" + zlib.compress(bytes(2**21))
    extras = chunk(b"iCCP", large) + chunk(b"zTXt", large) + chunk(b"tEXt", b"a\0b")[:-4] + b"oops"
    assert seen(png[:33] + extras + png[33:] + b"trailing") == seen(png)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF", "PPM"])
def test_a_damaged_file_is_read_or_refused_and_a_cut_one_is_refused(kind):
    rng, file = random.Random(0), as_file(picture(40, 30), kind)
    with pytest.raises(BadImageError, match=f"(?i)is a broken {kind} file"):
        seen(file[: len(file) // 2])
    for _ in range(150):
        damaged = bytearray(file)
        damaged[rng.randrange(min(len(file), 300))] = rng.randrange(256)
        try:
            assert min(seen(bytes(damaged)).size) > 0
        except BadImageError as error:
            assert str(error).startswith(("is ", "has "))  # noqa: PT017


def their_patches(folder, image, config):
    """Return [patches, 3, side, side], with each token's together."""
    inputs = image_processor(folder)([image], return_tensors="np")
    made, side, merge = inputs["pixel_values"], config.patch_size, config.merge
    if "image_position_ids" in inputs:  # row by row, then padding. The model doubles the values.
        across, down = inputs["image_position_ids"][0].max(0) + 1
        grid = made[0, : across * down].reshape(down // merge, merge, -1, merge, side, side, 3)
        return 2 * grid.transpose(0, 2, 1, 3, 6, 4, 5).reshape(-1, 3, side, side) - 1
    if config.frames > 1:
        return made.reshape(-1, 3, config.frames, side, side)[:, :, 0]
    tokens = made.shape[-1] // config.token_side
    squares = made.reshape(-1, 3, tokens, merge, side, tokens, merge, side)
    return squares.transpose(0, 2, 5, 3, 6, 1, 4, 7).reshape(-1, 3, side, side)


@pytest.fixture(scope="module", params=[*VISION_FAMILIES, "qwen2.5-vl-7b", "qwen3.5-0.8b"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param not in VISION_FAMILIES:
        return vision_folder(request.param, folder)
    save_vision_checkpoint(request.param, folder)
    return folder


@pytest.mark.parametrize("family", GEMMAS)
def test_gemmas_patches_are_the_processors(family, tmp_path):
    save_vision_checkpoint(family, tmp_path)
    test_patches_are_the_processors(tmp_path)


@pytest.mark.parametrize(("most", "budget"), [(9, 9), (100, 70), (560, 560), (4096, 1120)])
def test_a_limit_on_tokens_picks_one_of_gemma_4s_budgets(most, budget):
    config = read_vision(config_folder("gemma-4-26b-a4b"))
    assert count_tokens((100, 70), config) == 280
    limited = Settings(model="any", max_image_tokens=most).vision_to_run(config)
    assert count_tokens((60_000, 1), limited) == limited.max_tokens == budget


def test_patches_are_the_processors(folder):
    config, rng = read_vision(folder), random.Random(0)
    sizes = [(1, 1), (40, 1), (20, 30), (3, 3), (448, 448), (2, 390)]
    sizes += [(rng.randint(2, 400), rng.randint(2, 400)) for _ in range(30)]
    mean, std = (np.array(each)[:, None, None] for each in (config.mean, config.std))
    for image in (picture(*size) for size in sizes):
        parts, expected = cut_up(image, config).parts, their_patches(folder, image, config)
        assert sum(part.tokens for part in parts) == count_tokens(image.size, config)
        pixels = np.frombuffer(b"".join(part.patches for part in parts), np.uint8)
        np.testing.assert_allclose((pixels.reshape(expected.shape) - mean) / std, expected, 0, 1e-5)


@pytest.mark.parametrize("most", [9, 50, 70])
def test_a_limit_on_tokens_scales_every_image_within_it(folder, most):
    config, rng = read_vision(folder), random.Random(0)
    limited = Settings(model="any", max_image_tokens=most).vision_to_run(config)
    sizes = [(rng.randint(30, 5000), rng.randint(30, 5000)) for _ in range(500)]
    counts = [count_tokens(size, limited) for size in [(1, 1), (199, 1), *sizes]]
    assert most // 2 < max(counts) <= most


def test_a_digest_covers_the_pixels_the_shape_and_the_preprocessing(folder):
    config, image = read_vision(folder), picture(101, 67)
    touched, blank = image.copy(), Image.new("RGB", (112, 448))
    touched.putpixel((50, 30), WHITE)
    pictures = [cut_up(each, config) for each in (image, touched, blank, blank.rotate(90, 0, 1))]
    pictures.append(cut_up(image, replace(config, resample=0)))
    assert len({(each.grid, *(part.digest for part in each.parts)) for each in pictures}) == 5
    assert cut_up(image.copy(), config) == pictures[0]
