"""`fixtures/format-1` was written by the first release. Every later one must open it as it is.

Of its four inputs, two are done, one failed and one is pending. Never write it again.
"""

import json
import shutil
from pathlib import Path

import pytest

import pipeline
from tests.support.commands import shardtok
from tests.support.corpus import read_tar, shard_bytes

FIXTURE = Path(__file__).parent / "fixtures/format-1"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "stored")


def test_status_reads_it(stored):
    status = shardtok("status", stored / "output", "--json").json
    assert status["shards"] == {"total": 4, "done": 2, "failed": 1, "pending": 1, "processed": 0}
    assert status["samples"] == {"written": 4, "skipped": 1, "filtered": 1}
    assert [each["reason"] for each in status["failed"]] == ["empty_shard"]
    (skipped,) = shardtok("status", stored / "output", "--skipped").json_lines
    assert (skipped["shard"], skipped["key"], skipped["field"]) == ("part/b.tar", "bad", "jpg")


def test_it_verifies(stored):
    done = shardtok("verify", stored / "output", "--json")
    assert (done.returncode, done.json["damaged"]) == (0, [])


def test_the_loader_reads_it(stored):
    samples = list(pipeline.TokenDataset(stored / "output"))
    assert [(each["__shard__"], each["txt"]) for each in samples] == [
        ("a.tar", "caption 0"),
        ("a.tar", "caption 1"),
        ("part/b.tar", "caption 2"),
        ("part/b.tar", "caption 3"),
    ]
    assert {tuple(each["tokens"].shape) for each in samples} == {(4, 4)}


@pytest.mark.parametrize("ledger", ["kept", "lost"])
def test_it_resumes_without_redoing_a_shard(stored, ledger):
    if ledger == "lost":
        (stored / "output/_meta/ledger.jsonl.gz").unlink()
    summary = pipeline.run(job(stored, stored / "output", input_moved=True))
    assert summary.shards == {"total": 3, "done": 3, "failed": 0, "pending": 0, "processed": 1}
    assert shard_bytes(FIXTURE / "output").items() < shard_bytes(stored / "output").items()
    assert json.loads((stored / "output/sizes.json").read_text()).keys() > {"a.tar", "part/b.tar"}


def test_its_recipe_still_gives_its_samples(stored, tmp_path):
    pipeline.run(job(stored, tmp_path / "again"))
    for name in shard_bytes(FIXTURE / "output"):
        assert read_tar(tmp_path / "again" / name) == read_tar(FIXTURE / "output" / name)


def job(stored, output, **options):
    recipe = {"model": stored / "model", "view": "square:64", "min_side": 32}
    return pipeline.Job(
        input=stored / "input",
        output=output,
        exclude="empty.tar",
        executor="inline",
        **recipe,
        **options,
    )
