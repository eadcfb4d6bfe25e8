import shutil

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pipeline.errors import ShardError
from pipeline.model.families import locate_encoder
from pipeline.model.spec import LoadOptions
from pipeline.output.codec import scale_latents
from pipeline.resources import Resources
from tests.support.checkpoints import noise_images, torch_setting
from tests.support.families import NAMES, VAES, edited_weights, encode_with, overflowing_vae

(IMAGE,) = noise_images([(2, 4)])


def flops_of(work):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        result = work()
    return counter.get_total_flops(), result


@pytest.mark.parametrize("name", NAMES[1:])
def test_the_drivers_costs_are_the_real_ones(family, name):
    spec = locate_encoder(str(family(name).folder))
    with spec.load(Resources(device="cpu"), LoadOptions()) as encoder:
        ours, (result,) = flops_of(lambda: encoder.encode_pixels([IMAGE]).ids)
    assert spec.flops(result.shape[-2:]) == pytest.approx(ours, rel=0.05)
    assert spec.stored_bytes(result.shape[-2:]) == 2 * result.size
    saving = {"emu3": 3.9, "AutoencoderKLQwenImage": 2.5}.get(name, 0.99)
    assert flops_of(lambda: family(name).encode(IMAGE))[0] > saving * ours


def test_scoring_in_chunks_changes_no_id(family, monkeypatch):
    monkeypatch.setattr("pipeline.model.library.network._MOST_SCORES", {"cpu": 0})
    images = noise_images([(5, 7)] * 3)
    found = encode_with(family("emu3").folder, images).ids
    assert np.array_equal(found, family("emu3").encode_batch(images))


def test_janus_compares_unit_vectors_whatever_the_lengths_in_its_codebook(family, tmp_path):
    family("janus").model.save_pretrained(tmp_path)
    with edited_weights(tmp_path) as tensors:
        tensors["quantize.embedding.weight"] *= torch.linspace(0.1, 9, 256)[:, None]
    assert np.array_equal(encode_with(tmp_path, [IMAGE]).ids[0], family("janus").encode(IMAGE))


@pytest.mark.parametrize("name", VAES)
def test_the_recipe_scales_latents_as_the_denoiser_wants(family, name):
    model, z = family(name).model, torch.from_numpy(family(name).encode(IMAGE)[:1])
    config = model.config
    if name == "AutoencoderKLFlux2":
        wanted = model.bn(torch.nn.functional.pixel_unshuffle(z, 2))
    elif name == "AutoencoderKLQwenImage":
        mean, std = (
            torch.tensor(config[key])[:, None, None] for key in ("latents_mean", "latents_std")
        )
        wanted = (z - mean) / std
    else:
        wanted = (z - config.get("shift_factor", 0)) * config.scaling_factor
    recipe = locate_encoder(str(family(name).folder)).describe()
    np.testing.assert_allclose(scale_latents(z[0].numpy(), recipe), wanted[0], atol=1e-5)


def test_statistics_in_bfloat16_are_read_without_torch(family, tmp_path):
    folder = shutil.copytree(family("AutoencoderKLFlux2").folder / "vae", tmp_path / "vae")
    with edited_weights(folder) as tensors:
        mean = tensors["bn.running_mean"] = tensors["bn.running_mean"].bfloat16()
    assert locate_encoder(str(folder)).describe()["latent_shift"] == mean.tolist()


@pytest.mark.parametrize("name", ["emu3", "janus", "vqmodel", *VAES])
@torch.no_grad()
def test_a_reconstruction_is_the_librarys(family, name):
    reference, image = family(name), IMAGE[:, :32]
    model, grid, x = reference.model, reference.encode(image), reference.normalised([image])
    if name in ("emu3", "janus"):
        ids = torch.from_numpy(grid[None])
        wanted = model.decode(ids.flatten(1) if name == "janus" else ids)
    else:
        wanted = model(x[:, :, None] if "Qwen" in name else x).sample.view(x.shape)
    wanted = (wanted if name == "vqmodel" else wanted / 2 + 0.5).clamp(0, 1) * 255
    found = locate_encoder(str(reference.folder)).load_decoder()(grid)
    assert np.abs(found - wanted[0].permute(1, 2, 0).numpy()).max() < 0.6


def test_only_the_image_that_overflows_is_computed_again_in_float32(family, tmp_path):
    images = overflowing_vae(family("AutoencoderKL").folder, tmp_path / "vae")
    half, exact = (encode_with(tmp_path / "vae", images, precision=p) for p in ("fp16", "fp32"))
    assert (half.widened, exact.widened) == (1, 0)
    np.testing.assert_allclose(half.ids, exact.ids, atol=0.02)


def test_ids_of_features_that_overflow_are_computed_again(family, tmp_path):
    family("chameleon").model.save_pretrained(tmp_path)
    with edited_weights(tmp_path) as tensors:
        tensors["encoder.conv_in.weight"] *= 1e7
    half, exact = (encode_with(tmp_path, [IMAGE], precision=p) for p in ("fp16", "fp32"))
    assert half.widened == 1 and np.array_equal(half.ids, exact.ids)


def test_latents_that_float16_cannot_store_are_an_error(family, tmp_path):
    folder = shutil.copytree(family("AutoencoderKL").folder / "vae", tmp_path / "vae")
    with edited_weights(folder) as tensors:
        tensors["quant_conv.bias"][0] = 1e6
    with pytest.raises(ShardError, match="not_finite"):
        encode_with(folder, [IMAGE])


def test_tf32_is_off_while_an_encoder_is_loaded_and_restored_after(family):
    with locate_encoder(str(family("vqmodel").folder)).load(Resources(), LoadOptions()):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("settings", "value"), [(torch.backends, "tf32"), (torch.backends.cudnn.conv, "ieee")]
)
def test_tf32_is_off_in_a_program_that_sets_fp32_precision(family, settings, value):
    spec, conv = locate_encoder(str(family("janus").folder)), torch.backends.cudnn.conv
    with torch_setting(settings, "fp32_precision", value):
        with spec.load(Resources(device="cpu"), LoadOptions()):
            assert (conv.fp32_precision, torch.backends.cudnn.allow_tf32) == ("ieee", False)
        assert conv.fp32_precision == value
    torch.backends.cudnn.allow_tf32 = True  # PyTorch's default, in both of its switches.
