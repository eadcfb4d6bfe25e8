"""The real model, from the command line, as users and their readers meet it."""

import hashlib
import io
import json

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.images.views import parse_views
from tests.support.commands import shardtok
from tests.support.corpus import make_corpus, read_tar, shard_bytes
from tests.support.s3 import KEY, SECRET, download, new_bucket, upload


@pytest.fixture(scope="module")
def written(tmp_path_factory, tiny_model, s3_endpoint):
    """S3, to two actors on a Ray of the command's own, to S3."""
    folder, bucket = tmp_path_factory.mktemp("end-to-end"), new_bucket(s3_endpoint)
    make_corpus(folder / "in/part", shards=3)
    make_corpus(folder / "in", shards=2)
    (folder / "job.yaml").write_text(
        f"input: {upload(folder / 'in', bucket + '/in')}\noutput: {bucket}/out\n"
        f"model: {tiny_model}\nworkers: 1\n"
        f"storage_options:\n  output: {{key: {KEY}, secret: {SECRET}}}\n"
    )
    done = shardtok("run", folder / "job.yaml", "--workers", "2", "--cpus-per-worker", 1, "--json")
    assert done.returncode == 0, done.stderr
    download(f"{bucket}/out", folder / "out")
    return folder, done


def test_the_summary_counts_every_sample(written):
    folder, done = written
    assert done.json["shards"] == {"total": 5, "done": 5, "failed": 0, "pending": 0, "processed": 5}
    assert done.json["samples"] == {"written": 30, "skipped": 0, "filtered": 0, "removed": 0}
    members = [item for path in folder.glob("out/**/*.tar") for item in read_tar(path).items()]
    grids = [np.load(io.BytesIO(data)) for name, data in members if name.endswith(".npy")]
    assert done.json["tokens"] == sum(grid.size for grid in grids)
    assert {grid.dtype.str for grid in grids} == {"<u2"}


def test_ray_is_quiet_and_the_workers_choices_are_logged(written):
    lines = written[1].stderr.splitlines()
    assert len([line for line in lines if "attention sdpa" in line]) == 1
    assert not [line for line in lines if "ray" in line.lower() or line.startswith(("[", "20"))]


def test_ids_are_the_tokenizers_own(written, tiny_model):
    folder, _ = written
    tokenizer, (view,) = pipeline.ImageTokenizer(tiny_model, "cpu"), parse_views(["native:800"])
    source, tokens = read_tar(folder / "in/00001.tar"), read_tar(folder / "out/00001.tar")
    for name in (name for name in source if name.endswith(".jpg")):
        pixels, _ = view.apply(Image.open(io.BytesIO(source[name])), 16)
        ids = np.load(io.BytesIO(tokens[name.replace("jpg", "tokens.npy")]))
        assert ids.shape == (pixels.shape[0] // 16, pixels.shape[1] // 16)
        assert ids.ravel().tolist() == tokenizer.encode(Image.fromarray(pixels))
    assert json.loads(tokens["0010001.tokens.json"]) == {
        "source": "jpg",
        "original_size": [200, 150],
        "scaled_size": [213, 160],
        "crop": [10, 0],
        "processed_size": [192, 160],
    }


def test_inline_on_disk_writes_the_same_bytes(written, tiny_model, tmp_path):
    folder, _ = written
    flags = "--input", folder / "in", "--output", tmp_path, "--model", tiny_model
    done = shardtok("run", *flags, "--executor", "inline", "--cpus-per-worker", 1)
    assert "5 of 5 done" in done.stdout
    assert shard_bytes(tmp_path) == shard_bytes(folder / "out")


def test_plain_webdataset_reads_it(written):
    import webdataset

    urls = sorted(map(str, written[0].glob("out/**/*.tar")))
    samples = list(webdataset.WebDataset(urls, shardshuffle=False).decode())
    assert len(samples) == 30
    assert samples[0]["txt"] == "caption 0000000"
    assert samples[0]["tokens.npy"].shape == (8, 8)


def test_wids_reads_it(written, tmp_path):
    import wids

    index = str(written[0] / "out/index.json")
    dataset = wids.ShardListDataset(index, cache_dir=str(tmp_path))
    assert len(dataset) == 30
    assert dataset[29][".txt"] == "caption 0020005"
    assert dataset[29][".tokens.npy"].ndim == 2


def test_load_dataset_reads_it(written, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    rows = datasets.load_dataset(str(written[0] / "out"), cache_dir=str(tmp_path))["train"]
    assert len(rows) == 30
    assert np.shape(rows[0]["tokens.npy"]) == (8, 8)


def test_the_indexes_describe_the_tars(written):
    out = written[0] / "out"
    rows = json.loads((out / "index.json").read_text())["shardlist"]
    assert {row["url"]: (row["filesize"], row["sha256"]) for row in rows} == {
        name: (len(data), hashlib.sha256(data).hexdigest())
        for name, data in shard_bytes(out).items()
    }
    assert json.loads((out / "sizes.json").read_text()) == dict.fromkeys(shard_bytes(out), 6)


def test_the_run_leaves_a_record_without_secrets(written):
    folder, done = written
    (record,) = (json.loads(path.read_text()) for path in folder.glob("out/_meta/runs/*"))
    assert (record["outcome"], record["options"]["workers"]) == ("done", "2")
    assert record["totals"]["samples"]["written"] == 30
    assert record["hardware"]["devices"]
    assert {"shardtok", "ray", "torch"} <= record["versions"].keys()
    files = [path for path in folder.glob("out/**/*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert SECRET not in done.stdout + done.stderr


def test_receipts_say_which_resize_ran(job):
    (resize,) = job().settings["resize"]
    assert resize.startswith("vector (")
