"""An ordinary file gives the pixels of its clean twin."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from pipeline.errors import SampleError
from pipeline.images.decode import Header, decode_image, is_image_field, read_header
from tests.support.pictures import (
    blocks,
    encoded,
    exif_with,
    noise,
    png_chunk,
    raw_png,
    rgb_png,
    stored_for,
)

WHITE = [255, 255, 255]
BLOCKS = blocks()
BEST = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "AVIF": {"quality": 100, "subsampling": "4:4:4", "speed": 10},
    "WEBP": {"lossless": True},
}


def pixels(data):
    image = decode_image(data)
    assert (type(image), image.mode, image.info) == (Image.Image, "RGB", {})
    assert read_header(data).size == image.size
    return np.asarray(image).astype(int)


def as_rgb(grey):
    return np.stack([grey] * 3, axis=2)


def assert_close(found, expected, tolerance=4):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance


@pytest.mark.parametrize("name", ["jpg", "JPG", "Jpeg", "jfif", "left.PNG", "tif", "avif", "mpo"])
def test_image_fields_are_known_by_their_last_extension(name):
    assert is_image_field(name)
    assert not is_image_field(name + ".txt")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"])
def test_the_format_comes_from_the_bytes(format):
    data = encoded(BLOCKS, format, **BEST.get(format, {}))
    assert read_header(data) == Header((48, 32), format, 1)
    assert_close(pixels(data), BLOCKS)


@pytest.mark.parametrize("format", ["EPS", "PPM", "ICO", "PCX", "TGA", "PDF", "JPEG2000"])
def test_no_other_format_is_opened(format):
    with pytest.raises(SampleError, match="it is no JPEG, PNG"):
        decode_image(encoded(BLOCKS, format))


@pytest.mark.parametrize("format", ["EPS", "PPM", "ICO", "PDF", "JPEG2000", "QOI"])
def test_a_picture_in_another_format_is_not_called_corrupt(format):
    with pytest.raises(SampleError, match="unsupported_image"):
        decode_image(encoded(BLOCKS, format))


@pytest.mark.parametrize("name", ["heic", "HEIF", "left.hif", "jxl"])
def test_the_codecs_extensions_count_only_when_asked_for(name):
    assert is_image_field(name, codecs=True)
    assert not is_image_field(name)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("format", "options"),
    [*BEST.items(), ("PNG", {}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"})],
)
def test_every_orientation_is_applied_once(format, options, orientation):
    stored = stored_for(BLOCKS, orientation)
    assert_close(pixels(encoded(stored, format, exif=exif_with(orientation), **options)), BLOCKS)


def test_a_pngs_orientation_is_found_wherever_it_is_kept():
    exif = exif_with(6).tobytes()
    profile = f"\nexif\n{len(exif):8}\n{exif.hex()}\n".encode()
    for chunk in (
        png_chunk(b"eXIf", exif[6:]),
        png_chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(profile)),
        png_chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="6"/>'),
    ):
        assert_close(pixels(rgb_png(stored_for(BLOCKS, 6), after=chunk)), BLOCKS, 0)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda exif: b"XX" + exif[2:],
        lambda exif: exif[:4] + b"\x7f\xff\xff\xff" + exif[8:],
        lambda exif: exif[:8] + b"\xff" * (len(exif) - 8),
    ],
    ids=["byte order", "offset", "entries"],
)
def test_broken_exif_does_not_cost_the_image(format, damage):
    exif = Image.Exif()
    exif[0x010F] = "a camera maker"
    data = encoded(BLOCKS, format, exif=exif, **BEST.get(format, {}))
    good = exif.tobytes()[6:]
    assert good in data
    assert_close(pixels(data.replace(good, damage(good))), BLOCKS)


def test_a_tiffs_broken_exif_directory_does_not_cost_the_image():
    data = encoded(stored_for(BLOCKS, 6), "TIFF", tiffinfo={0x0112: 6, 0x8769: 2**31, 0xA005: 5})
    assert_close(pixels(data), BLOCKS, 0)


@pytest.mark.parametrize("orientation", [0, 9, 65535])
def test_an_impossible_orientation_is_ignored(orientation):
    assert_close(pixels(encoded(BLOCKS, "PNG", exif=exif_with(orientation))), BLOCKS, 0)


@pytest.mark.parametrize(
    ("format", "channels"), [("PNG", 4), ("PNG", 2), ("WEBP", 4), ("TIFF", 4), ("TIFF", 2)]
)
def test_alpha_goes_on_white(format, channels):
    source = noise(channels=channels)
    alpha = source[..., -1:] / 255
    expected = np.broadcast_to(source[..., :-1] * alpha + 255 * (1 - alpha), (16, 24, 3))
    assert_close(pixels(encoded(source, format, **BEST.get(format, {}))), expected, 0.51)


@pytest.mark.parametrize(
    ("format", "transparency", "expected"),
    [
        ("PNG", 0, [WHITE, [0, 0, 200]]),
        ("GIF", 0, [WHITE, [0, 0, 200]]),
        ("PNG", b"\xff\x33", [[200, 0, 0], [204, 204, 244]]),
    ],
)
def test_a_transparent_palette_entry_goes_on_white(format, transparency, expected):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([200, 0, 0, 0, 0, 200])
    assert pixels(encoded(image, format, transparency=transparency)).tolist() == [expected]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "other"),
    [
        (1, 0, b"\x00", [0], WHITE),
        (2, 0, b"\x60", [1], [170] * 3),
        (4, 0, b"\x12", [1], [34] * 3),
        (8, 0, b"\1\2", [1], [2] * 3),
        (16, 0, b"\1\1\1\2", [0x101], [1] * 3),
        (8, 2, b"\1\2\3\1\2\4", [1, 2, 3], [1, 2, 4]),
        (16, 2, b"\1\7\2\7\3\7\1\7\2\7\3\6", [0x107, 0x207, 0x307], [1, 2, 3]),
    ],
)
def test_only_the_colour_key_goes_on_white(depth, colour_type, row, key, other):
    chunk = png_chunk(b"tRNS", struct.pack(f">{len(key)}H", *key))
    data = raw_png((2, 1), depth, colour_type, [row], before=chunk)
    assert pixels(data).tolist() == [[WHITE, other]]


@pytest.mark.parametrize(("format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_sixteen_bits_are_scaled_not_clipped(format, dtype):
    grey = noise(channels=1)
    deep = (grey.astype(int) * 257).astype(dtype)
    assert_close(pixels(encoded(deep, format)), as_rgb(grey), 0)


def test_sixteen_bits_that_count_from_white_are_inverted():
    grey = noise(channels=1)
    data = encoded(grey.astype(np.uint16) * 257, "TIFF", tiffinfo={262: 0})
    assert_close(pixels(data), as_rgb(255 - grey), 0)


def test_floats_from_zero_to_one_are_scaled_and_other_measurements_refused():
    grey = noise(channels=1)
    assert_close(pixels(encoded((grey / 255).astype(np.float32), "TIFF")), as_rgb(grey), 0)
    for values in (grey.astype(np.float32), grey.astype(np.int32), np.full((4, 4), np.nan, "f")):
        with pytest.raises(SampleError, match="unsupported_image"):
            decode_image(encoded(values, "TIFF"))


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("CMYK", "JPEG", BEST["JPEG"]),
        ("CMYK", "TIFF", {}),
        ("RGB", "JPEG", {"progressive": True, **BEST["JPEG"]}),
        ("L", "JPEG", BEST["JPEG"]),
        ("1", "PNG", {}),
        ("1", "TIFF", {"compression": "group4"}),
        ("P", "BMP", {}),
        ("P", "GIF", {"interlace": True}),
    ],
)
def test_other_pixel_formats_become_rgb(mode, format, options):
    image = Image.fromarray(BLOCKS).convert(mode)
    assert_close(pixels(encoded(image, format, **options)), np.asarray(image.convert("RGB")))


def test_lab_becomes_rgb():
    grey = Image.frombytes("LAB", (1, 1), bytes([137, 0, 0]))
    assert_close(pixels(encoded(grey, "TIFF")), np.full((1, 1, 3), 128))


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF", "MPO", "TIFF"])
def test_several_frames_give_the_first_and_only_a_tiffs_are_pages(format):
    later = [Image.fromarray(255 - BLOCKS), Image.fromarray(BLOCKS // 2)]
    options = BEST.get("JPEG" if format == "MPO" else format, {})
    data = encoded(BLOCKS, format, save_all=True, append_images=later, **options)
    assert_close(pixels(data), BLOCKS)
    assert read_header(data).pages == (3 if format == "TIFF" else 1)


def test_a_bigtiffs_pages_are_counted():
    later = [Image.new("L", (5, 5))]
    data = encoded(BLOCKS, "TIFF", save_all=True, append_images=later, big_tiff=True)
    assert read_header(data) == Header((48, 32), "TIFF", 2)


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize(
    "chunk",
    [
        png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(b"x" * 5_000_000)),
        png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b"x" * 5_000_000)),
        png_chunk(b"iCCP", b"profile\0\0" + zlib.compress(bytes(5_000_000))),
        png_chunk(b"tEXt", b"interlace\0yes"),
        png_chunk(b"tEXt", b"Comment\0edited")[:-4] + bytes(4),
    ],
    ids=["text", "xmp", "profile", "a key of Pillow's", "bad checksum"],
)
def test_a_pngs_text_and_profile_never_matter(chunk, place):
    assert_close(pixels(rgb_png(BLOCKS, **{place: chunk})), BLOCKS, 0)
