import pickle

import numpy as np
import pytest
from PIL import Image

from pipeline.images.arrays import ArrayImage, empty_pixels, pixels_of
from tests.support.pictures import noise, stored_for

LARGE = 3000, 2000


def test_large_memory_is_recycled_only_when_its_last_view_is_gone():
    first = empty_pixels(LARGE)
    address, view = first.ctypes.data, first[::-1, 5:].swapaxes(0, 1)
    view[:] = 7
    del first
    second = empty_pixels(LARGE)
    assert not np.shares_memory(second, view)
    del view
    third = empty_pixels((2900, 2000))
    assert third.ctypes.data == address
    assert third[1, 0, 0] == 7  # Fresh pages would be zero.


def test_an_image_of_several_bands_is_copied_whole():
    pixels = noise(1100, 1000)
    assert np.array_equal(pixels_of(Image.fromarray(pixels)), pixels)


def test_an_array_image_is_an_image_and_follows_its_edits():
    pixels = pixels_of(Image.fromarray(noise()))
    assert np.shares_memory(pixels_of(ArrayImage(pixels)), pixels)
    assert np.array_equal(pickle.loads(pickle.dumps(ArrayImage(pixels))), pixels)
    assert np.array_equal(ArrayImage(pixels).crop((1, 2, 5, 6)), pixels[2:6, 1:5])
    image = ArrayImage(pixels)
    image.paste((1, 2, 3), (0, 0, 1, 1))
    assert pixels_of(image)[0, 0].tolist() == [1, 2, 3]
    assert np.array_equal(pixels, noise())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_array_and_pillow_turn_an_image_alike(orientation):
    image = ArrayImage(stored_for(noise(), orientation), orientation)
    assert image.size == (24, 16)
    assert np.array_equal(pixels_of(image), noise())
    assert np.array_equal(image, noise())
