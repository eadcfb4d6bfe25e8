"""A shard that cannot be done fails with its reason, and the others finish."""

import gzip
import io
import tarfile

import pytest

from pipeline.cli.summary import summary_lines
from tests.support.corpus import (
    make_corpus,
    read_tar,
    sample_members,
    shard_bytes,
    tar_bytes,
    write_tar,
)
from tests.support.standin import SimulatedEncoder

WHOLE = tar_bytes(sample_members(9, 6))
with tarfile.open(fileobj=io.BytesIO(WHOLE)) as tar:
    FOURTH_SAMPLE = tar.getmembers()[9].offset
PACKED = gzip.compress(WHOLE)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (WHOLE[: FOURTH_SAMPLE + 700], "truncated_shard"),
        (WHOLE[:FOURTH_SAMPLE], "truncated_shard"),
        (b"", "empty_shard"),
        (b"<!DOCTYPE html><title>503</title>" * 40, "not_a_tar"),
        (PACKED[:-8] + bytes(4) + PACKED[-4:], "corrupt_shard"),
    ],
    ids=["cut in a member", "cut between members", "empty", "error page", "bad checksum"],
)
def test_a_damaged_input_fails_alone_until_it_is_mended(job, clean, corpus, out, data, reason):
    expected = clean()
    (corpus / "bad.tar").write_bytes(data)
    summary = job()
    assert [(each["shard"], each["reason"]) for each in summary.failed] == [("bad.tar", reason)]
    assert summary.exit_status == 1
    assert shard_bytes(out) == expected
    (corpus / "bad.tar").write_bytes(WHOLE)
    mended = job()
    assert (mended.exit_status, mended.shards["processed"], mended.failed) == (0, 1, [])


def test_allow_truncated_keeps_the_whole_samples_before_the_cut(job, corpus, out):
    (corpus / "cut.tar").write_bytes(WHOLE[: FOURTH_SAMPLE + 700])
    summary = job(allow_truncated=True)
    assert {name[:7] for name in read_tar(out / "cut.tar")} == {"0090000", "0090001", "0090002"}
    assert "1 shard cut short" in "\n".join(summary_lines(summary))


def with_corrupt_images(count):
    return sample_members(9, 6) | {f"009000{n}.jpg": b"no image" for n in range(count)}


@pytest.mark.parametrize(
    ("corrupt", "share", "fails"), [(3, 0.5, False), (4, 0.5, True), (1, 0, True), (6, 1, True)]
)
def test_too_many_unreadable_samples_fail_a_shard(job, corpus, out, corrupt, share, fails):
    write_tar(corpus / "odd.tar", with_corrupt_images(corrupt))
    summary = job(max_skipped=share)
    assert [each["reason"] for each in summary.failed] == ["too_many_skipped"] * fails
    assert (out / "odd.tar").exists() != fails
    assert summary.samples["skipped"] == (0 if fails else corrupt)


def test_a_shard_that_is_all_filtered_has_a_receipt_and_no_tar(job, out):
    summary = job(min_side=500)
    assert (summary.shards["done"], summary.samples["filtered"], shard_bytes(out)) == (4, 24, {})
    assert job(min_side=500).shards["processed"] == 0


def test_the_summary_groups_failures_and_skips_with_an_example(job, corpus):
    for name in "ab":
        (corpus / f"{name}.tar").write_bytes(b"")
    write_tar(corpus / "odd.tar", with_corrupt_images(2))
    text = "\n".join(summary_lines(job()))
    assert "2 empty_shard, such as a.tar" in text
    assert "such as 0090000 in odd.tar" in text


def test_shards_that_all_fail_alike_stop_the_run_and_a_rerun_goes_further(job, tmp_path):
    source = make_corpus(tmp_path / "many", 40, 1)
    first = job(input=source, images="png")
    assert "only the fields jpg, txt, json" in first.stopped
    assert (first.exit_status, first.shards["done"]) == (1, 0)
    assert 8 <= first.shards["failed"] <= 10
    assert job(input=source, images="png").shards["failed"] >= 16


@pytest.mark.parametrize(("retries", "reasons"), [(2, []), (1, ["out_of_memory"])])
def test_an_error_is_retried_and_blames_no_sample(job, corpus, retries, reasons):
    errors = [MemoryError(), RuntimeError("passing")]

    class Flaky(SimulatedEncoder):
        def encode_pixels(self, images):
            if errors and len(images) > 1:  # The probe is one image.
                raise errors.pop()
            return super().encode_pixels(images)

    summary = job(input=corpus / "00000.tar", encoder=Flaky, retries=retries)
    assert [each["reason"] for each in summary.failed] == reasons
    assert summary.samples == {
        "written": 0 if reasons else 6,
        "skipped": 0,
        "filtered": 0,
        "removed": 0,
    }


@pytest.mark.parametrize("in_place", [False, True])
def test_an_input_replaced_during_its_read_is_redone_unmixed(job, clean, tmp_path, out, in_place):
    source = write_tar(tmp_path / "in/a.tar", sample_members(1, 6))
    versions = [tar_bytes(sample_members(2, 9))]

    class Meddling(SimulatedEncoder):
        def encode_pixels(self, images):
            if versions:
                if not in_place:
                    source.unlink()
                source.write_bytes(versions.pop())
            return super().encode_pixels(images)

    assert job(input=source, encoder=Meddling, retries=0).samples["written"] == 9
    assert shard_bytes(out) == clean(input=source)
    assert job(input=source).shards["processed"] == 0
