"""Files that other projects test with give their known results."""

import numpy as np
import pytest
from PIL import Image

from pipeline.errors import SampleError
from pipeline.images.decode import ImageLimits, decode_image
from tests.support.pictures import outcome


@pytest.fixture
def samples(shared):
    return shared / "samples"


def pixels(path):
    return np.asarray(decode_image(path.read_bytes())).astype(int)


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_portraits_differ_only_in_their_digit(samples, orientation):
    upright, turned = (pixels(samples / f"exif/Portrait_{n}.jpg") for n in (1, orientation))
    assert turned.shape == upright.shape == (1800, 1200, 3)
    assert (np.abs(turned - upright).max(axis=2) > 40).mean() < 0.01


def test_interlacing_changes_no_pixel(samples):
    plain, interlaced = (pixels(samples / f"pngsuite/bas{kind}2c08.png") for kind in "ni")
    assert np.array_equal(plain, interlaced)


@pytest.mark.parametrize(
    "name", ["pngsuite/basn0g16.png", "pngsuite/tbwn0g16.png", "pillow/16bit.cropped.tif"]
)
def test_sixteen_bit_grey_is_scaled(samples, name):
    with Image.open(samples / name) as image:
        assert np.abs(pixels(samples / name)[..., 0] - np.asarray(image) / 257).max() < 1


@pytest.mark.parametrize(
    "name",
    [
        *(f"pngsuite/basn{kind}.png" for kind in ("4a08", "4a16", "6a08", "6a16")),
        "pngsuite/tbbn3p08.png",
        "pngsuite/tbrn2c08.png",
        "pillow/transparent.webp",
    ],
)
def test_transparent_parts_are_white(samples, name):
    with Image.open(samples / name) as image:
        rgba = np.asarray(image.convert("RGBA"))
    alpha = rgba[..., 3:] / 255
    assert (alpha == 0).any()
    assert np.abs(pixels(samples / name) - rgba[..., :3] * alpha - 255 * (1 - alpha)).max() < 0.51


@pytest.mark.parametrize(
    "name",
    [
        *(f"pngsuite/basn{kind}.png" for kind in ("0g01", "0g08", "2c16", "3p08")),
        "pngsuite/exif2c08.png",
        "pngsuite/s01n3p01.png",
        "pillow/iss634.gif",
        "pillow/iss634.webp",
        "pillow/sugarshack.mpo",
        "pillow/pil_sample_cmyk.jpg",
        "pillow/hopper.avif",
    ],
)
def test_plain_files_and_first_frames_are_as_pillow_converts_them(samples, name):
    with Image.open(samples / name) as image:
        assert np.array_equal(pixels(samples / name), image.convert("RGB"))


def test_the_truncated_jpeg_needs_permission(samples):
    data = (samples / "pillow/truncated_jpeg.jpg").read_bytes()
    with pytest.raises(SampleError, match="truncated_image"):
        decode_image(data)
    assert decode_image(data, ImageLimits(allow_truncated=True)).size == (100, 100)


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("cut_rows.png", "truncated_image"),
        ("cut_then_end_marker.jpg", "truncated_image"),
        ("cut_then_error_page.jpg", "truncated_image"),
        ("cut_then_zeros.jpg", "truncated_image"),
        ("no_end_marker.jpg", "whole.jpg"),
        ("grey_float_white_is_zero.tif", "grey.png"),
        ("colour_big_endian_bigtiff.tif", "unsupported_image"),
        ("colour_float.tif", "unsupported_image"),
        ("colour_planar_16_bit.tif", "unsupported_image"),
        ("colour_preview_first.tif", "unsupported_image"),
        ("grey_16_bit_alpha.tif", "unsupported_image"),
        ("grey_planar_alpha.tif", "unsupported_image"),
        ("signed_8_bit.tif", "unsupported_image"),
    ],
)
def test_files_after_public_bug_reports_give_their_twin_or_a_reason(shared, name, result):
    folder = shared / "inputs/images"
    expected = Image.open(folder / result).convert("RGB").tobytes() if "." in result else result
    assert outcome((folder / name).read_bytes()) == expected


def test_the_avif_with_a_crop_box_gives_its_centre(shared):
    path = shared / "inputs/images/crop_box.avif"
    assert np.array_equal(pixels(path), np.asarray(Image.open(path))[24:72, 32:96])
