import io
import struct
import sys

import numpy as np
import pytest
from PIL import Image

from pipeline.errors import SampleError
from pipeline.images.decode import Header, decode_image, read_header
from pipeline.images.formats.reader import CODECS_ADVICE
from tests.support.pictures import blocks, encoded, exif_with, noise, outcome, stored_for

LOSSLESS = {"quality": -1, "chroma": 444}


def with_crop_box(avif, *fractions):
    """Turns a colour profile of 28 bytes, and so of the same length, into a crop box."""
    start = avif.index(b"colrprof")
    avif = avif[:start] + b"clap" + struct.pack(">IIIIiIiI", *fractions) + avif[start + 36 :]
    links = avif.index(b"ipma") + 14  # It must be marked as essential.
    end = links + 1 + avif[links]
    marked = bytes(link | 0x80 if link == 4 else link for link in avif[links + 1 : end])
    return avif[: links + 1] + marked + avif[end:]


@pytest.mark.parametrize(
    ("fractions", "box"),
    [
        ((20, 1, 10, 1, 0, 1, 0, 1), (14, 11, 34, 21)),
        ((40, 2, 11, 1, -14, 1, -21, 2), (0, 0, 20, 11)),
        ((20, 1, 10, 1, 30, 1, 0, 1), (0, 0, 48, 32)),
        ((20, 0, 10, 1, 0, 1, 0, 1), (0, 0, 48, 32)),
    ],
    ids=["centred", "in a corner", "outside", "no fraction"],
)
def test_an_avifs_crop_box_is_applied_before_its_orientation(fractions, box):
    plain = encoded(noise(48, 32), "AVIF", speed=10, icc_profile=bytes(28), exif=exif_with(6))
    expected = Image.open(io.BytesIO(plain)).crop(box).transpose(Image.Transpose.ROTATE_270)
    data = with_crop_box(plain, *fractions)
    assert read_header(data).size == expected.size
    assert outcome(data) == expected.tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_heic_is_turned_once(orientation):
    exif = exif_with(orientation).tobytes()
    data = encoded(stored_for(blocks(), orientation), "HEIF", exif=exif, **LOSSLESS)
    assert read_header(data) == Header((48, 32), "HEIC", 1)
    assert np.abs(np.asarray(decode_image(data), int) - blocks()).max() <= 1


def test_a_heics_alpha_goes_on_white():
    data = encoded(np.dstack([blocks(), np.zeros((32, 48), np.uint8)]), "HEIF", **LOSSLESS)
    assert outcome(data) == b"\xff" * 48 * 32 * 3


@pytest.mark.parametrize(("format", "module"), [("HEIF", "pillow_heif"), ("JXL", "pillow_jxl")])
def test_without_its_plug_in_an_image_names_the_extra(monkeypatch, format, module):
    data = encoded(blocks(), format)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SampleError, match=r"\[codecs\].*unsupported_image") as caught:
        read_header(data)
    assert caught.value.detail.endswith(CODECS_ADVICE)
