import io
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.torch import load_file, save_file

from pipeline.clip.loading import load_clip
from pipeline.clip.preprocess import Preprocess
from pipeline.errors import UsageError
from tests.support.clip import (
    TEXTS,
    by_open_clip,
    by_transformers,
    pictures,
    save_open_clip,
)
from tests.support.corpus import image_bytes
from tests.support.pictures import encoded, exif_with, stored_for


@pytest.fixture(scope="module")
def model(tiny_siglip):
    return load_clip(tiny_siglip, device="cpu")


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_embeddings_logits_and_scores_are_those_of_transformers(family, request):
    folder = request.getfixturevalue(f"tiny_{family}")
    want = by_transformers(folder, pictures()[:2], [f"a photo of {text}" for text in TEXTS])
    logits = want.logits_per_image

    got = load_clip(folder, device="cpu").classify(pictures()[:2], TEXTS)

    assert_allclose(got.image_embeddings, want.image_embeds, atol=1e-5)
    assert_allclose(got.text_embeddings, want.text_embeds, atol=1e-5)
    assert_allclose(got.logits_per_image, logits, atol=1e-4)
    assert_allclose(got.logits_per_text, want.logits_per_text, atol=1e-4)
    assert_allclose(
        got.scores, logits.softmax(1) if family == "clip" else logits.sigmoid(), atol=1e-5
    )
    order = logits[0].argsort(descending=True)
    assert [entry["label"] for entry in got.ranked[0]] == [TEXTS[n] for n in order]


@pytest.mark.parametrize(
    "preprocess",
    [
        {},
        {
            "resize_mode": "longest",
            "fill_color": 99,
            "interpolation": "bilinear",
            "mean": [0, 0.2, 1],
        },
    ],
)
def test_embeddings_are_those_of_open_clip(tmp_path, preprocess):
    folder = save_open_clip(tmp_path, **preprocess)
    images, texts = by_open_clip(folder, pictures(), TEXTS)

    model = load_clip(folder, device="cpu")

    assert_allclose(model.embed_images(pictures()), images, atol=1e-5)
    assert_allclose(model.embed_texts(TEXTS), texts, atol=1e-5)
    assert (model.logit_scale, model.logit_bias) == (pytest.approx(np.exp(2)), None)


SIZES = st.tuples(st.integers(1, 150), st.integers(1, 150))


PILLOWS_RESIZE = Image.Image.resize


def horizontal_first(image, size, filter):
    """As Pillow 12 does. Pillow 13 turns the order of the passes round for tall images."""
    return PILLOWS_RESIZE(PILLOWS_RESIZE(image, (size[0], image.height), filter), size, filter)


@given(
    SIZES,
    st.sampled_from(["squash", "shortest", "longest"]),
    st.sampled_from([(32, 32), (24, 40)]),
    st.sampled_from(["bilinear", "bicubic"]),
)
@example((54, 150), "squash", (32, 32), "bicubic")
@example((54, 150), "squash", (32, 32), "bilinear")
def test_pixels_are_those_of_open_clip_on_pillow_12_for_any_size(size, resize, target, filter):
    from open_clip import image_transform

    image = Image.open(io.BytesIO(image_bytes(0, size, "BMP")))
    rule = Preprocess("open_clip", resize, target, target, filter, (0.5,) * 3, (0.2,) * 3)
    with mock.patch.object(Image.Image, "resize", horizontal_first):
        want = image_transform(target, False, rule.mean, rule.std, resize, filter)(image)
    assert_allclose(rule.normalize([rule(image)])[0], want, atol=1e-5)


@given(SIZES, st.sampled_from([29, 32, 37]), st.sampled_from(["bilinear", "bicubic"]))
def test_pixels_are_those_of_transformers_for_any_size(size, edge, filter):
    from transformers import CLIPImageProcessor

    image = Image.open(io.BytesIO(image_bytes(0, size, "BMP")))
    theirs = CLIPImageProcessor(size=edge, crop_size=32, resample=Image.Resampling[filter.upper()])
    rule = Preprocess(
        "transformers",
        "shortest",
        (edge, edge),
        (32, 32),
        filter,
        theirs.image_mean,
        theirs.image_std,
    )
    want = theirs(image, return_tensors="pt")["pixel_values"]
    assert_allclose(rule.normalize([pickle.loads(pickle.dumps(rule))(image)]), want, atol=1e-5)


def test_an_embedding_does_not_depend_on_its_batch(model):
    texts = TEXTS * 7
    assert len(texts) > 2 * model.towers.batch_size
    alone = np.concatenate([model.embed_texts(text) for text in texts])
    assert_allclose(model.embed_texts(iter(texts)), alone, atol=1e-6)


def test_files_are_turned_upright_as_in_the_job(model, tmp_path):
    upright = pictures()[0]
    path = tmp_path / "sideways.png"
    path.write_bytes(encoded(stored_for(np.asarray(upright), 6), "PNG", exif=exif_with(6)))
    got = model.embed_images([path, str(path), path.read_bytes()])
    assert_allclose(got, model.embed_images(upright).repeat(3, axis=0), atol=1e-6)


@pytest.mark.parametrize("name", ["tiny_siglip", "tiny_clip", "tiny_open_clip"])
def test_overlong_and_ill_formed_texts_are_embedded(name, request):
    model = load_clip(request.getfixturevalue(name), device="cpu")
    got = model.embed_texts(["a cat " * 20, "a cat " * 2_000_000, "xq" * 2_000_000, "\ud800\0", ""])
    assert_allclose(got[1], got[0], atol=1e-6)
    assert_allclose(np.linalg.norm(got, axis=1), 1, atol=1e-5)


def test_braces_in_labels_and_templates_stay_text(model):
    got = model.classify(pictures(), ["{cat}"], "{0} {} {x}")
    assert_allclose(got.text_embeddings, model.embed_texts("{0} {cat} {x}"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.classify(pictures(), []), "one or more labels"),
        (lambda model: model.classify(pictures(), "a cat"), "one or more labels"),
        (lambda model: model.classify(pictures(), ["a cat"], "a photo"), "has no {}"),
        (lambda model: model.embed_images([]), "nothing to embed"),
        (lambda model: model.embed_images("absent.png"), "absent.png does not exist"),
        (lambda model: model.embed_images(__file__), "test_model.py cannot be read"),
    ],
)
def test_mistakes_are_named(model, call, message):
    with pytest.raises(UsageError, match=message):
        call(model)


@pytest.mark.parametrize("option", [{"device": "abacus"}, {"precision": "fp8"}])
def test_an_unknown_device_or_precision_is_named(tiny_siglip, option):
    with pytest.raises(UsageError, match=r"abacus|fp8"):
        load_clip(tiny_siglip, **option)


def change_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


HEAD = "text_model.head.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(HEAD), f"{HEAD} is missing"),
        (lambda tensors: tensors.update({HEAD: torch.ones(1)}), f"{HEAD} is misshapen"),
        (lambda tensors: tensors.update(surplus=torch.ones(1)), "surplus is unused"),
        (lambda tensors: tensors[HEAD].fill_(np.nan), "not finite"),
    ],
)
def test_damaged_weights_never_give_an_embedding(tiny_siglip, copy, change, message):
    with pytest.raises(UsageError, match=message):
        load_clip(change_weights(copy(tiny_siglip), change)).embed_texts(TEXTS)


def test_an_overflow_in_fp16_is_computed_again_in_fp32(tiny_siglip, copy):
    folder = change_weights(copy(tiny_siglip), lambda tensors: tensors[HEAD].mul_(1e6))
    half, full = (load_clip(folder, device="cpu", precision=name) for name in ("fp16", "fp32"))
    assert_allclose(half.embed_texts(TEXTS), full.embed_texts(TEXTS), atol=1e-6)
    difference = np.abs(half.embed_images(pictures()) - full.embed_images(pictures())).max()
    assert 1e-5 < difference < 1e-2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_agrees_with_the_cpu(tiny_siglip, model):
    gpu = load_clip(tiny_siglip)
    assert gpu.towers.details == {"backend": "pytorch", "device": "cuda", "precision": "fp16"}
    assert_allclose(gpu.embed_images(pictures()), model.embed_images(pictures()), atol=1e-2)
