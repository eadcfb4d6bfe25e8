import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pipeline.images import phash
from pipeline.images.arrays import ArrayImage, empty_pixels
from pipeline.images.decode import OpenImage
from pipeline.images.phash import perceptual_hash
from tests.support.pictures import encoded, in_two_passes, noise, stored_for


def scene(seed):
    return in_two_passes(Image.fromarray(noise(9, 7, seed=seed)), (400, 300))


def as_array_image(pixels, orientation=1):
    stored = empty_pixels(pixels.shape[1::-1])
    stored[:] = pixels
    return ArrayImage(stored, orientation)


def test_stored_hashes_stay_valid():
    assert perceptual_hash(scene(0)) == 0x90CE7DDAC0F8CC25


def test_the_bits_are_the_cosine_waves_above_their_median():
    grey = noise(16, 16).sum(axis=2)
    frequencies = np.arange(8)[:, None]
    cosines = np.cos(np.pi * frequencies * (np.arange(16) + 0.5) / 16) * np.sinc(frequencies / 32)
    waves = cosines @ (grey - grey.mean()) @ cosines.T
    bits = "".join(str(int(bit)) for bit in (waves > np.median(waves)).ravel())
    assert perceptual_hash(Image.fromarray(noise(16, 16))) == int(bits, 2)


@given(st.integers(1, 400), st.integers(1, 60))
def test_the_hash_does_not_depend_on_the_pixels_memory_or_on_the_kernel(width, height):
    pixels = noise(width, height)
    found = {perceptual_hash(Image.fromarray(pixels)), perceptual_hash(as_array_image(pixels))}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(phash, "kernels", lambda: None)
        assert found == {perceptual_hash(Image.fromarray(pixels))}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_hash_is_the_upright_images(orientation):
    pixels = noise(64, 48)
    turned = as_array_image(stored_for(pixels, orientation), orientation)
    assert perceptual_hash(turned) == perceptual_hash(Image.fromarray(pixels))


def test_one_colour_is_zero():
    assert perceptual_hash(Image.new("RGB", (333, 77), (200, 10, 90))) == 0


def test_most_copies_share_a_hash_and_other_images_are_far_from_it():
    scenes = [scene(seed) for seed in range(20)]
    hashes = [perceptual_hash(image) for image in scenes]
    for size, quality in ((400, 300), 75), ((250, 188), 90):
        copies = (encoded(in_two_passes(image, size), "JPEG", quality=quality) for image in scenes)
        found = [perceptual_hash(OpenImage(data).decode()) for data in copies]
        assert sum(a == b for a, b in zip(found, hashes, strict=True)) >= 16
    assert min((a ^ b).bit_count() for a in hashes for b in hashes if a is not b) > 10
