"""A JPEG gives Pillow's pixels if they are all there, whatever else is odd about it."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.pictures import ERROR_PAGE, encoded, noise, outcome

END = b"\xff\xd9"
PICTURE = Image.fromarray(noise(70, 50))
PLAIN = encoded(PICTURE, "JPEG")
FILES = {
    **{f"subsampling {n}": encoded(PICTURE, "JPEG", subsampling=n) for n in range(3)},
    **{mode: encoded(PICTURE.convert(mode), "JPEG") for mode in ("L", "CMYK")},
    "RGB": encoded(PICTURE, "JPEG", keep_rgb=True),
    "progressive": encoded(PICTURE, "JPEG", progressive=True),
    "restarts": encoded(PICTURE, "JPEG", restart_marker_blocks=2),
    **{path.stem: path.read_bytes() for path in Path(__file__).parent.glob("files/*.jpg")},
}
HUFFMAN = sorted(set(FILES) - {"arithmetic"})


def pillows(data):
    return Image.open(io.BytesIO(data)).convert("RGB").tobytes()


@pytest.mark.parametrize("kind", FILES)
def test_pixels_are_pillows_with_or_without_stray_bytes(kind):
    data = FILES[kind]
    tables = data.index(b"\xff\xdb")
    for variant in (
        data,
        data[:tables] + b"stray" + data[tables:],
        data[:-2] + bytes(300) + END,
        data + ERROR_PAGE,
    ):
        assert outcome(variant) == pillows(data)


@pytest.mark.parametrize("kind", HUFFMAN)
def test_stray_bytes_before_the_end_marker_do_not_matter(kind):
    assert outcome(FILES[kind][:-2] + ERROR_PAGE + END) == pillows(FILES[kind])


@pytest.mark.parametrize("padding", [0, 1, 500])
@pytest.mark.parametrize("kind", sorted(set(HUFFMAN) - {"sampled_3x1"}))
def test_only_the_end_marker_may_be_missing(kind, padding):
    data = FILES[kind]
    assert outcome(data[:-2] + bytes(padding)) == pillows(data)
    assert outcome(data[:-12] + bytes(padding)) == "truncated_image"


@pytest.mark.parametrize("tail", [END, bytes(9000), bytes(9000) + END, ERROR_PAGE * 200], ids=len)
@pytest.mark.parametrize("kind", HUFFMAN)
def test_nothing_stands_in_for_missing_pixels(kind, tail):
    broken = FILES[kind][:-200] + tail
    assert outcome(broken) == "truncated_image"
    assert len(outcome(broken, allow_truncated=True)) == len(pillows(FILES[kind]))


@pytest.mark.parametrize("kind", ["progressive", "three_scans"])
def test_a_missing_scan_is_missing_pixels(kind):
    data = FILES[kind]
    assert outcome(data[: data.rindex(b"\xff\xda")] + END) == "truncated_image"


@pytest.mark.parametrize("start", range(700, 1500, 100))
def test_a_hole_of_zeros_is_missing_pixels(start):
    assert outcome(PLAIN[:start] + bytes(512) + PLAIN[start + 512 :]) == "truncated_image"


@pytest.mark.parametrize("start", range(700, 1500, 100))
def test_a_lost_piece_shows_in_the_restart_markers(start):
    data = FILES["restarts"]
    assert outcome(data[:start] + data[start + 300 :]) == "truncated_image"


def test_pixel_data_may_end_in_a_zero_of_its_own():
    greys = (Image.fromarray(noise(16, 16, 1, seed)).convert("RGB") for seed in range(99))
    data = next(each for grey in greys if (each := encoded(grey, "JPEG")).endswith(b"\0" + END))
    assert outcome(data[:-2]) == outcome(data[:-2] + bytes(99) + END) == pillows(data)


def test_a_flat_image_may_consist_of_zeros():
    pixels = np.full((800, 800, 3), 128, np.uint8)
    pixels[:16, :16] = noise(16, 16)
    data = encoded(pixels, "JPEG", optimize=True)
    assert bytes(1000) in data
    assert outcome(data) == outcome(data[:-2]) == pillows(data)
    assert outcome(data[:-2] + ERROR_PAGE + END) == pillows(data)


def test_a_flat_image_with_a_rare_subsampling_keeps_its_own_zeros():
    picture = Image.new("RGB", (256, 256), "white").convert("CMYK")
    data = encoded(picture, "JPEG", quality=95, optimize=True, subsampling=2)
    assert data.endswith(bytes(64) + END)
    assert outcome(data) == pillows(data)
    assert outcome(data[:-66] + END) == "truncated_image"


@pytest.mark.parametrize("tail", [END, bytes(9000) + END], ids=len)
def test_a_cut_in_the_last_scan_shows_with_a_rare_subsampling_too(tail):
    inks = Image.frombytes("CMYK", (70, 50), noise(70, 50, 4).tobytes())
    data = encoded(inks, "JPEG", progressive=True, subsampling=2)
    assert outcome(data) == pillows(data)
    last_scan = data.rindex(b"\xff\xda")
    assert outcome(data[: (last_scan + len(data)) // 2] + tail) == "truncated_image"


def test_a_harmless_warning_does_not_hide_a_cut():
    data = bytearray(PLAIN)
    data[11] = 2  # JFIF's version
    data[data.index(b"\xff\xda") + 12] = 0  # the last coefficient, as some phones write it
    assert outcome(bytes(data)) == pillows(PLAIN)
    assert outcome(bytes(data[:-200]) + END) == "truncated_image"


def test_arithmetic_coding_may_reach_past_a_megabyte_but_needs_its_end_marker():
    data = FILES["arithmetic"]
    comments = (b"\xff\xfe" + struct.pack(">H", 65_500) + bytes(65_498)) * 16
    large = data[:2] + comments + data[2:]
    assert large.index(b"\xff\xda") < 1 << 20 < len(large)
    assert outcome(large) == pillows(data)
    assert outcome(data[:-100]) == "truncated_image"


@pytest.mark.parametrize("frame", [b"\xff\xc1\0\x11\x0c", b"\xff\xc5\0\x11\x08"])
def test_twelve_bits_and_hierarchies_are_unsupported(frame):
    assert outcome(PLAIN.replace(b"\xff\xc0\0\x11\x08", frame)) == "unsupported_image"
