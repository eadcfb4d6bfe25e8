"""A job that cannot start says why, and changes nothing."""

import json
import subprocess
import sys

import pytest

from pipeline.errors import UsageError
from tests.support.commands import free_ports, shardtok
from tests.support.corpus import sample_members, shard_bytes, write_tar


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"view": "bucket:256"}, "view native:800, but this job asks for view bucket:256"),
        ({"drop": "json"}, "leave out --drop"),
        ({"min_side": 64}, "leave out --min-side"),
    ],
)
def test_another_recipe_is_refused_by_what_differs(job, out, options, words):
    job()
    before = contents(out)
    with pytest.raises(UsageError, match=words):
        job(**options)
    assert contents(out) == before


def test_other_weights_are_refused(job, tmp_path):
    from pipeline.model.generate import generate_checkpoint

    job()
    (tmp_path / "other").mkdir()
    generate_checkpoint(tmp_path / "other", seed=1)
    with pytest.raises(UsageError, match="weights sha256"):
        job(model=tmp_path / "other")


def test_limits_may_change_halfway_and_the_mix_shows(job):
    job(limit=1)
    summary = job(max_skipped=0.9)
    assert summary.settings["max_skipped"] == {"0.5": 1, "0.9": 3}


def test_an_output_without_a_finished_shard_takes_another_recipe(job, clean, tmp_path, out):
    write_tar(tmp_path / "wrong/a.tar", {"0.txt": b"no image"})
    assert job(input=tmp_path / "wrong").shards["failed"] == 1
    assert job(view="square:64").shards["total"] == 4
    assert shard_bytes(out) == clean(view="square:64")


def test_a_newer_format_is_refused_by_name(job, out):
    job()
    (out / "_meta/dataset.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UsageError, match="format 99"):
        job()


def test_a_folder_of_other_peoples_tars_is_left_alone(job, out):
    write_tar(out / "00000.tar", sample_members(9, 1))
    before = contents(out)
    with pytest.raises(UsageError, match=r"already holds 00000\.tar"):
        job()
    assert contents(out) == before


def test_a_tar_dropped_into_an_output_is_neither_indexed_nor_removed(job, out):
    job()
    stray = write_tar(out / "theirs.tar", sample_members(9, 1))
    assert job(prune=True).shards["total"] == 4
    assert stray.exists()
    assert "theirs" not in (out / "index.json").read_text()


def test_an_output_inside_the_input_is_never_read_back(job, corpus):
    options = {"output": corpus / "tokens", "keep_images": True}
    assert job(**options).shards["total"] == job(**options).shards["total"] == 4
    for inside in (corpus / "tokens", corpus / "tokens/00000.tar", f"{corpus}/tok*s/0000[01].tar"):
        with pytest.raises(UsageError, match=r"lies in the output|matches no shard"):
            job(input=inside, **options)


def test_the_input_is_no_output(job, corpus):
    before = contents(corpus)
    with pytest.raises(UsageError, match="lies in the output"):
        job(output=corpus)
    assert contents(corpus) == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--input", "nowhere"], "matches no shard"),
        (["--model", "./nowhere"], "no model at"),
        (["--view", "round"], "unknown rule"),
        (["--workers", "2:1"], "MIN:MAX"),
        (["--output", "/proc/version/out"], "bad output"),
        (["--address", "ray://127.0.0.1:1"], "ray job submit"),
        (["--address", f"127.0.0.1:{free_ports(1)[0]}"], "no Ray cluster answers"),
    ],
    ids=["input", "model", "view", "workers", "output", "client", "address"],
)
def test_a_mistake_exits_2_in_a_few_words(corpus, out, tiny_model, flags, words):
    done = shardtok(
        *("run", "--input", corpus, "--output", out, "--model", tiny_model, "--json", *flags)
    )
    assert (done.returncode, done.json["exit_status"]) == (2, 2)
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert not shard_bytes(out)


def test_help_imports_neither_torch_nor_ray():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pipeline", "run", "--help"],
        capture_output=True,
        text=True,
    )
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--stall-timeout" in done.stdout
    assert "pipeline.cli.app" in modules
    assert not modules & {"torch", "ray"}
