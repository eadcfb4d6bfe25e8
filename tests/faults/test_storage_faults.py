"""A real S3 server behind a proxy that misbehaves."""

import json
import random
import resource
import time

import pytest

from pipeline.errors import UsageError
from pipeline.storage import Storage
from tests.support.commands import shardtok
from tests.support.corpus import make_corpus, sample_members, shard_bytes, tar_bytes, write_tar
from tests.support.s3 import SECRET, download, upload


@pytest.fixture
def remote(job, corpus, s3, proxy):
    def run(**options):
        upload(corpus, f"{s3}/in")
        return job(input=f"{s3}/in", output=f"{s3}/out", storage_options=proxy.options, **options)

    return run


@pytest.fixture
def result(s3, out):
    return lambda: shard_bytes(download(f"{s3}/out", out))


def padded(seed):
    """A shard of some megabytes, which takes several requests."""
    return sample_members(seed, 6) | {f"{seed:03d}0005.bin": random.Random(seed).randbytes(6 << 20)}


def test_errors_throttling_and_lost_replies_change_nothing(remote, result, clean, proxy):
    faults = iter([500, None, 503, None, "reset", None, None, "lose-reply", None, None] * 12)
    proxy.rule = lambda request: next(faults, None)
    assert remote(retries=0).exit_status == 0
    assert result() == clean()
    assert set(proxy.faults) == {500, 503, "reset", "lose-reply"}


def test_a_read_that_is_reset_resumes_at_its_offset(remote, result, clean, corpus, proxy):
    write_tar(corpus / "big.tar", padded(9))
    cuts = iter(["cut"] * 3)
    proxy.rule = lambda request: next(cuts, None) if request.reads("in/big.tar") else None
    assert remote(retries=0).exit_status == 0
    assert result() == clean()
    offsets = [request.offset for request in proxy.requests if request.reads("in/big.tar")]
    assert len(offsets) >= 4
    assert offsets == sorted(offsets)
    assert offsets[-1] > 0


@pytest.mark.parametrize("seconds", [12, pytest.param(65, marks=pytest.mark.slow)])
def test_an_outage_is_waited_out(remote, result, clean, proxy, seconds):
    began = []

    def rule(request):
        if request.reads("in/00001.tar") and not began:
            began.append(time.monotonic())
        return "reset" if began and time.monotonic() < began[0] + seconds else None

    proxy.rule = rule
    assert remote(retries=0).exit_status == 0
    assert result() == clean()
    assert proxy.faults


def test_an_object_replaced_during_its_read_is_redone(remote, result, clean, corpus, proxy, s3):
    write_tar(corpus / "big.tar", padded(8))
    reads = []

    def rule(request):
        if not request.reads("in/big.tar"):
            return None
        reads.append(request)
        if len(reads) == 2:
            Storage().put(f"{s3}/in/big.tar", tar_bytes(padded(9)))
        return "cut" if len(reads) == 1 else None

    proxy.rule = rule
    assert remote(retries=0).exit_status == 0
    write_tar(corpus / "big.tar", padded(9))
    assert result() == clean()


@pytest.mark.parametrize(("status", "cause"), [(403, "AccessDenied"), (507, "StorageFull")])
def test_a_refused_write_stops_the_run_with_the_cause(remote, corpus, proxy, status, cause):
    make_corpus(corpus, 12, 1)
    proxy.rule = lambda request: status if request.writes(".tar") else None
    summary = remote()
    assert (summary.exit_status, summary.shards["pending"]) == (1, 12)
    assert cause in summary.stopped
    assert len({request.path for request in proxy.requests if request.writes(".tar")}) <= 2


def test_denied_reads_stop_the_run_early(remote, corpus, proxy):
    make_corpus(corpus, 20, 1)
    proxy.rule = lambda request: 403 if request.reads(".tar") else None
    summary = remote()
    assert "AccessDenied" in summary.stopped
    assert summary.shards["pending"] >= 10
    assert SECRET not in json.dumps(summary.as_json())


def test_an_output_that_cannot_be_written_is_refused_at_the_start(remote, proxy):
    proxy.rule = lambda request: 403 if request.method == "PUT" else None
    with pytest.raises(UsageError, match="AccessDenied"):
        remote()


def test_a_full_disk_stops_the_run_and_leaves_no_partial_shard(corpus, out, tiny_model):
    done = shardtok(
        *("run", "--input", corpus, "--output", out, "--model", tiny_model, "--executor", "inline"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000)),
    )
    assert done.returncode == 1
    assert "File too large" in done.stderr
    assert "Traceback" not in done.stderr
    assert not shard_bytes(out)


def test_a_hung_read_is_abandoned_and_retried(remote, result, clean, proxy, ray_address):
    hangs = iter(["hang"])
    proxy.rule = lambda request: next(hangs, None) if request.reads("in/00002.tar") else None
    summary = remote(executor="ray", address=ray_address, stall_timeout=4)
    assert summary.exit_status == 0
    assert summary.this_run["retries"] >= 1
    assert result() == clean()
