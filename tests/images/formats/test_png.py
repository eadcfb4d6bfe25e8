import struct
import zlib

import numpy as np
import pytest

from tests.support.pictures import PNG_SIGNATURE, noise, outcome, png_chunk, raw_png


@pytest.mark.parametrize(("depth", "colour_type", "row"), [(1, 0, 2), (8, 2, 27), (16, 6, 72)])
def test_rows_that_end_early_are_missing_and_black_ones_are_not(depth, colour_type, row):
    rows = [b"\xff" * row] * 4
    assert isinstance(outcome(raw_png((9, 5), depth, colour_type, [*rows, bytes(row)])), bytes)
    short = raw_png((9, 5), depth, colour_type, rows)
    assert outcome(short) == "truncated_image"
    assert outcome(short, allow_truncated=True)[: 4 * 27] == b"\xff" * 4 * 27


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (9, 7), (16, 9)])
def test_an_interlaced_image_needs_every_row_of_its_last_pass(size):
    grey = noise(*size, channels=1)
    passes = grey[::8, ::8], grey[::8, 4::8], grey[4::8, ::4], grey[::4, 2::4]
    passes += grey[2::4, ::2], grey[::2, 1::2], grey[1::2]
    rows = [b"\0" + row.tobytes() for each in passes if each.size for row in each]

    def interlaced(rows):
        header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", *size, 8, 0, 0, 0, 1))
        pixels = png_chunk(b"IDAT", zlib.compress(b"".join(rows)))
        return PNG_SIGNATURE + header + pixels + png_chunk(b"IEND", b"")

    assert outcome(interlaced(rows)) == np.repeat(grey, 3).tobytes()
    assert outcome(interlaced(rows[:-1])) in ("truncated_image", "corrupt_image")


@pytest.mark.parametrize("missing", [12, 16, 20])
def test_the_end_chunk_and_the_checksums_may_be_missing(missing):
    data = raw_png((4, 1), 8, 0, [b"\1\2\3\4"])
    assert outcome(data[:-missing]) == outcome(data) == bytes(np.repeat([1, 2, 3, 4], 3).tolist())
