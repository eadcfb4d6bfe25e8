"""Damaged and oversized images are refused with their cause."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from pipeline.errors import SampleError
from pipeline.images.decode import ImageLimits, decode_image, read_header
from tests.support.pictures import (
    ERROR_PAGE,
    black_png,
    encoded,
    noise,
    outcome,
    png_chunk,
    rgb_png,
    run_capped,
)

PIXELS = noise(64, 96)
FILES = {name: encoded(PIXELS, name) for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")}
FILES["AVIF"] = encoded(PIXELS, "AVIF", speed=10)
FILES["lossless"] = encoded(PIXELS, "WEBP", lossless=True)
FILES["WEBP with alpha"] = encoded(noise(64, 96, 4), "WEBP")
FILES["HEIC"] = encoded(PIXELS, "HEIF")
FILES["JXL"] = encoded(PIXELS, "JXL", quality=90, use_container=True)
FILES["progressive"] = encoded(PIXELS, "JPEG", progressive=True)
FILES["packed TIFF"] = encoded(PIXELS, "TIFF", compression="tiff_adobe_deflate")
# A damaged header may name a variant that exists and that we do not read.
REASONS = {"corrupt_image", "truncated_image", "unsupported_image", "too_large", "extreme_aspect"}
LENIENT = ImageLimits(allow_truncated=True)


def reason(data, limits=ImageLimits()):  # noqa: B008
    with pytest.raises(SampleError) as caught:
        decode_image(data, limits)
    return caught.value.reason


@pytest.mark.parametrize("data", [b"", b"<html>404</html>", bytes(100)])
def test_what_is_no_image_is_corrupt(data):
    assert reason(data) == "corrupt_image"


@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("kind", FILES)
def test_a_cut_file_is_truncated(kind, share):
    assert reason(FILES[kind][: int(len(FILES[kind]) * share)]) == "truncated_image"


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_an_allowed_cut_keeps_the_rows_before_it(kind):
    whole = np.asarray(decode_image(FILES[kind]))
    cut = FILES[kind][: len(FILES[kind]) * 2 // 3]
    part = np.asarray(decode_image(cut, LENIENT))
    assert part.shape == whole.shape
    assert np.array_equal(part[:24], whole[:24])
    assert reason(cut) == "truncated_image"


def test_allowing_cuts_does_not_allow_other_damage():
    data = bytearray(FILES["PNG"])
    data[5000] ^= 1
    assert reason(bytes(data), LENIENT) == "corrupt_image"


def test_bytes_after_the_end_of_an_image_do_not_matter():
    for data in FILES.values():
        assert decode_image(data + bytes(100)).tobytes() == decode_image(data).tobytes()


def tiff_with_its_directory_first(**options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, PIXELS, rowsperstrip=32, **options)
    return buffer.getvalue()


CODED = {kind: data for kind, data in FILES.items() if kind not in ("BMP", "TIFF")}
CODED["restarts"] = encoded(PIXELS, "JPEG", restart_marker_rows=1)
CODED["optimized"] = encoded(PIXELS, "JPEG", optimize=True)
CODED["CMYK"] = encoded(Image.fromarray(PIXELS).convert("CMYK"), "JPEG")
CODED["deflate"] = tiff_with_its_directory_first(compression="zlib")
CODED["bare JXL"] = encoded(PIXELS, "JXL", lossless=True)
FILLINGS = {"zeros": b"\0", "page": ERROR_PAGE}


@pytest.mark.parametrize("kind", {**FILES, **CODED})
@settings(max_examples=40)
@given(st.data())
def test_a_cut_padded_or_spliced_file_is_skipped_or_whole(kind, data):
    whole = {**FILES, **CODED}[kind]
    # Raw pixels may be any bytes, and a few other bytes at the very end may be valid code.
    endings = ["none", "end marker", "restart", *FILLINGS] if kind in CODED else ["none"]
    ending = data.draw(st.sampled_from(endings))
    cut = data.draw(st.integers(0, len(whole) - (0 if ending == "none" else 48)))
    if ending in FILLINGS:
        length = data.draw(st.just(len(whole) - cut) | st.integers(0, 2 * len(whole)))
        tail = (FILLINGS[ending] * length)[:length]
    elif ending == "restart":  # A download began again, and went on in the same file.
        # Any binary bytes are valid in these formats, and in a JPEG's tables.
        assume(not kind.startswith(("WEBP", "lossless", "AVIF", "HEIC")) and cut > 700)
        tail = whole
    else:
        tail = whole[-2:] if ending == "end marker" else b""
    assert outcome(whole[:cut] + tail) in (outcome(whole), *REASONS)


@pytest.mark.parametrize("kind", CODED)
@pytest.mark.parametrize("filling", FILLINGS)
def test_a_download_that_stopped_halfway_in_a_file_of_full_length_is_skipped(kind, filling):
    whole = CODED[kind]
    broken = (whole[: len(whole) // 2] + FILLINGS[filling] * len(whole))[: len(whole)]
    assert outcome(broken) in ("truncated_image", "corrupt_image")
    assert outcome(whole + FILLINGS[filling] * 50) == decode_image(whole).tobytes()


@settings(max_examples=600)
@given(
    st.sampled_from(sorted(FILES)),
    st.lists(st.tuples(st.integers(-200, 400) | st.integers(), st.integers(0, 255)), max_size=4),
    st.none() | st.integers(0, 20_000),
    st.booleans(),
)
def test_any_damage_gives_an_image_of_the_headers_size_or_a_reason(kind, edits, cut, lenient):
    data = bytearray(FILES[kind])
    for place, value in edits:
        data[place % len(data)] = value
    limits = ImageLimits(max_pixels=1_000_000, allow_truncated=lenient)
    try:
        image = decode_image(bytes(data[:cut]), limits)
    except SampleError as error:
        assert error.reason in REASONS
    else:
        assert (image.mode, image.size) == ("RGB", read_header(bytes(data[:cut]), limits).size)
        if kind == "PNG" and not lenient:
            assert np.array_equal(image, PIXELS)


@pytest.mark.parametrize("kind", FILES)
def test_the_pixel_limit_is_exact_and_adjustable(kind):
    assert decode_image(FILES[kind], ImageLimits(max_pixels=64 * 96)).size == (64, 96)
    assert reason(FILES[kind], ImageLimits(max_pixels=64 * 96 - 1)) == "too_large"


def test_the_aspect_limit_is_exact_and_adjustable():
    assert decode_image(black_png(400, 2)).size == (400, 2)
    assert reason(black_png(401, 2)) == reason(black_png(2, 401)) == "extreme_aspect"
    assert decode_image(black_png(401, 2), ImageLimits(max_aspect=300)).size == (401, 2)


def claiming_30000_square(kind):
    data = bytearray(FILES[kind])
    if kind == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 30_000, 30_000)
    elif kind == "BMP":
        struct.pack_into("<ii", data, 18, 30_000, 30_000)
    elif kind == "TIFF":
        struct.pack_into("<I", data, 18, 30_000)
        struct.pack_into("<I", data, 30, 30_000)
    elif kind == "WEBP":
        struct.pack_into("<HH", data, 26, 16_000, 16_000)
    elif kind == "GIF":
        # The frame is larger than its screen, and asks for a canvas to restore.
        frame = b"!\xf9\4\x08\0\0\0\0," + struct.pack("<4HB", 0, 0, 30_000, 30_000, 0)
        data = b"GIF89a\1\0\1\0\0\0\0" + frame + b"\2\2D\1\0;"
    return bytes(data)


def test_bombs_are_dealt_with_in_little_memory(tmp_path):
    text = png_chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(bytes(100_000_000), 1))
    files = [claiming_30000_square(kind) for kind in ("JPEG", "BMP", "TIFF", "WEBP", "GIF")]
    files += [black_png(13_500, 13_500), black_png(150_000, 700), rgb_png(PIXELS, before=text)]
    flat = Image.new("RGB", (3300, 3300))
    files += [black_png(13_000, 13_000), encoded(flat, "WEBP", method=0)]
    files += [encoded(flat, "JPEG", progressive=True)]
    for number, data in enumerate(files):
        (tmp_path / str(number)).write_bytes(data)
    outcomes = run_capped(
        "from pipeline.images.decode import SampleError, decode_image",
        """
        for path in sys.argv[1:]:
            try:
                print(decode_image(open(path, "rb").read()).mode)
            except (SampleError, MemoryError) as error:
                print(getattr(error, "reason", "MemoryError"))
        """,
        60,
        *(tmp_path / str(number) for number in range(len(files))),
    )
    # The last three are within the limits, so lack of memory is not their fault.
    assert outcomes == [*["too_large"] * 6, "extreme_aspect", "RGB", *["MemoryError"] * 3]
