"""A TIFF gives its clean twin's pixels or is unsupported. tifffile writes the variants."""

import io
import itertools
import struct

import numpy as np
import pytest
import tifffile

from pipeline.errors import SampleError
from pipeline.images.decode import count_pages, decode_image, read_header
from tests.support.pictures import encoded, noise, outcome, stored_for

COLOUR, ALPHA = noise(20, 18), noise(20, 18, 1, seed=1)[..., None]
SAMPLES = {
    "minisblack": (COLOUR[..., :1], COLOUR[..., :1]),
    "miniswhite": (255 - COLOUR[..., :1], COLOUR[..., :1]),
    "rgb": (COLOUR, COLOUR),
    "separated": (np.dstack([255 - COLOUR, 0 * ALPHA]), COLOUR),
}
NUMBERS = {
    "uint8": lambda values: values,
    "uint16": lambda values: values.astype(np.uint16) * 256 + 77,
    "uint32": lambda values: values.astype(np.uint32) * 0x01010101,
    "int8": lambda values: (values.astype(int) - 128).astype(np.int8),
    "float16": lambda values: (values / 255).astype(np.float16),
    "float32": lambda values: (values / 255).astype(np.float32),
}
LAYOUTS = [
    dict(zip(("planarconfig", "compression", "byteorder", "tile"), each, strict=True))
    for each in itertools.product(("contig", "separate"), (None, "zlib"), "<>", (None, (16, 16)))
]
# These are read with every layout, if their samples are not in separate planes.
USUAL = {("rgb", "uint8", 2), ("rgb", "uint16", 2), ("minisblack", "uint8", 2)}
USUAL |= {(space, "uint8", None) for space in SAMPLES} | {("minisblack", "uint16", None)}


def tiff(*pages, **file_options):
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer, **file_options) as writer:
        for values, options in pages:
            writer.write(values, metadata=None, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("number", NUMBERS)
@pytest.mark.parametrize("space", SAMPLES)
def test_each_variant_gives_its_twin_or_is_unsupported(space, number):
    for extra, layout in itertools.product((None, 0, 2), LAYOUTS):
        (values, twin), options = SAMPLES[space], {"photometric": space, **layout}
        if extra is not None:
            values, options["extrasamples"] = np.dstack([values, ALPHA]), [extra]
        if extra:
            twin = twin * (ALPHA / 255) + 255 - ALPHA
        if values.shape[2] == 1:
            values, options["planarconfig"] = values[..., 0], None
        elif layout["planarconfig"] == "separate":
            values = values.transpose(2, 0, 1)
        order = options.pop("byteorder")
        found = outcome(tiff((NUMBERS[number](values), options), byteorder=order))
        if isinstance(found, bytes):
            error = np.abs(np.frombuffer(found, np.uint8).reshape(18, 20, 3) - twin.astype(float))
            assert error.max() < 1, (extra, layout)
        else:
            assert found == "unsupported_image", (extra, layout)
            assert (space, number, extra) not in USUAL or layout["planarconfig"] == "separate"


def test_one_sample_in_separate_planes_is_an_ordinary_image():
    grey = noise(channels=1)
    data = tiff((255 - grey, {"photometric": "miniswhite"}))
    unit = data.index(struct.pack("<HHI", 296, 3, 1))
    planar = data[:unit] + struct.pack("<HHII", 284, 3, 1, 2) + data[unit + 12 :]
    assert outcome(planar) == np.repeat(grey, 3).tobytes()


def test_rare_layouts_are_unsupported():
    plain = tiff((COLOUR, {}))
    webp = plain.replace(struct.pack("<HHIH", 259, 3, 1, 1), struct.pack("<HHIH", 259, 3, 1, 50001))
    raw_photo = tiff((COLOUR[::2, ::2], {"subfiletype": 1, "subifds": 1}), (COLOUR, {}))
    for data in webp, raw_photo, tiff((COLOUR, {}), bigtiff=True, byteorder=">"):
        assert outcome(data) == "unsupported_image"


def test_a_missing_strip_is_missing_pixels():
    data = tiff((COLOUR, {"rowsperstrip": 6}))
    fewer = data.replace(struct.pack("<HHI", 273, 4, 3), struct.pack("<HHI", 273, 4, 2))
    assert (outcome(data), outcome(fewer)) == (COLOUR.tobytes(), "truncated_image")


def test_a_jpeg_strip_that_ends_in_zeros_is_missing_pixels():
    data = encoded(noise(64, 64), "TIFF", compression="jpeg")
    (page,) = tifffile.TiffFile(io.BytesIO(data)).pages
    end = page.dataoffsets[0] + page.databytecounts[0]
    assert isinstance(outcome(data), bytes)
    assert outcome(data[: end - 500] + bytes(500) + data[end:]) == "truncated_image"


@pytest.mark.parametrize("bigtiff", [False, True])
def test_each_page_is_decoded_by_its_own_tags_and_previews_are_no_pages(bigtiff):
    grey, turned = noise(7, 9, 1), [(274, "H", 1, 6, False)]
    data = tiff(
        (COLOUR[::4, ::4], {"subfiletype": 1}),
        (COLOUR, {"compression": "zlib"}),
        (COLOUR.astype(np.int8), {"photometric": "rgb"}),
        (stored_for(grey, 6), {"extratags": turned}),
        (COLOUR[::2, ::2], {"subfiletype": 1}),
        bigtiff=bigtiff,
    )
    assert count_pages(data) == read_header(data).pages == 3
    assert np.array_equal(decode_image(data), COLOUR)
    with pytest.raises(SampleError, match="unsupported_image"):
        decode_image(data, page=1)
    assert read_header(data, page=2).size == (7, 9)
    assert decode_image(data, page=2).tobytes() == np.repeat(grey, 3).tobytes()
    for page in (3, -1):
        with pytest.raises(IndexError, match="no page"):
            decode_image(data, page=page)


@pytest.mark.parametrize("data", [b"", b"II*\0", encoded(COLOUR, "GIF")])
def test_anything_else_counts_as_one_page(data):
    assert count_pages(data) == 1


def test_a_page_that_a_cut_took_away_is_counted_and_truncated():
    data = tiff((COLOUR, {}), (255 - COLOUR, {}))
    cut = data[: data.index(COLOUR.tobytes()) + COLOUR.size]
    assert count_pages(cut) == read_header(cut).pages == 2
    assert outcome(cut) == COLOUR.tobytes()
    with pytest.raises(SampleError, match="truncated_image"):
        decode_image(cut, page=1)
