"""No mistake and no passing fault may remove, overwrite or double what is finished."""

import errno
import os
import shutil

import pytest

from pipeline.errors import UsageError
from pipeline.storage import disk
from tests.support.corpus import make_corpus, sample_members, shard_bytes, write_tar
from tests.support.s3 import upload
from tests.support.standin import SimulatedEncoder


def test_an_input_that_cannot_be_read_has_not_changed(job, corpus, out, s3, proxy):
    job()
    before = shard_bytes(out)
    proxy.rule = lambda request: 403 if request.reads(".tar") else None
    with pytest.raises(UsageError, match="bad input"):
        job(input=upload(corpus, f"{s3}/in"), input_moved=True, storage_options=proxy.options)
    assert shard_bytes(out) == before


def test_links_to_a_disk_that_is_away_cost_nothing(job, corpus, tmp_path, out):
    links = tmp_path / "links"
    write_tar(links / "here.tar", sample_members(9, 1))
    (links / "file.tar").symlink_to(corpus / "00000.tar")
    (links / "folder").symlink_to(corpus)
    job(input=links)
    before = shard_bytes(out)
    corpus.rename(tmp_path / "unmounted")
    assert job(input=links, prune=True).input_gone == []
    assert shard_bytes(out) == before


def test_a_link_to_a_sibling_folder_doubles_nothing(job, tmp_path, out):
    make_corpus(tmp_path / "all/week1", 1, 2)
    (tmp_path / "all/latest").symlink_to("week1")
    (tmp_path / "all/week1/up").symlink_to("..")
    job(input=tmp_path / "all")
    assert list(shard_bytes(out)) == ["week1/00000.tar"]


def test_prune_keeps_to_the_folder_that_was_searched(job, tmp_path, out):
    for week in ("week1", "week2"):
        make_corpus(tmp_path / "all" / week, 1, 1)
    job(input=tmp_path / "all")
    shutil.rmtree(tmp_path / "all/week1")
    assert job(input=tmp_path / "all/week2", prune=True).input_gone == ["week1/00000.tar"]
    assert len(shard_bytes(out)) == 2
    job(input=tmp_path / "all", prune=True)
    assert list(shard_bytes(out)) == ["week2/00000.tar"]


def test_a_corpus_moved_into_a_folder_of_its_root_is_not_doubled(job, corpus, tmp_path):
    job()
    corpus.rename(tmp_path / "aside")
    corpus.mkdir()
    (tmp_path / "aside").rename(corpus / "v1")
    summary = job(input=corpus / "v1", input_moved=True)
    assert (summary.shards["total"], summary.shards["processed"]) == (4, 0)


def test_input_moved_refuses_other_shards_of_the_same_names(job, tmp_path):
    job()
    with pytest.raises(UsageError, match="none of the shards"):
        job(input=make_corpus(tmp_path / "week2", 4, 20), input_moved=True)


def test_a_strangers_tar_in_the_output_is_not_overwritten_later(job, corpus, out):
    job()
    theirs = write_tar(out / "late.tar", sample_members(8, 1)).read_bytes()
    write_tar(corpus / "late.tar", sample_members(9, 1))
    with pytest.raises(UsageError, match="would overwrite it"):
        job()
    assert (out / "late.tar").read_bytes() == theirs


def test_tars_that_lost_their_receipts_stay_done(job, corpus, out):
    job()
    before = shard_bytes(out)
    shutil.rmtree(out / "_meta/receipts")
    (corpus / "00003.tar").unlink()
    assert job(input=corpus / "00000.tar").shards["done"] == 4
    assert shard_bytes(out) == before


def test_the_order_of_the_views_changes_no_byte(clean):
    views = ["a=square:64", "b=square:32"]
    assert clean(view=views) == clean(view=views[::-1])


def test_a_network_disk_that_is_away_is_waited_for(job, clean, out, monkeypatch):
    expected, real_open, faults = clean(), disk.Disk.open, [errno.ESTALE, errno.EIO] * 2

    def flaky_open(self, url, offset):
        if url.endswith("00001.tar") and faults:
            raise OSError(faults[-1], os.strerror(faults.pop()))
        return real_open(self, url, offset)

    monkeypatch.setattr(disk.Disk, "open", flaky_open)
    assert job(retries=0).exit_status == 0
    assert (shard_bytes(out), faults) == (expected, [])


def test_an_output_that_vanishes_is_not_taken_for_another_run(job, corpus, out):
    class Unmounting(SimulatedEncoder):
        def encode_pixels(self, images):
            shutil.rmtree(out, ignore_errors=True)
            return super().encode_pixels(images)

    summary = job(input=corpus / "00000.tar", encoder=Unmounting)
    assert summary.exit_status == 1
    assert "has vanished" in summary.stopped
