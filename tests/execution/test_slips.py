"""An operator's slips. None of them may cost finished work, or double it."""

import gzip
import json
import os
import shutil
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.errors import UsageError
from pipeline.execution import apply
from tests.support.corpus import make_corpus, sample_members, shard_bytes, write_tar
from tests.support.s3 import download
from tests.support.standin import raise_while_loading
from tests.support.training import write_text_tokenizer

NAMES = [f"0000{number}.tar" for number in range(4)]


@pytest.fixture
def corpus(tmp_path):
    """Four shards of two samples. All have one size, so only checksums tell them apart."""
    folder = make_corpus(tmp_path / "corpus", 4, 2)
    assert len({path.stat().st_size for path in folder.iterdir()}) == 1
    return folder


@pytest.fixture
def before(job, out):
    assert job().exit_status == 0
    return shard_bytes(out)


@pytest.fixture
def no_encoder(job):
    """A run that must finish although no worker can start."""

    def run(**options):
        summary = job(encoder=raise_while_loading, **options)
        assert (summary.exit_status, summary.shards["processed"]) == (0, 0), summary.stopped
        return summary

    return run


def indexed(out):
    return [row["url"] for row in json.loads((out / "index.json").read_text())["shardlist"]]


def assert_holds(out, tars):
    assert (shard_bytes(out), indexed(out)) == (tars, sorted(tars))
    assert pipeline.verify(out).faults == []
    for name in tars:
        table = pq.read_table(out / name.replace(".tar", ".parquet"), use_threads=False)
        assert set(table["shard"].to_pylist()) == {name}


def test_inputs_cut_by_a_failed_copy_fail_and_their_old_shards_stay(
    job, no_encoder, corpus, out, before
):
    whole = shard_bytes(corpus)
    for number, (name, data) in enumerate(whole.items()):
        (corpus / name).write_bytes(data[: number * 700])
    summary = job()
    assert (summary.exit_status, summary.shards["failed"], summary.shards["processed"]) == (1, 4, 0)
    assert_holds(out, before)
    for name, data in whole.items():
        (corpus / name).write_bytes(data)
    assert no_encoder().failed == []


def test_changed_inputs_keep_their_old_shards_while_no_worker_starts(job, corpus, out, before):
    for number, name in enumerate(NAMES):
        write_tar(corpus / name, sample_members(10 + number, 3))
    with pytest.raises(RuntimeError, match="the driver is too old"):
        job(encoder=raise_while_loading)
    assert_holds(out, before)


def test_a_replaced_shard_comes_back_from_the_trash_with_its_input(
    job, no_encoder, corpus, out, before, caplog
):
    caplog.set_level("INFO", "pipeline")
    original = (corpus / NAMES[1]).read_bytes()
    write_tar(corpus / NAMES[1], sample_members(7, 3))
    assert job().shards["processed"] == 1
    assert "Doing 1 shard again, as the input has changed: 00001.tar." in caplog.text
    (corpus / NAMES[1]).write_bytes(original)
    assert no_encoder().as_json()["run"]["restored"] == 1
    assert_holds(out, before)
    assert pipeline.status(out).trash["shards"] == 1


@pytest.mark.parametrize("keeps_times", [False, True])
@pytest.mark.parametrize("shared", [0, 1])
def test_input_moved_refuses_another_corpus_of_the_same_names_and_sizes(
    job, no_encoder, corpus, tmp_path, out, before, shared, keeps_times
):
    for number, name in enumerate(NAMES):
        ours, theirs = corpus / name, tmp_path / "other" / name
        theirs.parent.mkdir(exist_ok=True)
        word = b"caption" if number < shared else b"CAPTION"
        theirs.write_bytes(ours.read_bytes().replace(b"caption", word))
        if keeps_times:
            os.utime(theirs, ns=(0, ours.stat().st_mtime_ns))
    with pytest.raises(UsageError, match="does not hold the corpus"):
        job(input=tmp_path / "other", input_moved=True)
    no_encoder()
    assert_holds(out, before)


def test_a_moved_corpus_may_have_changed_a_little(job, corpus, tmp_path, before):
    moved = corpus.rename(tmp_path / "moved")
    write_tar(moved / NAMES[0], sample_members(7, 2))
    assert job(input=moved, input_moved=True).shards["processed"] == 1


@pytest.mark.parametrize("also", [{}, {"input_moved": True}])
def test_a_wider_input_root_keeps_all_work_and_the_error_says_so(
    job, no_encoder, tiny_model, tmp_path, out, also
):
    week1, week2 = make_corpus(tmp_path / "all/week1", 2, 2), tmp_path / "all/week2"
    job(input=week1)
    first = shard_bytes(out)
    write_tar(week2 / NAMES[0], sample_members(9, 1))
    for named in (week2, week2.parent):
        with pytest.raises(UsageError, match=f"--input-root {week2.parent}, which keeps all"):
            job(input=named)
    wider = {"input": week2, "input_root": week2.parent, **also}
    forecast = pipeline.plan(pipeline.Job(output=out, model=tiny_model, **wider))
    assert (forecast.todo, shard_bytes(out)) == ({"week2/00000.tar": "new"}, first)

    assert job(**wider).shards["processed"] == 1
    new = {"week2/00000.tar": (out / "week2/00000.tar").read_bytes()}
    no_encoder(input=week2.parent)
    assert_holds(out, {f"week1/{name}": data for name, data in first.items()} | new)
    assert pipeline.status(out).trash["shards"] == 0


def test_outputs_follow_a_renamed_folder_and_swapped_files(job, no_encoder, tmp_path, out):
    corpus = make_corpus(tmp_path / "all/raw", 3, 2).parent
    job(input=corpus)
    first, second, third = shard_bytes(out).values()
    folder = (corpus / "raw").rename(corpus / "clean")
    assert no_encoder(input=corpus).samples["written"] == 6
    for old, new in (("00000.tar", "x"), ("00001.tar", "00000.tar"), ("x", "00001.tar")):
        (folder / old).rename(folder / new)
    no_encoder(input=corpus)
    names = (f"clean/{name}" for name in NAMES)
    assert_holds(out, dict(zip(names, (second, first, third), strict=False)))


def test_a_rename_and_the_trash_work_on_s3(job, no_encoder, corpus, s3, tmp_path):
    job(output=f"{s3}/out")
    before = shard_bytes(download(f"{s3}/out", tmp_path / "before"))
    away = (corpus / NAMES[0]).rename(tmp_path / "away")
    (corpus / NAMES[1]).rename(corpus / "b.tar")
    no_encoder(output=f"{s3}/out", prune=True)
    away.rename(corpus / "a.tar")
    no_encoder(output=f"{s3}/out")
    before["a.tar"], before["b.tar"] = before.pop(NAMES[0]), before.pop(NAMES[1])
    assert_holds(download(f"{s3}/out", tmp_path / "after"), before)


@pytest.mark.parametrize("meanwhile", ["repair", "run"])
def test_tars_that_were_away_count_as_done_again(
    job, no_encoder, corpus, tmp_path, out, before, meanwhile
):
    for name in NAMES:
        (out / name).unlink()
    (out / NAMES[0]).write_bytes(before[NAMES[0]][:999])
    if meanwhile == "repair":
        assert pipeline.verify(out, repair=True).damaged == NAMES
    else:
        (corpus / "unreadable.tar").touch()
        assert job(input=corpus / "unreadable.tar").shards["done"] == 0
        (corpus / "unreadable.tar").unlink()
    with pytest.raises(UsageError, match="view"):
        job(view="square:32")
    for name, data in before.items():
        (out / name).write_bytes(data)
    assert no_encoder().shards["done"] == 4
    assert_holds(out, before)


def test_a_tar_that_was_away_while_its_input_was_renamed_is_not_doubled(
    job, no_encoder, corpus, tmp_path, out, before
):
    away = (out / NAMES[0]).rename(tmp_path / "away")
    (corpus / NAMES[0]).rename(corpus / "renamed.tar")
    assert job().shards["processed"] == 1
    away.rename(out / NAMES[0])
    assert no_encoder().failed == []
    before["renamed.tar"] = before.pop(NAMES[0])
    assert_holds(out, before)


LOSSES = [
    "_meta/receipts",
    "_meta/dataset.json",
    "_meta/receipts _meta/dataset.json",
    "_meta/receipts _meta/dataset.json _meta/dataset.copy.json",
    "_meta/ledger.jsonl.gz _meta/dataset.json _meta/dataset.copy.json README.md index.json",
]


def lose(out, paths):
    for path in (out / each for each in paths.split()):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("lost", LOSSES)
def test_lost_records_are_rebuilt_and_still_bind_the_recipe(job, no_encoder, out, before, lost):
    lose(out, lost)
    if "README.md" not in lost:
        assert pipeline.verify(out, repair=True).faults
        assert_holds(out, before)
    with pytest.raises(UsageError, match=r"view|another recipe"):
        job(view="square:32")
    assert no_encoder().samples["written"] == 8
    assert_holds(out, before)


@pytest.mark.parametrize("lost", ["_meta/receipts", LOSSES[3]])
def test_checksums_that_only_the_lost_receipts_had_are_taken_again(
    no_encoder, corpus, out, before, lost
):
    ledger = out / "_meta/ledger.jsonl.gz"
    rows = [json.loads(line) for line in gzip.decompress(ledger.read_bytes()).splitlines()]
    for row in rows:
        del row["done"]["input_sha256"]  # As release 0.1.0 wrote it.
    ledger.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    lose(out, lost)
    pipeline.verify(out, repair=True)
    no_encoder()
    (corpus / NAMES[0]).rename(corpus / "renamed.tar")
    (corpus / NAMES[1]).touch()
    no_encoder()
    before["renamed.tar"] = before.pop(NAMES[0])
    assert_holds(out, before)


def test_shards_outlast_the_loss_of_all_of_meta(job, out, before):
    lose(out, "_meta")
    assert pipeline.status(out).samples["written"] == 8
    pipeline.verify(out, repair=True)
    assert_holds(out, before)
    with pytest.raises(UsageError, match="view"):
        job(view="square:32")
    summary = job()
    assert (summary.shards["done"], summary.as_json()["run"]["images"]) == (4, 0)
    assert_holds(out, before)


def test_removed_samples_do_not_return_when_meta_is_lost(job, tmp_path, out, before):
    (tmp_path / "list.txt").write_text("0010000\n")
    pipeline.remove(out, list=tmp_path / "list.txt")
    after = shard_bytes(out)
    lose(out, "_meta")
    with pytest.raises(UsageError, match="could bring removed samples back"):
        job()
    pipeline.remove(out, list=tmp_path / "list.txt")
    assert job().samples == {"written": 7, "skipped": 0, "filtered": 0, "removed": 1}
    assert_holds(out, after)


def test_a_lost_input_root_is_found_from_a_part_of_the_input(job, no_encoder, tmp_path, out):
    make_corpus(tmp_path / "all/week1", 1, 1)
    write_tar(tmp_path / "all/week2/00000.tar", sample_members(9, 1))
    job(input=tmp_path / "all")
    before = shard_bytes(out)
    lose(out, "_meta/dataset.json _meta/dataset.copy.json")
    assert no_encoder(input=tmp_path / "all/week2").input_gone == []
    assert_holds(out, before)


def test_an_output_inside_another_is_spared(job, corpus, tmp_path, out, before):
    job(output=out / "small", view="square:32")
    inner = shard_bytes(out / "small")
    assert job(prune=True).shards["total"] == 4
    assert pipeline.verify(out, repair=True).faults == []
    write_tar(corpus / "small/00000.tar", sample_members(9, 1))
    with pytest.raises(UsageError, match="into another output"):
        job()
    assert_holds(out / "small", inner)

    job(output=tmp_path / "outer/inner")
    with pytest.raises(UsageError, match="already holds inner/"):
        job(output=tmp_path / "outer")


@pytest.mark.parametrize("theirs", ["output", "tar"])
def test_a_wider_root_moves_no_shard_over_someone_elses(job, tmp_path, out, theirs):
    week1, week2 = (make_corpus(tmp_path / "all" / name, 1, 1) for name in ("week1", "week2"))
    job(input=week1)
    if theirs == "output":
        job(input=week1, output=out / "week1", view="square:32")
    else:
        write_tar(out / "week1/00000.tar", {"a.txt": b"theirs"})
    before = shard_bytes(out)
    with pytest.raises(UsageError, match=r"to week1/00000\.tar, where another output"):
        job(input=week2, input_root=week2.parent)
    assert shard_bytes(out) == before


def test_prune_with_an_empty_mount_point_is_loud_and_can_be_undone(
    no_encoder, corpus, tmp_path, out, before, caplog
):
    for name in NAMES[1:]:
        (corpus / name).rename(tmp_path / name)
    assert no_encoder(prune=True).as_json()["run"]["trashed"] == 3
    (warning,) = (r.getMessage() for r in caplog.records if r.levelname == "WARNING")
    assert "took 3 of 4 finished shards" in warning and "_meta/trash/) for 14 days" in warning
    assert_holds(out, {NAMES[0]: before[NAMES[0]]})
    assert [path.name for path in out.glob("*.parquet")] == ["00000.parquet"]
    assert not [p for p in (out / "_meta").rglob("*") if p.suffix in (".tar", ".parquet")]
    for name in NAMES[1:]:
        shutil.copyfile(tmp_path / name, corpus / name)
    no_encoder()
    assert_holds(out, before)
    assert not any((out / "_meta/trash").iterdir())


@pytest.mark.parametrize(
    ("days_later", "option", "kept"), [(13, {}, 1), (15, {}, 0), (15, {"trash_days": 30}, 1)]
)
def test_the_trash_expires(no_encoder, corpus, out, before, monkeypatch, days_later, option, kept):
    (corpus / NAMES[0]).unlink()
    no_encoder(prune=True)
    later = apply.time.time() + days_later * apply.DAY
    monkeypatch.setattr(apply, "time", SimpleNamespace(time=lambda: later))
    no_encoder(**option)
    assert pipeline.status(out).trash["shards"] == kept
    assert any((out / "_meta/trash").iterdir()) == bool(kept)


def test_without_trash_days_nothing_is_kept(job, corpus, out, before):
    (corpus / NAMES[0]).unlink()
    write_tar(corpus / NAMES[1], sample_members(7, 1))
    job(prune=True, trash_days=0)
    assert not any((out / "_meta/trash").iterdir())


def test_a_shard_that_was_damaged_in_the_trash_is_encoded_again(job, corpus, tmp_path, out, before):
    away = (corpus / NAMES[0]).rename(tmp_path / "away")
    job(prune=True)
    (trashed,) = (out / "_meta/trash").glob("*.shard")
    trashed.write_bytes(trashed.read_bytes().replace(b"caption", b"noitpac"))
    away.rename(corpus / NAMES[0])
    assert job().as_json()["run"]["images"] == 2
    assert_holds(out, before)


@pytest.mark.parametrize("command", ["pack", "export", "select"])
def test_a_derived_output_mirrors_its_source(job, corpus, tmp_path, out, before, command):
    text = write_text_tokenizer(tmp_path / "text")
    options = {
        "pack": {"length": 999, "text_tokenizer": text},
        "export": {"format": "llada-pt"},
        "select": {"where": "width > 0"},
    }[command]

    def derive(to):
        result = getattr(pipeline, command)(out, to=tmp_path / to, executor="inline", **options)
        assert result.exit_status == 0
        files = (p for p in (tmp_path / to).rglob("*") if p.suffix in (".tar", ".pt", ".parquet"))
        return {path.relative_to(tmp_path / to): path.read_bytes() for path in files}

    derive("old")
    (corpus / NAMES[0]).unlink()
    write_tar(corpus / NAMES[1], sample_members(7, 1))
    job(prune=True)
    assert pipeline.status(out).shards["stale"] == 0
    stale = pipeline.status(tmp_path / "old")
    assert (stale.shards["stale"], stale.stale) == (2, NAMES[:2])
    assert derive("old") == derive("new")
    assert pipeline.status(tmp_path / "old").shards["stale"] == 0
    assert not (tmp_path / "old/_meta/trash").exists()

    shutil.rmtree(corpus)
    write_tar(corpus / "unreadable.tar", {"a.jpg": b"junk"})
    job(prune=True)
    assert pipeline.status(tmp_path / "old").shards["stale"] == 3
    assert derive("old") == {}


def test_a_model_saved_again_is_accepted_if_its_tensors_are_equal(
    job, no_encoder, corpus, tiny_model, tmp_path, out
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (weights,) = model.rglob("*.safetensors")
    job(model=model, limit=3)
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors, weights, metadata={"saved": "again"})
    assert pipeline.plan(pipeline.Job(input=corpus, output=out, model=model)).shards["done"] == 3
    assert job(model=model).shards["processed"] == 1
    no_encoder(model=tiny_model)
    next(iter(tensors.values())).view(-1)[0] += 1
    save_file(tensors, weights)
    with pytest.raises(UsageError, match="weights sha256"):
        job(model=model)


def test_a_librarys_model_may_be_saved_again_too(family, corpus, tmp_path, out):
    model = shutil.copytree(family("AutoencoderKL").folder, tmp_path / "model")
    options = {"view": "square:32", "limit": 1, "executor": "inline"}
    job = pipeline.Job(input=corpus, output=out, model=model, **options)
    pipeline.run(job)
    (weights,) = model.rglob("*.safetensors")
    save_file({k: v.clone() for k, v in load_file(weights).items()}, weights, {"saved": "again"})
    assert pipeline.run(job).shards["done"] == 2


def test_without_a_stored_digest_of_the_tensors_the_old_files_are_read(
    no_encoder, tiny_model, tmp_path, out, before
):
    manifest = json.loads((out / "_meta/dataset.json").read_text())
    del manifest["models"]["model"]["tensors"]
    (out / "_meta/dataset.json").write_text(json.dumps(manifest))
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (weights,) = model.rglob("*.safetensors")
    save_file(load_file(tiny_model / weights.relative_to(model)), weights, {"saved": "again"})
    assert no_encoder(model=model).shards["done"] == 4


def test_edits_of_the_card_are_kept_and_its_totals_move_on(job, corpus, out, before):
    card = out / "README.md"
    edited = card.read_text().replace("tags:", "license: mit\ntags:") + "\n## Credits\n\nÉmile\n"
    card.write_text(edited)
    write_tar(corpus / "late.tar", sample_members(9, 1))
    job()
    changed = set(card.read_text().splitlines()) ^ set(edited.splitlines())
    assert {line.split(" | ")[0] for line in changed} == {
        "| shards",
        "| samples written",
        "| tokens",
    }


def test_exclude_with_prune_says_that_the_output_stays(no_encoder, out, before, caplog):
    no_encoder(exclude=[NAMES[2]], prune=True)
    assert "The output of 00002.tar stays" in caplog.text
    assert_holds(out, before)


def test_a_damaged_shard_whose_input_is_gone_shows_its_reason(job, corpus, out, before):
    (out / NAMES[1]).write_bytes(b"cut")
    (corpus / NAMES[1]).unlink()
    for summary in (pipeline.status(out), job()):
        (failure,) = summary.failed
        assert (failure["shard"], failure["reason"]) == (NAMES[1], "lost_shard")
        assert "output is damaged, and its input" in failure["detail"]
    assert job(prune=True).shards == {
        "total": 3,
        "done": 3,
        "failed": 0,
        "pending": 0,
        "processed": 0,
    }
    assert (out / "_meta/damaged/00001.tar.damaged").read_bytes() == b"cut"


def test_someone_elses_parquet_file_is_never_overwritten(job, corpus, out, before):
    theirs = out / "late.parquet"
    theirs.write_bytes(b"PAR1 not ours")
    job(prune=True)
    pipeline.verify(out, repair=True)
    write_tar(corpus / "late.tar", sample_members(9, 1))
    with pytest.raises(UsageError, match=r"holds late\.parquet"):
        job()
    assert theirs.read_bytes() == b"PAR1 not ours"


@pytest.mark.parametrize("slip", ["prune", "change"])
def test_a_table_that_someone_replaced_is_kept_when_its_shard_goes(job, corpus, out, before, slip):
    (out / "00001.parquet").write_bytes(b"theirs")
    (corpus / NAMES[1]).unlink()
    if slip == "change":
        write_tar(corpus / NAMES[1], sample_members(7, 1))
    job(prune=True)
    job()
    assert (out / "_meta/damaged/00001.parquet.damaged").read_bytes() == b"theirs"
