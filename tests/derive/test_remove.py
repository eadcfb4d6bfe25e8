import gzip
import hashlib
import itertools
import json
import shutil

import pytest

import pipeline
from pipeline.errors import UsageError
from pipeline.storage import Storage
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, read_tar, shard_bytes, write_tar
from tests.support.tables import edit_tar, keys_in, table_rows, write_list

pytestmark = pytest.mark.usefixtures("own_cache")

KEY, URL, CAPTION = "0010002", "https://example.org/private.jpg", b"a private caption"
IMAGE = image_bytes(777)
SHA256 = hashlib.sha256(IMAGE).hexdigest()
ENTRIES = {"key": f"00001.tar:{KEY}", "sha256": SHA256, "json.url": URL}


def private(key):
    meta = json.dumps({"url": URL}).encode()
    return {f"{key}.jpg": IMAGE, f"{key}.txt": CAPTION, f"{key}.json": meta}


@pytest.fixture
def tokens(job, corpus, out):
    """The private sample's ids, once it has been tokenized."""
    edit_tar(corpus / "00001.tar", private(KEY))
    job()
    return read_tar(out / "00001.tar")[f"{KEY}.tokens.npy"]


@pytest.fixture
def remove(out, tmp_path):
    def run(by="json.url", *more, **options):
        listed = write_list(tmp_path / "list.txt", ENTRIES[by], *more)
        return pipeline.remove(out, list=listed, by=by, **options)

    return run


def traces(folder, tokens):
    """The files that still hold anything of the private sample."""
    import pyarrow.parquet

    def content(path):
        data = path.read_bytes()
        if data.startswith(b"PAR1"):
            return str(pyarrow.parquet.read_table(path).to_pylist()).encode()
        return gzip.decompress(data) if path.suffix == ".gz" else data

    secrets = tokens, CAPTION, URL.encode(), SHA256.encode(), bytes.fromhex(SHA256), b'"table": "'
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if any(each in content(path) for each in secrets)]


@pytest.mark.parametrize("by", ENTRIES)
def test_it_needs_no_inputs_rewrites_one_shard_and_leaves_no_trace(
    job, corpus, out, tokens, remove, by
):
    edit_tar(corpus / "00001.tar", {"0010000.txt": b"new, so that the trash has the old shard"})
    job()
    assert len(traces(out, tokens)) == 4
    shutil.rmtree(corpus)
    times = {path.name: path.stat().st_mtime_ns for path in out.glob("*.tar")}
    removal = remove(by, "f" * 64)
    assert (removal.matched, removal.unmatched, removal.shards) == (1, 1, ["00001.tar"])
    assert [n for n, time in times.items() if (out / n).stat().st_mtime_ns != time] == ["00001.tar"]
    assert traces(out, tokens) == []
    assert len(list((out / "_meta/trash").iterdir())) == 3
    (row,) = table_rows(out, f"key = '{KEY}'")
    assert {k: v for k, v in row.items() if v} == {
        "shard": "00001.tar",
        "key": KEY,
        "status": "removed",
    }
    samples = shardtok_here("status", out, "--json").json["samples"]
    assert samples == {"written": 23, "skipped": 0, "filtered": 0, "removed": 1}
    assert shardtok_here("verify", out).returncode == 0


def test_a_dry_run_counts_and_changes_nothing(out, tokens, tmp_path):
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    listed = write_list(tmp_path / "list.txt", KEY, "absent")
    done = shardtok_here("remove", out, "--list", listed, "--dry-run", "--json")
    assert (done.json["matched"], done.json["unmatched_examples"]) == (1, ["absent"])
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("by", ENTRIES)
def test_no_redo_reuse_or_renamed_shard_brings_it_back(
    job, corpus, out, tokens, remove, tmp_path, by
):
    remove(by)
    cleaned = shard_bytes(out)
    assert job().shards["processed"] == 0
    (out / "00001.tar").unlink()
    assert job().samples["removed"] == 1
    assert shard_bytes(out) == cleaned
    (corpus / "00001.tar").rename(corpus / "renamed.tar")
    edit_tar(corpus / "renamed.tar", {"0010000.txt": b"edited too"})
    job(prune=True)
    for _ in range(2):  # The second time, the other output has the list itself.
        job(output=tmp_path / "other", view="square:32", reuse=[] if _ else out)
        assert KEY not in keys_in(out) + keys_in(tmp_path / "other")
        (tmp_path / "other/renamed.tar").unlink()
    assert traces(out, tokens) == []


@pytest.mark.parametrize("by", ["sha256", "json.url"])
def test_it_holds_for_another_key_in_a_new_shard(job, corpus, out, tokens, remove, by):
    remove(by)
    write_tar(corpus / "new.tar", private("again"))
    summary = job()
    assert (summary.exit_status, summary.samples["removed"], traces(out, tokens)) == (0, 2, [])


def test_an_output_that_reuses_takes_over_later_removals(job, out, tokens, remove, tmp_path):
    job(output=tmp_path / "other", reuse=out)
    remove()
    job(output=tmp_path / "other", reuse=out)
    assert traces(tmp_path / "other", tokens) == []


def test_derived_outputs_turn_stale_and_their_next_run_drops_it(job, out, tokens, remove, tmp_path):
    few = tmp_path / "few"
    pipeline.select(out, to=few, where="width > 0", executor="inline")
    remove()
    assert shardtok_here("status", few, "--json").json["shards"]["stale"] == 1
    pipeline.select(out, to=few, where="width > 0", executor="inline")
    assert traces(few, tokens) == []
    job(output=tmp_path / "other", reuse=few)
    assert traces(tmp_path / "other", tokens) == []


def test_a_derived_output_empties_when_every_sample_is_removed(job, tmp_path, out, remove):
    job(input=write_tar(tmp_path / "in/a.tar", private(KEY)))
    pipeline.select(out, to=tmp_path / "few", where="width > 0", executor="inline")
    remove()
    pipeline.select(out, to=tmp_path / "few", where="width > 0", executor="inline")
    assert shard_bytes(out) == shard_bytes(tmp_path / "few") == {}


def test_a_shard_that_was_away_is_cleaned_when_it_returns(job, out, tokens, remove, tmp_path):
    (out / "00001.tar").rename(tmp_path / "away")
    removal = remove()
    assert (removal.unchecked, removal.exit_status) == (["00001.tar"], 1)
    (tmp_path / "away").rename(out / "00001.tar")
    assert (job().shards["processed"], traces(out, tokens)) == (0, [])


def test_a_tar_without_a_receipt_is_reported_and_then_redone(job, corpus, out, tokens, remove):
    """Release 0.1.0 left one behind when it was killed just after an upload."""
    uploaded = (out / "00001.tar").read_bytes()
    shutil.rmtree(out)
    job(limit=1)
    assert not (out / "00001.tar").exists()
    (out / "00001.tar").write_bytes(uploaded)
    assert remove(dry_run=True).unchecked == remove().unchecked == ["00001.tar"]
    job()
    assert (traces(out, tokens), remove().exit_status) == ([], 0)


def test_a_shard_that_was_given_up_does_not_fail_a_removal(job, corpus, out, tokens, remove):
    for folder in (corpus, out):
        (folder / "00002.tar").unlink()
    job(prune=True)
    assert (remove().exit_status, traces(out, tokens)) == (0, [])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("then", ["run", "remove"])
def test_a_kill_before_any_write_loses_nothing(
    job, corpus, out, tokens, remove, tmp_path, monkeypatch, then
):
    edit_tar(corpus / "00001.tar", {"0010000.txt": b"new, so that the trash has the old shard"})
    job()
    start = shutil.copytree(out, tmp_path / "start")
    remove()
    wanted = shard_bytes(out)
    for allowed in itertools.count():
        shutil.rmtree(out)
        shutil.copytree(start, out)
        job()  # It recognises the copied files.
        writes = itertools.count()

        def dying(change, writes=writes, allowed=allowed):
            def call(storage, url, *arguments, **options):
                if "/leases/" not in str(url) and next(writes) >= allowed:
                    raise Killed
                return change(storage, url, *arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("write", "remove"):
                patch.setattr(Storage, name, dying(getattr(Storage, name)))
            try:
                remove()
                break
            except Killed:
                pass
        if then == "remove" or not (out / "_meta/removed/json.url.digests").exists():
            remove()
        summary = job()
        assert (summary.shards["processed"], summary.samples["removed"]) == (0, 1), allowed
        assert (shard_bytes(out), traces(out, tokens)) == (wanted, []), allowed
        assert shardtok_here("verify", out).returncode == 0, allowed
    assert allowed > 12


def test_a_mistyped_field_or_an_empty_list_is_refused(out, tokens, tmp_path):
    with pytest.raises(UsageError, match=r"nearest names are json\.url"):
        pipeline.remove(out, list=write_list(tmp_path / "a", URL), by="json.ulr")
    with pytest.raises(UsageError, match="has no entries"):
        pipeline.remove(out, list=write_list(tmp_path / "a", ""))
    assert not (out / "_meta/removed").exists()
