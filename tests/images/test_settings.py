"""A program's own Pillow settings and ours do not meet."""

import io
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    ImageFile,
    PngImagePlugin,
    TiffImagePlugin,
)

from pipeline.errors import SampleError
from pipeline.images.decode import ImageLimits, decode_image
from pipeline.images.views import View
from tests.support.pictures import black_png, encoded, exif_with, noise, raw_png

JPEG = encoded(noise(64, 64), "JPEG")
CUT = JPEG[: len(JPEG) // 2]


def outcome(data, allow_truncated=False):
    try:
        image = decode_image(data, ImageLimits(allow_truncated=allow_truncated))
    except SampleError as error:
        return error.reason
    return View("", "square", 32).apply(image, 16)[0].tobytes()


def test_the_programs_settings_do_not_change_our_results(monkeypatch):
    files = [encoded(noise(), format) for format in ("PNG", "WEBP", "GIF", "TIFF")]
    short_exif = encoded(noise(), "JPEG", exif=exif_with(6).tobytes()[:-6])
    files += [short_exif, CUT]
    expected = [outcome(data) for data in files]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(Image, "OPEN", {})
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with warnings.catch_warnings(action="error"):
        assert [outcome(data) for data in files] == expected
    assert [type(each) for each in expected] == [*[bytes] * 5, str]


THEIRS = [
    (Image, "MAX_IMAGE_PIXELS", 10),
    (ImageFile, "LOAD_TRUNCATED_IMAGES", True),
    (ImageFile, "MAXBLOCK", 100),
    (AvifImagePlugin, "DECODE_CODEC_CHOICE", "no such codec"),
    (AvifImagePlugin, "DEFAULT_MAX_THREADS", 3),
    (BmpImagePlugin, "USE_RAW_ALPHA", True),
    (GifImagePlugin, "LOADING_STRATEGY", GifImagePlugin.LoadingStrategy.RGB_ALWAYS),
    (TiffImagePlugin, "READ_LIBTIFF", True),
]


def test_each_format_gives_the_same_under_any_settings_and_leaves_them_alone(monkeypatch):
    formats = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JXL"
    files = [encoded(noise(64, 48), format) for format in formats]
    files += [data[: len(data) * 2 // 3] for data in files]
    files += [
        encoded(noise(channels=4), "BMP"),
        encoded(noise(), "GIF", disposal=2, transparency=0),
    ]
    files += [encoded(noise(), "TIFF", compression="tiff_lzw"), black_png(2100, 2100)]
    files += [raw_png((2, 2), 8, 0, [b"\1\1\x09\1\1"])]  # The second row's filter does not exist.
    cases = [(data, allowed) for data in files for allowed in (False, True)]
    block_size = Image.core.get_block_size()
    expected = [outcome(*case) for case in cases]
    assert expected[-1] == "corrupt_image"
    for module, name, value in THEIRS:
        monkeypatch.setattr(module, name, value)
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda case: outcome(*case), cases)) == expected
    assert [getattr(module, name) for module, name, _ in THEIRS] == [each[2] for each in THEIRS]
    assert Image.core.get_block_size() == block_size == 16 << 20
    assert [name for name in sys.modules if name.endswith("PIL.Image")] == ["PIL.Image"]


def test_our_settings_do_not_change_the_programs():
    assert isinstance(outcome(CUT, allow_truncated=True), bytes)
    with pytest.raises(OSError, match="truncated"):
        Image.open(io.BytesIO(CUT)).load()
    with pytest.raises(Image.DecompressionBombError):
        Image.new("1", (1, 1)).crop((0, 0, 20_000, 20_000))
    assert PngImagePlugin.MAX_TEXT_CHUNK == 1 << 20


def test_strict_and_lenient_decodes_run_side_by_side():
    allowed = [False, True] * 200
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(outcome, [CUT] * len(allowed), allowed))
    assert found == ["truncated_image", outcome(CUT, allow_truncated=True)] * 200
