"""One corpus through every later change, and the commands for those on Ray and S3."""

import hashlib
import json
from collections import Counter

import fsspec
import pytest

import pipeline
from tests.support.commands import shardtok
from tests.support.corpus import make_corpus, sample_members, write_tar
from tests.support.standin import SimulatedEncoder
from tests.support.tables import edit_tar, keys_in, members_in, write_list
from tests.support.training import write_text_tokenizer

pytestmark = pytest.mark.usefixtures("own_cache")


def test_each_image_passes_the_encoder_once_for_each_view(job, corpus, out, tmp_path, monkeypatch):
    seen = Counter()

    class Counting(SimulatedEncoder):
        def encode_pixels(self, images):
            seen.update(hashlib.sha256(image.tobytes()).digest() for image in images)
            return super().encode_pixels(images)

    monkeypatch.delattr("pipeline.tokenize.worker.TokenizeWorker.probe")
    two, few, text = tmp_path / "two", tmp_path / "few", write_text_tokenizer(tmp_path / "text")

    def update_all():
        job(encoder=Counting, view="square:64")
        job(encoder=Counting, view=["big=square:64", "small=square:32"], output=two, reuse=out)
        pipeline.select(two, to=few, where="json.index < 4", executor="inline")

    job(encoder=Counting, view="square:64")
    for shard in range(4):
        edit_tar(corpus / f"0000{shard}.tar", {f"00{shard}0000.txt": b"a better caption"})
    update_all()
    assert pipeline.remove(out, list=write_list(tmp_path / "list", "0020001")).matched == 1
    write_tar(corpus / "00004.tar", sample_members(4, 6))
    update_all()
    options = {"length": 256, "text_tokenizer": text, "view": "small", "executor": "inline"}
    assert pipeline.pack(few, to=tmp_path / "packed", **options).samples["written"] == 19
    assert (len(seen), set(seen.values())) == (2 * 30, {1})
    assert "0020001" not in keys_in(out) + keys_in(two) + keys_in(few)
    assert members_in(few)["0030000.txt"] == b"a better caption"


def test_reuse_select_and_remove_on_ray_and_s3(ray_address, s3, tiny_model, tmp_path):
    files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    files.put(f"{make_corpus(tmp_path / 'corpus', shards=2)}/", f"{s3}/in/", recursive=True)
    files.pipe(f"{s3}/keep.txt", b"0000001\n0010002\n0010003\nabsent\n")
    files.pipe(f"{s3}/join.csv", b"key,txt\n0000001,same\n0010002,same\n")
    job = {"input": f"{s3}/in", "model": tiny_model, "view": "square:64"}
    pipeline.run(pipeline.Job(**job, output=f"{s3}/all", executor="inline"))

    def on_ray(*arguments):
        done = shardtok(*arguments, "--address", ray_address, "--workers", 1, "--json")
        assert done.returncode == 0, done.stderr
        return done.json

    flags = [word for key, value in job.items() for word in (f"--{key}", value)]
    kept = on_ray(
        "run", *flags, "--output", f"{s3}/kept", "--reuse", f"{s3}/all", "--keep", f"{s3}/keep.txt"
    )
    assert (kept["run"]["images"], kept["run"]["reused"]) == (0, 3)
    assert kept["unmatched"]["keep"] == {"count": 1, "examples": ["absent"]}
    assert pipeline.remove(f"{s3}/kept", list=write_list(tmp_path / "list", "0010003")).matched == 1
    few = on_ray(
        "select", f"{s3}/kept", "--to", f"{s3}/few", "--join", f"{s3}/join.csv", "--dedup", "txt"
    )
    assert (few["samples"]["written"], few["filtered_by_reason"]) == (1, {"duplicate": 1})
    assert [sample["txt"] for sample in pipeline.TokenDataset(f"{s3}/few")] == ["same"]
    assert json.loads(files.cat(f"{s3}/few/_meta/dataset.json"))["format"] == 2
    assert [path for path in files.find(s3) if "attachments" in path] == []
