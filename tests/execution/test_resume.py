"""A rerun does only what is new, changed or missing."""

import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

from pipeline.errors import UsageError
from tests.support.corpus import make_corpus, read_tar, sample_members, shard_bytes, write_tar
from tests.support.s3 import download, upload


def indexed(out):
    return [row["url"] for row in json.loads((out / "index.json").read_text())["shardlist"]]


def stamps(out):
    return {path.name: path.stat().st_mtime_ns for path in out.iterdir() if path.is_file()}


def test_a_rerun_with_nothing_to_do_touches_nothing(job, out):
    first, before = job(), stamps(out)
    again = job()
    assert (first.shards["processed"], again.shards["processed"]) == (4, 0)
    assert (again.samples, again.tokens) == (first.samples, first.tokens)
    assert stamps(out) == before


def test_an_idle_rerun_loads_no_torch_no_ray_and_no_weights(job, corpus, out, tiny_model):
    job()
    script = f"""
import sys, pipeline
opened = []
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
pipeline.run(pipeline.Job(input={str(corpus)!r}, output={str(out)!r}, model={str(tiny_model)!r}))
print([name for name in ("torch", "ray", "pipeline.clip") if name in sys.modules],
      [path for path in opened if path.endswith((".safetensors", ".tar"))])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] []\n"


def test_an_idle_rerun_makes_no_request_for_each_shard(job, s3, proxy, tmp_path):
    counts = []
    for shards in (2, 20):
        source = upload(make_corpus(tmp_path / f"{shards}", shards, 1), f"{s3}/in{shards}")
        job(input=source, output=f"{s3}/out{shards}")
        proxy.requests.clear()
        job(input=source, output=f"{s3}/out{shards}", storage_options=proxy.options)
        counts.append(len([each for each in proxy.requests if "leases" not in each.path]))
    assert counts[0] == counts[1] < 20


def test_new_changed_and_deleted_shards_are_done_and_no_others(job, clean, corpus, out):
    job()
    untouched = stamps(out)["00000.tar"]
    write_tar(corpus / "late/00009.tar", sample_members(9, 2))
    write_tar(corpus / "00001.tar", sample_members(7, 12))
    (out / "00002.tar").unlink()
    summary = job()
    assert summary.shards == {"total": 5, "done": 5, "failed": 0, "pending": 0, "processed": 3}
    assert summary.samples["written"] == 32
    assert shard_bytes(out) == clean()
    assert stamps(out)["00000.tar"] == untouched
    assert len(list((out / "_meta/receipts").rglob("*.json"))) == 5


def test_an_input_replaced_by_one_of_the_same_size_is_redone(job, corpus, out):
    job()
    path = corpus / "00001.tar"
    path.write_bytes(path.read_bytes().replace(b"caption 001", b"CAPTION 001"))
    assert job().shards["processed"] == 1
    assert read_tar(out / "00001.tar")["0010000.txt"] == b"CAPTION 0010000"


def test_copies_of_corpus_and_output_cost_no_work(job, corpus, out, s3, tmp_path):
    job()
    moved = {"input": upload(corpus, f"{s3}/in"), "output": upload(out, f"{s3}/out")}
    with pytest.raises(UsageError, match="--input-moved"):
        job(**moved)
    assert job(**moved, input_moved=True).shards["processed"] == 0
    assert job(**moved).shards == {"total": 4, "done": 4, "failed": 0, "pending": 0, "processed": 0}
    assert shard_bytes(download(moved["output"], tmp_path / "back")) == shard_bytes(out)


def test_an_output_changed_at_its_old_size_is_redone(job, clean, out):
    job()
    path = out / "00003.tar"
    path.write_bytes(path.read_bytes().replace(b"caption", b"noitpac"))
    assert job().shards["processed"] == 1
    assert shard_bytes(out) == clean()


@pytest.mark.parametrize("lost", ["_meta/ledger.jsonl.gz", "index.json", "sizes.json", "README.md"])
def test_an_idle_run_restores_what_follows_from_the_receipts(job, out, lost):
    job()
    before = (out / lost).read_bytes()
    (out / lost).write_bytes(before[:20])
    assert job().shards["processed"] == 0
    assert (out / lost).read_bytes() == before


def test_a_tar_without_its_receipt_gets_a_new_one_and_leftovers_go(job, clean, out):
    job()
    next((out / "_meta/receipts").glob("00002*")).unlink()
    leftover = out / ".shardtok-0123456789abcdef.part"
    leftover.write_bytes(b"half")
    assert job().shards["processed"] == 0
    assert any((out / "_meta/receipts").glob("00002*"))
    assert shard_bytes(out) == clean()
    assert not leftover.exists()


def test_a_trial_is_spread_over_the_input_and_the_full_run_keeps_it(job, tmp_path, out):
    source = make_corpus(tmp_path / "many", 12, 1)
    trial = job(input=source, limit=3)
    assert indexed(out) == ["00002.tar", "00006.tar", "00010.tar"]
    assert (trial.exit_status, trial.shards["pending"]) == (0, 9)
    assert job(input=source).shards["processed"] == 9


def test_excluding_a_failed_shard_ends_its_failure(job, corpus, caplog):
    (corpus / "bad.tar").write_bytes(b"<html>Not found</html>")
    assert job().exit_status == 1
    summary = job(exclude=["bad*", "typo*"])
    assert (summary.exit_status, summary.failed, summary.shards["total"]) == (0, [], 4)


def test_a_failure_outside_this_input_does_not_fail_this_run(job, corpus):
    (corpus / "bad.tar").write_bytes(b"")
    job()
    summary = job(input=corpus / "00000.tar")
    assert (summary.exit_status, summary.shards["failed"]) == (0, 1)


def test_a_gap_in_a_range_fails_by_name(job, corpus):
    summary = job(input=f"{corpus}/{{00000..00004}}.tar")
    assert [(f["shard"], f["reason"]) for f in summary.failed] == [("00004.tar", "missing_shard")]
    assert (summary.exit_status, summary.shards["done"]) == (1, 4)
    assert job().failed == []


def test_prune_removes_what_is_gone_and_not_what_is_unnamed(job, corpus, out):
    job()
    (corpus / "00001.tar").unlink()
    kept = job()
    assert (kept.input_gone, kept.exit_status, len(indexed(out))) == (["00001.tar"], 0, 4)
    pruned = job(input=corpus / "00000.tar", prune=True)
    assert indexed(out) == sorted(shard_bytes(out)) == ["00000.tar", "00002.tar", "00003.tar"]
    assert (pruned.input_gone, pruned.samples["written"], pruned.shards["total"]) == ([], 18, 3)


def test_later_runs_name_shards_from_the_stored_root(job, tmp_path, out):
    for week in ("week1", "week2"):
        make_corpus(tmp_path / "all" / week, 1, 1)
    job(input=tmp_path / "all/week1", input_root=tmp_path / "all")
    os.symlink(tmp_path / "all", tmp_path / "link")
    job(input=tmp_path / "link/week2")
    assert indexed(out) == ["week1/00000.tar", "week2/00000.tar"]
    with pytest.raises(UsageError, match="names its shards from"):
        job(input=tmp_path / "all/week2", input_root=tmp_path / "all/week2")


def test_input_moved_refuses_another_corpus(job, tmp_path):
    job()
    write_tar(tmp_path / "other/x.tar", sample_members(0, 1))
    with pytest.raises(UsageError, match="none of the shards"):
        job(input=tmp_path / "other", input_moved=True, prune=True)


def test_a_second_input_of_the_same_name_is_refused_in_a_later_run_too(job, corpus):
    job()
    twin = write_tar(corpus / "00000.tar.gz", sample_members(5, 1), "w:gz")
    with pytest.raises(UsageError, match="would both be written"):
        job(input=twin)
    (corpus / "00000.tar").unlink()
    assert job().shards["processed"] == 1


def test_a_model_that_moved_is_the_same_model(job, tiny_model, tmp_path):
    job()
    assert job(model=shutil.copytree(tiny_model, tmp_path / "copy")).shards["processed"] == 0


def test_an_inline_run_leaves_no_thread_behind(job):
    before = set(threading.enumerate())
    assert job().shards["processed"] == 4
    assert set(threading.enumerate()) <= before
