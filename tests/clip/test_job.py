"""The stage inside `shardtok run`."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from pipeline import Job, run
from pipeline.errors import UsageError
from pipeline.model.llada.engine import Engine
from pipeline.tokenize.worker import TokenizeWorker
from tests.support.clip import WORDS, by_transformers, filtered_samples
from tests.support.commands import shardtok
from tests.support.corpus import SIZES, image_bytes, read_tar, shard_bytes, write_tar

KEYS = [f"{n:02d}" for n in range(12)]  # More than one batch of the stage.
IMAGES = {key: image_bytes(n, SIZES[n % len(SIZES)]) for n, key in enumerate(KEYS)}
CAPTIONS = {key: f"{WORDS[n]} {WORDS[n + 1]}" for n, key in enumerate(KEYS)}


def pair(key):
    return {f"{key}.jpg": IMAGES[key], f"{key}.txt": CAPTIONS[key].encode()}


def pairs(keys=KEYS):
    return {name: data for key in keys for name, data in pair(key).items()}


def keys_of(members):
    return list(dict.fromkeys(name.partition(".")[0] for name in members))


@pytest.fixture(scope="module")
def want(tiny_siglip):
    images = [Image.open(io.BytesIO(data)) for data in IMAGES.values()]
    return by_transformers(tiny_siglip, images, list(CAPTIONS.values()))


@pytest.fixture(scope="module")
def cosines(want):
    """Every image against every caption."""
    return (want.image_embeds @ want.text_embeds.T).numpy()


@pytest.fixture(scope="module")
def scores(cosines):
    return dict(zip(KEYS, cosines.diagonal().tolist(), strict=True))


@pytest.fixture(scope="module")
def median(scores):
    return float(np.median(list(scores.values())))


@pytest.fixture
def tokenize(tmp_path, tiny_model, tiny_siglip):
    """Writes `members` as the shard a.tar, and runs the job."""

    def start(members=None, output="out", **options):
        if members:
            write_tar(tmp_path / "in/a.tar", members)
        usual = {"model": tiny_model, "clip": tiny_siglip, "view": "square:64"}
        options = {**usual, "executor": "inline", **options}
        return run(Job(input=tmp_path / "in", output=tmp_path / output, **options))

    return start


def test_a_job_adds_each_pairs_score_and_changes_nothing_else(tokenize, scores, tmp_path):
    tokenize(pairs())
    tokenize(output="plain", clip=None)

    members = read_tar(tmp_path / "out/a.tar")
    records = {key: json.loads(members.pop(f"{key}.clip.json")) for key in KEYS}
    assert records == {key: {"score": pytest.approx(scores[key], abs=1e-5)} for key in KEYS}
    assert members == read_tar(tmp_path / "plain/a.tar")


def test_low_scores_are_listed_and_never_reach_the_encoder(
    tokenize, scores, median, tmp_path, monkeypatch
):
    encoded, encode = [], Engine.encode_pixels

    def counting(engine, images):
        encoded.extend(images)
        return encode(engine, images)

    monkeypatch.setattr(Engine, "encode_pixels", counting)
    monkeypatch.delattr(TokenizeWorker, "probe")

    summary = tokenize(pairs(), min_clip_score=median)

    assert keys_of(read_tar(tmp_path / "out/a.tar")) == [k for k in KEYS if scores[k] > median]
    assert (summary.samples, len(encoded)) == (
        {"written": 6, "skipped": 0, "filtered": 6, "removed": 0},
        6,
    )
    assert filtered_samples(tmp_path / "out") == {
        key: pytest.approx(scores[key], abs=1e-5) for key in KEYS if scores[key] < median
    }


def test_a_sample_without_a_caption_is_kept_and_counted(tokenize, tmp_path):
    members = pairs(["00"]) | {"01.jpg": IMAGES["01"], "02.jpg": IMAGES["02"], "02.txt": b" \n"}

    summary = tokenize(members, min_clip_score=1)

    written = read_tar(tmp_path / "out/a.tar")
    assert keys_of(written) == ["01", "02"]
    assert written["01.clip.json"] == written["02.clip.json"] == b'{"score": null}'
    assert (summary.counts["no_caption"], summary.counts["filtered"]) == (2, 1)


def test_a_skipped_sample_does_not_shift_its_neighbours_captions(tokenize, scores, tmp_path):
    members = pairs() | {"03.jpg": b"not an image"}
    del members["05.txt"]

    summary = tokenize(members, drop="txt")

    written = read_tar(tmp_path / "out/a.tar")
    got = {key: json.loads(written[f"{key}.clip.json"])["score"] for key in keys_of(written)}
    close = {key: pytest.approx(scores[key], abs=1e-5) for key in KEYS if key != "03"}
    assert (got, summary.samples["skipped"]) == (close | {"05": None}, 1)


def test_each_image_of_a_sample_has_a_score_and_the_best_decides(tokenize, cosines, tmp_path):
    worst, best = cosines[:, 0].argmin(), cosines[:, 0].argmax()
    images = {"k.left.jpg": IMAGES[KEYS[worst]], "k.right.jpg": IMAGES[KEYS[best]]}

    tokenize(images | {"k.txt": CAPTIONS["00"].encode()}, min_clip_score=cosines[:, 0].mean())

    written = read_tar(tmp_path / "out/a.tar")
    got = [json.loads(written[f"k.{side}.clip.json"])["score"] for side in ("left", "right")]
    assert_allclose(got, cosines[[worst, best], 0], atol=1e-5)


def test_labels_and_embeddings_are_the_models(tokenize, want, tmp_path):
    labels = list(CAPTIONS.values())[:3]

    tokenize(pairs(), clip_labels=",".join(labels), clip_template="{}", clip_embeddings=True)

    written = read_tar(tmp_path / "out/a.tar")
    for n, key in enumerate(KEYS):
        ranked = sorted(zip(want.logits_per_image[n, :3].sigmoid().tolist(), labels, strict=True))
        assert json.loads(written[f"{key}.clip.json"])["labels"] == [
            {"label": label, "score": pytest.approx(p, abs=1e-5)} for p, label in ranked[::-1]
        ]
        for name, rows in ("image", want.image_embeds), ("text", want.text_embeds):
            embedding = np.load(io.BytesIO(written[f"{key}.clip.{name}.npy"]))
            assert embedding.dtype == "<f2"
            assert_allclose(embedding, rows[n], atol=1e-3)


def test_a_shard_with_every_sample_filtered_is_done_without_a_tar(tokenize, tmp_path):
    first, again = tokenize(pairs(), min_clip_score=1), tokenize(min_clip_score=1)
    assert (first.shards["done"], again.shards["processed"], again.exit_status) == (1, 0, 0)
    assert not shard_bytes(tmp_path / "out")


def test_every_clip_option_is_part_of_the_recipe(tokenize, tiny_clip, tiny_export):
    options = {"min_clip_score": -1, "clip_labels": "cat,dog"}
    tokenize(pairs(["00"]), **options)
    for change in (
        {"clip": tiny_clip},
        {"clip": tiny_export},
        {"min_clip_score": 0},
        {"min_clip_score": None},
        {"clip_labels": "cat"},
        {"clip_template": "a {}"},
        {"clip_embeddings": True},
    ):
        with pytest.raises(UsageError, match=f"was written with (no )?{next(iter(change))}"):
            tokenize(**options | change)


def test_a_copy_of_the_model_resumes_and_writes_the_same_bytes(
    tokenize, tiny_siglip, copy, tmp_path
):
    options = {"clip_labels": "cat,dog", "clip_embeddings": True}
    write_tar(tmp_path / "in/b.tar", pairs(["00"]))
    tokenize(pairs(), **options)
    before = shard_bytes(tmp_path / "out")
    (tmp_path / "out/a.tar").unlink()

    summary = tokenize(clip=copy(tiny_siglip), **options)

    assert (summary.shards["processed"], shard_bytes(tmp_path / "out")) == (1, before)


def test_the_jobs_precision_is_the_stages_too(tokenize, scores, tmp_path):
    summary = tokenize(pairs(["00"]), precision="bf16")
    score = json.loads(read_tar(tmp_path / "out/a.tar")["00.clip.json"])["score"]
    assert summary.settings["clip_precision"] == {"bf16": 1}
    assert 1e-5 < abs(score - scores["00"]) < 2e-2


def test_a_damaged_model_stops_the_job_before_any_shard(tokenize, tiny_siglip, copy, tmp_path):
    folder = copy(tiny_siglip)
    (folder / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(UsageError, match="cannot be loaded"):
        tokenize(pairs(), clip=folder)
    assert not shard_bytes(tmp_path / "out")
    assert tokenize().shards["done"] == 1


def test_a_job_without_clip_imports_none_of_it(tiny_model, tmp_path):
    write_tar(tmp_path / "a.tar", pairs(["00"]))
    script = (
        "import sys, pipeline.cli.app; from pipeline import Job, run;"
        "job = Job(input='a.tar', output='out', model=sys.argv[1], executor='inline');"
        "optional = {'pipeline.clip', 'open_clip', 'transformers', 'openvino'};"
        "print(run(job).samples['written'], optional & sys.modules.keys())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tiny_model], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "1 set()\n", done.stderr


def test_a_ray_job_filters_through_openvino_within_its_cores(
    ray_address, tiny_model, tiny_export, scores, median, tmp_path
):
    write_tar(tmp_path / "in/a.tar", pairs())

    done = shardtok(
        *("run", "--input", tmp_path / "in", "--output", tmp_path / "out", "--json"),
        *("--model", tiny_model, "--view", "square:64", "--address", ray_address),
        *("--clip", tiny_export, f"--min-clip-score={median}", "--cpus-per-worker", 1),
    )

    assert done.returncode == 0, done.stderr
    assert keys_of(read_tar(tmp_path / "out/a.tar")) == [k for k in KEYS if scores[k] > median]
    used = [done.json["settings"][f"clip_{name}"] for name in ("backend", "precision", "threads")]
    assert used == [{"openvino": 1}, {"fp32": 1}, {"1": 1}]
