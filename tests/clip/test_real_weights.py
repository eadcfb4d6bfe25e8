"""Google's SigLIP B/16, on scikit-image's photographs."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from pipeline import Job, run
from pipeline.clip.importing.checkpoint import import_clip
from pipeline.clip.loading import load_clip
from pipeline.clip.openvino.model import OpenVinoClip
from tests.support.clip import (
    PHOTOGRAPHS,
    by_open_clip,
    by_transformers,
    filtered_samples,
    photograph,
)
from tests.support.clip_layouts import big_vision_arrays
from tests.support.commands import shardtok
from tests.support.corpus import read_tar, write_tar

CAPTIONS = list(PHOTOGRAPHS.values())
THRESHOLD = 0.06
RIGHT = [f"right{n}" for n in range(len(CAPTIONS))]


@pytest.fixture(scope="module")
def images():
    return [Image.open(photograph(name)).convert("RGB") for name in PHOTOGRAPHS]


@pytest.fixture(scope="module")
def want(siglip, images):
    return by_transformers(siglip, images, CAPTIONS)


@pytest.fixture(scope="module")
def exports(siglip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    OpenVinoClip.load(siglip).save(folder / "fp32")
    OpenVinoClip.load(folder / "fp32", weights="int8").save(folder / "int8")
    return folder


@pytest.fixture
def shard(tmp_path):
    """Each photograph with its own caption, and the first three with their neighbour's too."""
    members = {}
    for n, name in enumerate(PHOTOGRAPHS):
        for key, caption in [(f"right{n}", n), (f"swapped{n}", n + 1)][: 2 if n < 3 else 1]:
            members[key + photograph(name).suffix] = photograph(name).read_bytes()
            members[f"{key}.txt"] = CAPTIONS[caption].encode()
    return write_tar(tmp_path / "a.tar", members)


def clip_records(path):
    members = read_tar(path).items()
    end = ".clip.json"
    return {k.removesuffix(end): json.loads(v) for k, v in members if k.endswith(end)}


def test_a_job_scores_as_transformers_does_labels_rightly_and_filters_swapped_captions(
    siglip, want, shard, tiny_model, tmp_path
):
    cosines = (want.image_embeds @ want.text_embeds.T).numpy()
    options = {"clip": siglip, "min_clip_score": THRESHOLD, "clip_labels": CAPTIONS}

    run(Job(input=shard, output=tmp_path / "out", model=tiny_model, executor="inline", **options))

    records = clip_records(tmp_path / "out/a.tar")
    assert list(records) == RIGHT
    assert_allclose([each["score"] for each in records.values()], cosines.diagonal(), atol=1e-5)
    assert [each["labels"][0]["label"] for each in records.values()] == CAPTIONS
    assert filtered_samples(tmp_path / "out") == {
        f"swapped{n}": pytest.approx(cosines[n, n + 1], abs=1e-5) for n in range(3)
    }


@pytest.mark.slow
def test_the_weights_as_a_big_vision_file_import_to_the_same_embeddings(
    siglip, images, want, tmp_path
):
    from transformers import SiglipModel

    np.savez(tmp_path / "webli.npz", **big_vision_arrays(SiglipModel.from_pretrained(siglip)))

    import_clip(tmp_path / "webli.npz", "ViT-B-16-SigLIP", tmp_path / "out")

    got = load_clip(tmp_path / "out", device="cpu").classify(images, CAPTIONS, "{}")
    assert_allclose(got.image_embeddings, want.image_embeds, rtol=0, atol=1e-5)
    assert_allclose(got.text_embeddings, want.text_embeds, rtol=0, atol=1e-5)
    assert_allclose(got.logits_per_image, want.logits_per_image, rtol=0, atol=1e-3)
    # At the model's own size, where the two libraries' scaling cannot differ.
    squares = [image.resize((224, 224)) for image in images[:2]]
    plain_images, plain_texts = by_open_clip(tmp_path / "out", squares, CAPTIONS)
    original = by_transformers(siglip, squares, CAPTIONS[:1]).image_embeds
    assert_allclose(plain_images, original, rtol=0, atol=1e-5)
    assert_allclose(plain_texts, want.text_embeds, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_an_fp32_export_agrees_with_pytorch(exports, images, want):
    got = load_clip(exports / "fp32").classify(images, CAPTIONS, "{}")
    assert_allclose(got.image_embeddings, want.image_embeds, rtol=0, atol=1e-5)
    assert_allclose(got.text_embeddings, want.text_embeds, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_an_int8_export_keeps_cosines_and_labels_at_a_quarter_of_the_size(
    exports, images, want, precision
):
    got = load_clip(exports / "int8", precision=precision).classify(images, CAPTIONS, "{}")

    assert (got.image_embeddings * want.image_embeds.numpy()).sum(axis=1).min() > 0.995
    assert (got.text_embeddings * want.text_embeds.numpy()).sum(axis=1).min() > 0.995
    assert [ranked[0]["label"] for ranked in got.ranked] == CAPTIONS
    small, large = (
        sum(path.stat().st_size for path in (exports / name).iterdir()) for name in ("int8", "fp32")
    )
    assert small < 0.27 * large


@pytest.mark.slow
def test_a_ray_job_filters_swapped_captions_through_an_int8_export(
    ray_address, exports, shard, tiny_model, tmp_path
):
    done = shardtok(
        *("run", "--input", shard, "--output", tmp_path / "out", "--model", tiny_model),
        *("--address", ray_address, "--clip", exports / "int8", "--min-clip-score", THRESHOLD),
    )

    assert done.returncode == 0, done.stderr
    assert list(clip_records(tmp_path / "out/a.tar")) == RIGHT
    assert list(filtered_samples(tmp_path / "out")) == ["swapped0", "swapped1", "swapped2"]
