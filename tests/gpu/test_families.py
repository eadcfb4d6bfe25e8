"""Each family on the device, against its library's float32 result on the CPU."""

import numpy as np
import pytest
import torch

from pipeline.model.families import LIBRARY_FAMILIES, locate_encoder
from pipeline.model.spec import LoadOptions
from pipeline.resources import Resources
from tests.support.checkpoints import flat, noise_images
from tests.support.families import DISCRETE, NAMES, encode_with, library_of, overflowing_vae

pytestmark = pytest.mark.gpu

IMAGES = noise_images([(8, 8), (6, 10), (8, 8), (10, 6), (8, 8)])


def require(name):
    library = pytest.importorskip(library_of(name))
    classes = (each.class_name for each in LIBRARY_FAMILIES if name in (each.name, each.class_name))
    if not hasattr(library, needed := next(classes, "GlmImageModel")):
        pytest.skip(f"{library.__name__} {library.__version__} has no {needed}")


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("name", NAMES)
def test_mixed_shapes_give_the_librarys_result_and_the_same_again(family, name, precision):
    require(name)
    reference, options = family(name), LoadOptions(precision, compile=False)
    with locate_encoder(str(reference.folder)).load(Resources(device="cuda"), options) as encoder:
        found, again = (flat(encoder.encode_pixels(IMAGES).ids) for _ in range(2))
        is_exact = encoder.details["precision"] == "fp32"
    wanted = flat(map(reference.encode, IMAGES))
    assert encoder.device.type == "cuda" and np.array_equal(found, again)
    if name in DISCRETE:
        assert is_exact or name == "glm-image"
        assert (found == wanted).mean() >= (0.998 if is_exact else 0.97)
    else:
        error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
        assert error < (0.0005 if is_exact else 0.01)


def test_latents_that_overflow_are_computed_again(family, tmp_path):
    require("AutoencoderKL")
    images = overflowing_vae(family("AutoencoderKL").folder, tmp_path / "vae")
    half = encode_with(tmp_path / "vae", images, "cuda", precision="fp16")
    assert half.widened == 1
    np.testing.assert_allclose(half.ids, encode_with(tmp_path / "vae", images).ids, atol=0.02)


@pytest.mark.parametrize("name", ["emu3", "janus", "vqmodel", "AutoencoderKL"])
def test_a_decoder_runs_on_the_device(family, name):
    require(name)
    decode = locate_encoder(str(family(name).folder)).load_decoder()
    drawn = decode(family(name).encode(IMAGES[1]))
    assert drawn.shape == IMAGES[1].shape and drawn.std() > 0


class Brightness:
    version, patch_size, codebook_size = "1", 16, 256

    def __init__(self, model, device):
        self.device = device

    def encode(self, pixels):
        assert pixels.device == self.device and pixels.is_cuda
        return pixels[:, 0, ::16, ::16].to(torch.int32)


def test_a_users_class_gets_its_pixels_on_the_device():
    spec = locate_encoder(None, "tests.gpu.test_families:Brightness")
    with spec.load(Resources(device="cuda"), LoadOptions()) as encoder:
        found = encoder.encode_pixels(IMAGES).ids
    assert np.array_equal(flat(found), flat(image[::16, ::16, 0] for image in IMAGES))
