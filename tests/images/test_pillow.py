"""A program's own Pillow settings and ours do not meet."""

import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image, ImageFile, PngImagePlugin

from pipeline.errors import SampleError
from pipeline.images.decode import ImageLimits, decode_image
from pipeline.images.views import View
from tests.support.pictures import encoded, exif_with, noise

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
