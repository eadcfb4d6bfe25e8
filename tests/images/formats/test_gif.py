import io
import struct

import pytest
from PIL import Image

from tests.support.pictures import encoded, noise, outcome


@pytest.mark.parametrize("ending", [b"\0", b";", b"", b"\0\0\0;", b"\0GIF89a"])
def test_the_pixels_may_be_followed_by_anything(ending):
    data = encoded(noise(), "GIF")
    assert outcome(data[:-2] + ending) == Image.open(io.BytesIO(data)).convert("RGB").tobytes()


@pytest.mark.parametrize("options", [{}, {"transparency": 3}])
def test_a_frame_may_cover_a_part_of_its_screen(options):
    data = bytearray(encoded(noise(), "GIF", **options))
    struct.pack_into("<HH", data, 6, 40, 30)
    struct.pack_into("<HH", data, data.index(b",\0\0\0\0\x18\0") + 1, 5, 7)
    shown = Image.open(io.BytesIO(data)).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", (40, 30), "white"), shown).convert("RGB")
    assert outcome(bytes(data)) == expected.tobytes()
