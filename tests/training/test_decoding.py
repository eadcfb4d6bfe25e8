"""Latents, packed sequences and samples without an image."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline import TokenDataset
from pipeline.output.codec import PackedSequence, encode_grid
from tests.support.corpus import image_bytes, write_tar
from tests.support.operating import tokenize
from tests.support.packing import edit_manifest
from tests.support.training import CODES, grid_members, write_output

SCALING = {"latent_patch": 1, "latent_shift": [0.5], "latent_scale": [2.0]}


def latent_output(folder, arrays, scaling=SCALING, name="latents", views=("exact",)):
    samples = {n: encode_grid(name, a, {"source": "jpg"}, None) for n, a in enumerate(arrays)}
    recipe = {"views": views, "model_config": scaling}
    return edit_manifest(
        write_output(folder, {"a.tar": samples}), codebook_size=None, recipe=recipe
    )


def constant(mean, deviation, shape=(4, 32, 32)):
    return np.stack([np.full(shape, mean), np.full(shape, deviation)])


def test_latents_are_drawn_from_their_distribution_and_scaled(tmp_path):
    (sample,) = TokenDataset(latent_output(tmp_path, [constant(3, 0.25)]))
    latents = sample["latents"]
    assert set(sample) == {"__key__", "__shard__", "latents", "latents.json"}
    assert (latents.shape, latents.dtype) == ((4, 32, 32), torch.float32)
    assert latents.mean().item() == pytest.approx((3 - 0.5) * 2, abs=0.03)
    assert latents.std().item() == pytest.approx(0.25 * 2, abs=0.03)


def test_a_runs_own_latents_are_spread_as_the_vae_says(tmp_path, family):
    vae, image = family("AutoencoderKL"), image_bytes(0, (128, 128), "PNG")
    write_tar(tmp_path / "in/a.tar", {"k.png": image})
    (sample,) = TokenDataset(tokenize(tmp_path / "in", vae.folder, view="exact"))
    mean, deviation = vae.encode(np.asarray(Image.open(io.BytesIO(image))))
    drawn = sample["latents"].numpy() / vae.model.config.scaling_factor
    noise = (drawn + vae.model.config.shift_factor - mean) / deviation
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.08)


def test_a_draw_follows_from_the_seed_the_epoch_and_the_sample_alone(tmp_path):
    latent_output(tmp_path, [constant(0, 1, (1, 2, 2))] * 4)

    def draws(epoch=0, **options):
        dataset = TokenDataset(tmp_path, **options)
        dataset.set_epoch(epoch)
        return {(s["__key__"], *s["latents"].flatten().tolist()) for s in dataset}

    assert draws() == draws(shuffle=True) > draws(rank=1, world_size=2)
    assert len({each[1:] for each in draws() | draws(epoch=1) | draws(seed=1)}) == 12


def test_a_stored_mean_is_only_scaled_and_a_batch_is_padded(tmp_path):
    wide, tall = np.arange(8).reshape(1, 1, 2, 4), np.ones((1, 1, 4, 2))
    scaling = {"latent_patch": 2, "latent_shift": [0, 0, 0, 1], "latent_scale": [1, 1, 1, 10]}
    latent_output(tmp_path, [wide, tall], scaling, "hi.latents", ["hi=exact", "lo=square:8"])
    (batch,) = TokenDataset(tmp_path, view="hi", batch_size=2)
    assert batch["latents"].shape == (2, 4, 2, 2)
    assert batch["latents"][0, :, 0].tolist() == [[0, 2], [1, 3], [4, 6], [40, 60]]
    assert batch["latents.mask"].int().tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    by_shape = TokenDataset(tmp_path, view="hi", batch_size=2, by_shape=True)
    assert sorted(each["latents"].shape for each in by_shape) == [(1, 4, 1, 2), (1, 4, 2, 1)]


def test_a_pack_gives_its_vocabulary_and_its_loss_mask(tmp_path):
    ids, learnt = np.array([5, 6, 1], "<u4"), np.array([False, True, False])
    sequence = PackedSequence(ids, ids, ids, [], learnt).encode()
    edit_manifest(
        write_output(tmp_path, {"a.tar": {0: sequence, 1: sequence}}),
        kind="packed",
        recipe={"image_token_offset": 1000, "pad_token_id": 1},
    )
    dataset = TokenDataset(tmp_path, batch_size=2)
    assert (dataset.vocab_size, dataset.image_token_offset) == (1000 + CODES, 1000)
    assert dataset.pad_token_id == 1
    (batch,) = dataset
    assert batch["loss_mask"].dtype == torch.bool
    assert batch["loss_mask"].tolist() == [learnt.tolist()] * 2


def test_samples_without_an_image_come_with_the_others(tmp_path):
    image = {"txt": b"a", **grid_members("tokens", np.array([[7]]))}
    write_output(tmp_path, {"a.tar": dict(enumerate([{"txt": b"b"}, image, {"txt": b"c"}]))})
    mixed, text_only = TokenDataset(tmp_path, batch_size=2)
    assert mixed["tokens.mask"].tolist() == [[[False]], [[True]]]
    assert text_only == {"txt": ["c"], "__key__": ["2"], "__shard__": ["a.tar"]}
