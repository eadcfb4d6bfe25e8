from pathlib import Path

import numpy as np
import pillow_jxl
import pytest

from pipeline.images.decode import Header, decode_image, read_header
from pipeline.images.formats.boxes import boxes
from tests.support.pictures import blocks, encoded, exif_with, noise, outcome, stored_for

FILES = Path(__file__).parent / "files"


@pytest.mark.parametrize("container", [False, True])
@pytest.mark.parametrize("size", [(1, 1), (16, 8), (64, 36), (24, 20), (600, 7), (9, 513)])
def test_the_header_gives_the_size_and_the_pixels_are_the_twins(size, container):
    data = encoded(noise(*size), "JXL", lossless=True, effort=1, use_container=container)
    assert read_header(data) == Header(size, "JXL", 1)
    assert outcome(data) == noise(*size).tobytes()


def test_grey_alpha_and_sixteen_bits_give_the_pixels_of_a_png():
    for pixels in noise(channels=1), noise(channels=4), noise(channels=1).astype(np.uint16) * 257:
        twin = decode_image(encoded(pixels, "PNG"))
        assert outcome(encoded(pixels, "JXL", lossless=True)) == twin.tobytes()


def test_an_orientation_is_applied_once_wherever_it_is_kept():
    stored, in_both = stored_for(blocks(), 6), (FILES / "turned.jxl").read_bytes()
    in_header = b"".join(body[4:] for kind, body, _ in boxes(in_both) if kind == b"jxlp")
    in_exif = encoded(stored, "JXL", lossless=True, exif=exif_with(6).tobytes())
    for data in in_both, in_header, in_exif:
        assert read_header(data).size == (48, 32)
        assert np.abs(np.asarray(decode_image(data), int) - blocks()).max() <= 4


def test_a_recompressed_jpeg_gives_that_jpegs_pixels():
    jpeg = encoded(noise(), "JPEG")
    encoder = pillow_jxl.Encoder(mode="RGB", quality=90, use_container=True)
    assert outcome(bytes(encoder(jpeg, 24, 16, jpeg_encode=True))) == decode_image(jpeg).tobytes()


@pytest.mark.parametrize("name", ["animation", "grey_alpha_16"])
def test_what_the_plug_in_misreads_is_unsupported(name):
    assert outcome((FILES / f"{name}.jxl").read_bytes()) == "unsupported_image"
