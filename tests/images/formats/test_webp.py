import io
import struct

from PIL import Image

from tests.support.pictures import encoded, noise, outcome


def test_a_flat_images_own_zeros_are_no_filling():
    image = Image.new("RGB", (900, 900), "white")
    image.paste(Image.fromarray(noise(32, 32)))
    data = encoded(image, "WEBP")
    assert data.endswith(bytes(16))
    assert outcome(data) == Image.open(io.BytesIO(data)).tobytes()


def test_zeros_that_only_pad_the_pixel_data_do_not_matter():
    data = encoded(noise(), "WEBP")
    coded = data[20:] + bytes(100)
    padded = struct.pack("<4sI8sI", b"RIFF", len(coded) + 12, b"WEBPVP8 ", len(coded)) + coded
    assert outcome(padded) == Image.open(io.BytesIO(data)).tobytes()
