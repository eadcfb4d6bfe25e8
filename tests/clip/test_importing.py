import json
import logging
from fractions import Fraction

import numpy as np
import open_clip
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import SiglipModel

from pipeline.clip.importing.checkpoint import import_clip, load_clip_weights
from pipeline.clip.loading import load_clip
from pipeline.errors import UsageError
from tests.support.clip import TEXTS, by_open_clip, pictures, unit
from tests.support.clip_layouts import (
    apple_b_features,
    apple_checkpoint,
    big_vision_arrays,
    build,
    mobileclip_architecture,
    siglip_architecture,
)

APPLE = "image_encoder.model."
IMAGE_BLOCK = "img/Transformer/encoderblock"
ATTENTION = "MultiHeadDotProductAttention_0"


@pytest.fixture(scope="module")
def original(tiny_siglip):
    return SiglipModel.from_pretrained(tiny_siglip)


@pytest.fixture(scope="module")
def apple():
    return {
        name: apple_checkpoint(mobileclip_architecture(f"MobileCLIP-{name}"))
        for name in ("S1", "S2", "B")
    }


@pytest.fixture
def save(tmp_path):
    """Saves under one name without a suffix, since the content alone must tell the kind."""

    def write(tensors):
        with open(tmp_path / "checkpoint", "wb") as file:
            if any(isinstance(value, np.ndarray) for value in tensors.values()):
                np.savez(file, **tensors)
            else:
                torch.save(tensors, file)
        return tmp_path / "checkpoint"

    return write


@pytest.fixture
def imported(tmp_path, save):
    def run(tensors, architecture, **options):
        (tmp_path / "arch.json").write_text(json.dumps(architecture))
        import_clip(save(tensors), tmp_path / "arch.json", tmp_path / "out", **options)
        return tmp_path / "out"

    return run


def plain_pixels(side, filter):
    images = [picture.resize((side, side), filter) for picture in pictures()]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("layout", [{}, {"stacked": True, "root": "params/"}])
def test_big_vision_gives_the_originals_embeddings_here_and_in_open_clip(
    original, tiny_siglip, imported, layout
):
    arrays = big_vision_arrays(original, **layout) | {"chrono/accum_examples": np.int64(7)}
    folder = imported(arrays, siglip_architecture(), tokenizer=str(tiny_siglip))
    by_pillow = unit(original.get_image_features(plain_pixels(32, 3) * 2 - 1).pooler_output)
    reference, model = load_clip(tiny_siglip, device="cpu"), load_clip(folder, device="cpu")

    images, texts = by_open_clip(folder, pictures(), TEXTS)

    assert_allclose(model.embed_images(pictures()), reference.embed_images(pictures()), atol=2e-6)
    assert_allclose(images, by_pillow, atol=2e-6)
    for got in texts, model.embed_texts(TEXTS):
        assert_allclose(got, reference.embed_texts(TEXTS), atol=2e-6)
    assert (model.logit_scale, model.logit_bias) == (reference.logit_scale, reference.logit_bias)


def test_big_vision_loads_into_an_existing_model_with_its_gelu_and_preprocessing(original, save):
    model = build(siglip_architecture())
    pixels, ids = plain_pixels(32, 3), torch.arange(16)[None]

    load_clip_weights(model, save(big_vision_arrays(original)))

    images, texts = original.get_image_features(pixels), original.get_text_features(ids)
    assert_allclose(unit(model.encode_image(pixels)), unit(images.pooler_output), atol=2e-6)
    assert_allclose(unit(model.encode_text(ids)), unit(texts.pooler_output), atol=2e-6)
    config = open_clip.get_model_preprocess_cfg(model)
    assert (config["mean"], config["std"], config["resize_mode"]) == (
        (0.5,) * 3,
        (0.5,) * 3,
        "squash",
    )


@pytest.mark.parametrize(
    ("layout", "change", "image", "message"),
    [
        ({}, {}, {"depth": 1}, f"16 unused .{IMAGE_BLOCK}_1/"),
        ({"stacked": True}, {}, {"depth": 1}, r"is \(2, .* and not \(1, "),
        ({}, {}, {"depth": 3}, f"16 missing .{IMAGE_BLOCK}_2/"),
        (
            {},
            {},
            {"num_heads": 4},
            rf"{ATTENTION}/out/kernel is \(2, 16, 32\) and not \(4, 8, 32\)",
        ),
        ({}, {}, {"img_size": 64}, "img/pos_embedding is"),
        ({}, {"txt/head/bias": np.ones(1)}, {}, r"txt/head/bias is \(1,\) and not \(32,\)"),
        ({}, {"img/head/kernel": np.ones((32, 32))}, {}, "1 unused .img/head/kernel"),
        ({}, {"t": np.ones(2)}, {}, r"t is \(2,\)"),
        ({}, {"t": np.zeros(1, "V2")}, {}, "not a float type"),
        ({}, {"t": np.array([Fraction(1)])}, {}, "allow_pickle=False"),
    ],
)
def test_a_big_vision_file_that_does_not_fit_exactly_changes_nothing(
    original, save, layout, change, image, message
):
    model = build(siglip_architecture(**image))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(UsageError, match=message):
        load_clip_weights(model, save(big_vision_arrays(original, **layout) | change))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_a_patch_kernel_is_resampled_and_that_is_reported(original, save, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pipeline"), "propagate", True)
    model = build(siglip_architecture(img_size=64, patch_size=16))

    load_clip_weights(model, save(big_vision_arrays(original)))

    assert "resampled from 8×8 to 16×16" in caplog.text
    small = plain_pixels(32, 3)
    large = torch.nn.functional.interpolate(small, scale_factor=2, mode="bilinear")
    want = unit(original.get_image_features(small).pooler_output)
    assert (unit(model.encode_image(large)) * want).sum(axis=1).min() > 0.99


def test_a_tokenizer_of_another_vocabulary_is_refused(original, tiny_siglip, imported, tmp_path):
    architecture = siglip_architecture()
    architecture["text_cfg"]["vocab_size"] = 99
    arrays = big_vision_arrays(original) | {"txt/Embed_0/embedding": np.ones((99, 32))}
    with pytest.raises(UsageError, match="has 16 ids, and the model has 99"):
        imported(arrays, architecture, tokenizer=str(tiny_siglip))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["S1", pytest.param("S2", marks=pytest.mark.slow)])
def test_mobileclip_s_gives_the_originals_embeddings_here_and_in_open_clip(apple, imported, name):
    network, state = apple[name]
    folder = imported(state, mobileclip_architecture(f"MobileCLIP-{name}"))
    squares = [picture.resize((90, 90)) for picture in pictures()]
    pixels = torch.from_numpy(np.stack([square.resize((64, 64), 2) for square in squares]))
    want_images = unit(network.encode_image(pixels.permute(0, 3, 1, 2) / 255))
    want_texts = unit(network.encode_text(open_clip.tokenize(TEXTS)))
    model = load_clip(folder, device="cpu")

    ours = model.embed_images(squares), model.embed_texts(TEXTS)

    for images, texts in ours, by_open_clip(folder, squares, TEXTS):
        assert_allclose(images, want_images, atol=1e-5)
        assert_allclose(texts, want_texts, atol=1e-5)
    assert model.preprocess.resize == "shortest"


def test_mobileclip_b_has_apples_padding_and_epsilon(apple, imported, save):
    # A faint stream, so that the epsilon shows.
    faint = ("patch_emb.2.", "pos_embed", "cls_token")
    state = {
        k: v / 300 if any(part in k for part in faint) else v for k, v in apple["B"][1].items()
    }
    architecture = mobileclip_architecture("MobileCLIP-B")
    squares = [picture.resize((64, 64), 2) for picture in pictures()]
    pixels = plain_pixels(64, 2)
    want = unit(apple_b_features(state, pixels))
    for timms in {"padding": 0}, {"eps": 1e-6}:
        assert np.abs(unit(apple_b_features(state, pixels, **timms)) - want).max() > 1e-3

    folder = imported(state, architecture)
    existing = build(architecture)
    load_clip_weights(existing, save(state))

    assert_allclose(load_clip(folder, device="cpu").embed_images(squares), want, atol=1e-5)
    assert_allclose(unit(existing.encode_image(pixels)), want, atol=1e-5)
    uncorrected = unit(apple_b_features(state, pixels, padding=0, eps=1e-6))
    assert_allclose(by_open_clip(folder, squares, TEXTS)[0], uncorrected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("S1", {"text_encoder.transformer.0.token_mixer.layer_scale": 1}, "MobileCLIP-S0"),
        ("S1", {f"{APPLE}patch_embed.0.reparam_conv.weight": 1}, "reparameterised"),
        ("S1", {"teacher.weight": 1}, "1 unused .teacher.weight"),
        ("S1", {f"{APPLE}network.0.9.layer_scale": 1}, "1 unused .visual.trunk.stages.0.blocks.9"),
        ("S1", {"text_encoder.final_layer_norm.bias": 1}, r"ln_final.bias is \(1,\)"),
        ("S1", {"text_encoder.ln_final.bias": 16}, "1 unused .text_encoder.final_layer_norm.bias"),
        ("B", {f"{APPLE}pos_embed.pos_embed.pos_embed": (1, 1, 4, 768)}, "unused .*pos_embed"),
    ],
)
def test_a_mobileclip_file_that_does_not_fit_exactly_is_refused(apple, save, name, change, message):
    network, state = apple[name]
    changed = state | {key: torch.ones(shape) for key, shape in change.items()}
    with pytest.raises(UsageError, match=message):
        load_clip_weights(network, save(changed))


def test_a_file_of_another_family_names_the_architecture_that_it_needs(apple, original, save):
    for network, tensors, message in (
        (apple["S1"][0], apple["B"][1], "needs the architecture MobileCLIP-B"),
        (apple["B"][0], apple["S1"][1], "MobileCLIP-S1 or MobileCLIP-S2"),
        (apple["B"][0], big_vision_arrays(original), "needs a SigLIP architecture"),
        (apple["S1"][0], apple["S1"][0].state_dict(), "needs no import"),
    ):
        with pytest.raises(UsageError, match=message):
            load_clip_weights(network, save(tensors))


def test_a_pickle_of_anything_but_tensors_is_not_loaded(apple, save):
    network, state = apple["S1"]
    with pytest.raises(UsageError, match="other pickled objects"):
        load_clip_weights(network, save({"state_dict": state, "note": Fraction(1, 3)}))


@pytest.mark.parametrize("keep", [0, 3, 5000])
def test_a_cut_file_is_refused(apple, original, save, keep):
    for tensors in apple["S1"][1], big_vision_arrays(original):
        path = save(tensors)
        path.write_bytes(path.read_bytes()[:keep])
        with pytest.raises(UsageError, match="cut short"):
            load_clip_weights(apple["S1"][0], path)


@pytest.mark.parametrize(
    ("arch", "message"),
    [("MobileClip-S2", "Did you mean MobileCLIP-S2"), ("ViT-B-32", "neither a SigLIP nor")],
)
def test_a_wrong_architecture_is_named(tmp_path, arch, message):
    with pytest.raises(UsageError, match=message):
        import_clip(__file__, arch, tmp_path)
